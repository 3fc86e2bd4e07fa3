"""Generates with transformers, Accelerate or AirLLM, and prints what `outsize run --json` would."""

import argparse
import contextlib
import json
import sys
import time
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, StoppingCriteria


class _TokenClock(StoppingCriteria):
    """Notes when each token is done, which is when `generate` asks whether to stop."""

    def __init__(self) -> None:
        self.started_at = time.perf_counter()
        self.token_times: list[float] = []

    def __call__(self, input_ids: torch.Tensor, scores: Any, **_: Any) -> torch.Tensor:
        input_ids[0, -1].item()  # This waits for a GPU.
        self.token_times.append(time.perf_counter())
        return torch.zeros(len(input_ids), dtype=torch.bool, device=input_ids.device)


def _load_with_transformers(arguments: argparse.Namespace) -> Any:
    model = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.bfloat16)
    return model.to(arguments.device)


def _load_with_accelerate(arguments: argparse.Namespace) -> Any:
    max_memory: dict[str | int, str] = {"cpu": arguments.ram}
    if arguments.vram:
        max_memory[0] = arguments.vram
    return AutoModelForCausalLM.from_pretrained(
        arguments.model,
        dtype=torch.bfloat16,
        device_map="auto",
        max_memory=max_memory,
        offload_folder=arguments.scratch / "accelerate",
    )


def _load_with_airllm(arguments: argparse.Namespace) -> Any:
    from airllm import AutoModel

    shards = arguments.scratch / "airllm"
    shards.mkdir(parents=True, exist_ok=True)
    return AutoModel.from_pretrained(
        arguments.model, device="cpu", dtype=torch.bfloat16, layer_shards_saving_path=shards
    )


_LOADERS = {
    "transformers": _load_with_transformers,
    "accelerate": _load_with_accelerate,
    "airllm": _load_with_airllm,
}


def _generate(arguments: argparse.Namespace) -> dict[str, Any]:
    """Load the model, answer random prompts greedily, and return the timings."""
    model = _LOADERS[arguments.peer](arguments)
    shape = (arguments.rows, arguments.prompt_tokens)
    prompts = torch.randint(100, 10_000, shape, device=arguments.device)
    clock = _TokenClock()
    sequences = model.generate(
        prompts,
        do_sample=False,
        min_new_tokens=arguments.new_tokens,
        max_new_tokens=arguments.new_tokens,
        use_cache=True,
        stopping_criteria=[clock],
    )
    result = {
        "prompt_tokens": arguments.prompt_tokens,
        "token_ids": sequences[0, -arguments.new_tokens :].tolist(),
        "prefill_seconds": clock.token_times[0] - clock.started_at,
        "decode_seconds": clock.token_times[-1] - clock.token_times[0],
    }
    if arguments.device == "cuda":
        free_bytes, total_bytes = torch.cuda.mem_get_info()
        result["vram"] = total_bytes - free_bytes
    return result


def main() -> None:
    """Run the peer that the command line names."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("peer", choices=_LOADERS)
    parser.add_argument("model")
    parser.add_argument("prompt_tokens", type=int)
    parser.add_argument("new_tokens", type=int)
    parser.add_argument("--scratch", type=Path, required=True)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--rows", type=int, default=1)
    parser.add_argument("--ram", help="Accelerate's limit on the weights in RAM")
    parser.add_argument("--vram", help="Accelerate's limit on the weights in VRAM")
    arguments = parser.parse_args()
    with contextlib.redirect_stdout(sys.stderr):  # What the peers print would spoil the JSON.
        result = _generate(arguments)
    print(json.dumps(result))


if __name__ == "__main__":
    main()
