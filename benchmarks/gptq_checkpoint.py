"""Writes a Llama in 4-bit GPTQ's layout, rounding each weight to the nearest level.

python -m benchmarks.gptq_checkpoint MODEL_FOLDER OUT_FOLDER
"""

import json
import shutil
import sys
from pathlib import Path

import torch
from safetensors import safe_open
from safetensors.torch import save_file

_GROUP_SIZE = 128
_ZERO_LEVEL = 8
_STORED_ZEROS = 0x77777777  # Each of a word's eight zero points is stored less one.


def _quantize(weight: torch.Tensor) -> dict[str, torch.Tensor]:
    num_outputs, num_inputs = weight.shape
    groups = weight.float().view(num_outputs, -1, _GROUP_SIZE)
    scales = (groups.abs().amax(2, keepdim=True) / 7.5).clamp_(min=1e-6).half()
    levels = groups.div_(scales).round_().add_(_ZERO_LEVEL).clamp_(0, 15).to(torch.uint8)
    pairs = (levels[..., 0::2] | levels[..., 1::2] << 4).view(num_outputs, -1)
    zeros_shape = (num_inputs // _GROUP_SIZE, num_outputs // 8)
    return {
        "qweight": pairs.view(torch.int32).T.contiguous(),
        "qzeros": torch.full(zeros_shape, _STORED_ZEROS, dtype=torch.int32),
        "scales": scales[..., 0].T.contiguous(),
    }


def main(model: Path, out: Path) -> None:
    """Copy a model whose weights are in one file, with its projections quantized."""
    shutil.copytree(model, out, ignore=shutil.ignore_patterns("*.safetensors"), dirs_exist_ok=True)
    config = json.loads((model / "config.json").read_text())
    settings = {"quant_method": "gptq", "bits": 4, "group_size": _GROUP_SIZE, "desc_act": False}
    (out / "config.json").write_text(json.dumps(config | {"quantization_config": settings}))
    tensors = {}
    with safe_open(model / "model.safetensors", "pt") as file:
        for key in file.offset_keys():
            tensor = file.get_tensor(key)
            parts = _quantize(tensor) if key.endswith("_proj.weight") else {"weight": tensor}
            tensors |= {key.removesuffix("weight") + name: part for name, part in parts.items()}
    save_file(tensors, out / "model.safetensors")


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]))
