"""Generates with transformers, Accelerate or AirLLM, and prints the timings as `outsize run --json` does."""

import argparse
import contextlib
import json
import sys
import time
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, StoppingCriteria


class Clock(StoppingCriteria):
    """`generate` asks after each token whether to stop, which is when the token is done."""

    def __init__(self) -> None:
        self.times = [time.perf_counter()]

    def __call__(self, input_ids: torch.Tensor, scores: Any, **_: Any) -> torch.Tensor:
        input_ids[0, -1].item()  # waits for a GPU
        self.times.append(time.perf_counter())
        return torch.zeros(len(input_ids), dtype=torch.bool, device=input_ids.device)


def load(arguments: argparse.Namespace) -> Any:
    if arguments.peer == "airllm":
        from airllm import AutoModel

        shards = arguments.scratch / "airllm"
        shards.mkdir(parents=True, exist_ok=True)
        return AutoModel.from_pretrained(
            arguments.model, device="cpu", dtype=torch.bfloat16, layer_shards_saving_path=shards
        )
    if arguments.peer == "transformers":
        return AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.bfloat16).to(
            arguments.device
        )
    limits = {"cpu": arguments.ram} | ({0: arguments.vram} if arguments.vram else {})
    return AutoModelForCausalLM.from_pretrained(
        arguments.model,
        dtype=torch.bfloat16,
        device_map="auto",
        max_memory=limits,
        offload_folder=arguments.scratch / "accelerate",
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("peer", choices=["transformers", "accelerate", "airllm"])
    parser.add_argument("model")
    parser.add_argument("prompt_tokens", type=int)
    parser.add_argument("new_tokens", type=int)
    parser.add_argument("--scratch", type=Path, required=True)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--rows", type=int, default=1)
    parser.add_argument("--ram")
    parser.add_argument("--vram")
    arguments = parser.parse_args()
    with contextlib.redirect_stdout(sys.stderr):
        model, count = load(arguments), arguments.new_tokens
        prompt, clock = (
            torch.randint(
                100, 10_000, (arguments.rows, arguments.prompt_tokens), device=arguments.device
            ),
            Clock(),
        )
        output = model.generate(
            prompt,
            do_sample=False,
            min_new_tokens=count,
            max_new_tokens=count,
            use_cache=True,
            stopping_criteria=[clock],
        )
    start, first, last = clock.times[0], clock.times[1], clock.times[-1]
    timings = {"prefill_seconds": first - start, "decode_seconds": last - first}
    if arguments.device == "cuda":
        free_bytes, total_bytes = torch.cuda.mem_get_info()
        timings["vram"] = total_bytes - free_bytes
    print(
        json.dumps(
            {
                "prompt_tokens": arguments.prompt_tokens,
                "token_ids": output[0, -count:].tolist(),
                **timings,
            }
        )
    )


if __name__ == "__main__":
    main()
