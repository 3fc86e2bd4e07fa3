"""Has transformers read what `convert --quantize` writes, and compares it with gguf's rounding.

pip install --no-deps --target LIBS compressed-tensors loguru
PYTHONPATH=LIBS python -m tests.peers.compressed_tensors_check
"""

import tempfile
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM

from outsize.cli.convert import convert
from outsize.options import Options
from tests.checkpoint.quantizer.test_weights import rounded
from tests.support import tiny


@torch.no_grad()
def check(model_type, bits, folder):
    plain = tiny.save_tiny(model_type, folder / "plain")
    convert(
        str(folder / "plain"),
        Options(quantize=f"int{bits}"),
        folder / "packed",
        yes=True,
        as_json=False,
    )
    for name, weight in plain.named_parameters():
        if weight.ndim > 1 and ".layers." in name and not name.endswith("gate.weight"):
            weight.copy_(rounded(weight, f"Q{bits}_0"))
    packed = AutoModelForCausalLM.from_pretrained(folder / "packed", dtype=torch.float32)
    ids = torch.arange(20)[None]
    difference = (packed(ids).logits - plain(ids).logits).abs().max()
    print(f"{model_type} int{bits}: logits differ by {difference:.1e}")


if __name__ == "__main__":
    for case in (("llama", 4), ("llama", 8), ("gemma2", 4), ("qwen3_moe", 4)):
        with tempfile.TemporaryDirectory() as folder:
            check(*case, Path(folder))
