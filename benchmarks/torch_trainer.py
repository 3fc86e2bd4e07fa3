"""Trains with a plain PyTorch loop, and prints the rate as `outsize train --json` does."""

import argparse
import json
import time

import torch
from transformers import AutoModelForCausalLM


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    for name in ("rows", "tokens", "steps"):
        parser.add_argument(name, type=int)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--float32", action="store_true", help="No autocast to bfloat16.")
    parser.add_argument(
        "--only-load", action="store_true", help="As each rank does before it is sharded."
    )
    parser.add_argument(
        "--only-shard", action="store_true", help="As each of outsize's ranks does."
    )
    arguments = parser.parse_args()
    if arguments.only_shard:
        import outsize

        with outsize.Trainer(
            arguments.model, device="cpu", batch=arguments.rows, seq_len=arguments.tokens
        ):
            return time.sleep(2)
    model = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.float32).to(
        arguments.device
    )
    if arguments.only_load:
        torch.distributed.init_process_group("gloo")
        torch.distributed.barrier()
        return time.sleep(2)
    model.train().gradient_checkpointing_enable()
    optimizer, times = torch.optim.AdamW(model.parameters(), 2e-5, fused=True), []
    for _ in range(arguments.steps):
        ids = torch.randint(
            model.config.vocab_size, (arguments.rows, arguments.tokens), device=arguments.device
        )
        with torch.autocast(arguments.device, torch.bfloat16, enabled=not arguments.float32):
            loss = model(ids, labels=ids, use_cache=False).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        next(model.parameters()).flatten()[0].item()  # waits for a GPU
        times.append(time.perf_counter())
    result = {"tokens_per_second": (len(times) - 1) * ids.numel() / (times[-1] - times[0])}
    if arguments.device == "cuda":
        free_bytes, total_bytes = torch.cuda.mem_get_info()
        result["vram"] = total_bytes - free_bytes
    print(json.dumps(result))


if __name__ == "__main__":
    main()
