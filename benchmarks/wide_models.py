"""Writes random models whose blocks are those of large published ones, but fewer of them.

python -m benchmarks.wide_models save NAME FOLDER
python -m benchmarks.wide_models convert LLAMA_CPP_SOURCES ARGUMENTS...

Each is a process of its own, since it holds the whole model in RAM.
"""

import runpy
import sys
from pathlib import Path
from typing import Any

from benchmarks import checkpoints

_COMMON_FIELDS: checkpoints.Config = {
    "hidden_size": 2048,
    "num_attention_heads": 16,
    "vocab_size": 49152,  # They get SmolLM2's tokenizer.
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": 2,
    "tie_word_embeddings": False,
}
CONFIGS: dict[str, checkpoints.Config] = {
    # Qwen3.5-35B-A3B's blocks: three of the delta rule for each one of attention.
    "hybrid": {
        "model_type": "qwen3_5_moe_text",
        "num_hidden_layers": 8,
        "num_key_value_heads": 2,
        "head_dim": 256,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": 32,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
        "num_experts": 64,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 512,
        "shared_expert_intermediate_size": 512,
        "rope_parameters": {
            "rope_type": "default",
            "rope_theta": 1e7,
            "partial_rotary_factor": 0.25,
            "mrope_interleaved": True,
            "mrope_section": [11, 11, 10],
        },
    },
    # DeepSeek V3's blocks, at the widths of Moonlight-16B-A3B.
    "latent": {
        "model_type": "deepseek_v3",
        "num_hidden_layers": 6,
        "num_key_value_heads": 16,
        "q_lora_rank": 768,
        "kv_lora_rank": 512,
        "first_k_dense_replace": 1,
        "intermediate_size": 11264,
        "n_routed_experts": 16,
        "num_experts_per_tok": 6,
        "n_shared_experts": 2,
        "moe_intermediate_size": 1408,
        "n_group": 1,
        "topk_group": 1,
        "scoring_func": "sigmoid",
        "max_position_embeddings": 32768,
    },
}


def save(name: str, folder: Path) -> None:
    """Save one of `CONFIGS` in bfloat16, as transformers initializes it."""
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

    config = AutoConfig.for_model(**_COMMON_FIELDS | CONFIGS[name])
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    AutoTokenizer.from_pretrained(checkpoints.SMALLEST_MODEL).save_pretrained(folder)


def convert(sources: Path, arguments: list[str]) -> None:
    """Run llama.cpp's converter, which would not recognize this tokenizer on another family."""
    sys.path[:0] = [str(sources / "gguf-py"), str(sources)]
    from conversion.base import TextModel

    def name_pretokenizer(*_: Any) -> str:
        return "smollm"

    TextModel.get_vocab_base_pre = name_pretokenizer
    sys.argv[1:] = arguments
    runpy.run_path(str(sources / "convert_hf_to_gguf.py"), run_name="__main__")


if __name__ == "__main__":
    action, first, *rest = sys.argv[1:]
    if action == "save":
        save(first, Path(rest[0]))
    else:
        convert(Path(first), rest)
