"""Trains with a plain PyTorch loop, and prints the rate as `outsize train --json` does."""

import argparse
import json
import time
from typing import Any

import torch
from transformers import AutoModelForCausalLM

_HOLD_SECONDS = 2  # The parent only samples the memory, so a loaded rank stays for a while.


def _load(arguments: argparse.Namespace) -> Any:
    model = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.float32)
    return model.to(arguments.device)


def _only_load(arguments: argparse.Namespace) -> None:
    """Hold a whole copy of the model on every rank at once."""
    model = _load(arguments)
    torch.distributed.init_process_group("gloo")
    torch.distributed.barrier()
    time.sleep(_HOLD_SECONDS)
    del model


def _only_shard(arguments: argparse.Namespace) -> None:
    """Hold this rank's shard of the model, as outsize loads it."""
    import outsize

    with outsize.Trainer(
        arguments.model, device="cpu", batch=arguments.rows, seq_len=arguments.tokens
    ):
        time.sleep(_HOLD_SECONDS)


def _train(arguments: argparse.Namespace) -> dict[str, float]:
    """Train on random tokens, and return the rate of the steps after the first."""
    model = _load(arguments)
    model.train().gradient_checkpointing_enable()
    optimizer = torch.optim.AdamW(model.parameters(), lr=2e-5, fused=True)
    shape = (arguments.rows, arguments.tokens)
    step_end_times = []
    for _ in range(arguments.steps):
        token_ids = torch.randint(model.config.vocab_size, shape, device=arguments.device)
        with torch.autocast(arguments.device, torch.bfloat16, enabled=not arguments.float32):
            loss = model(token_ids, labels=token_ids, use_cache=False).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        next(model.parameters()).flatten()[0].item()  # This waits for a GPU.
        step_end_times.append(time.perf_counter())

    timed_tokens = (arguments.steps - 1) * arguments.rows * arguments.tokens
    result = {"tokens_per_second": timed_tokens / (step_end_times[-1] - step_end_times[0])}
    if arguments.device == "cuda":
        free_bytes, total_bytes = torch.cuda.mem_get_info()
        result["vram"] = total_bytes - free_bytes
    return result


def _train_lora(arguments: argparse.Namespace) -> dict[str, float]:
    """Train an adapter in PEFT's fastest way: a row at a time, and with nothing recomputed."""
    import peft

    dtype = torch.float32 if arguments.float32 else torch.bfloat16
    model = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=dtype)
    linear_layers = [
        name
        for name, module in model.named_modules()
        if isinstance(module, torch.nn.Linear) and module is not model.get_output_embeddings()
    ]
    config = peft.LoraConfig(r=arguments.lora, target_modules=linear_layers)
    model = peft.get_peft_model(model, config).train()
    optimizer = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad])
    step_end_times = []
    for _ in range(arguments.steps):
        for row in torch.randint(model.config.vocab_size, (arguments.rows, 1, arguments.tokens)):
            model(row, labels=row, use_cache=False).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        step_end_times.append(time.perf_counter())
    timed_tokens = (arguments.steps - 1) * arguments.rows * arguments.tokens
    return {"tokens_per_second": timed_tokens / (step_end_times[-1] - step_end_times[0])}


def main() -> None:
    """Train, or only load the model if the command line says so."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("rows", type=int)
    parser.add_argument("tokens", type=int)
    parser.add_argument("steps", type=int)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--lora", type=int, metavar="RANK", help="train an adapter, with PEFT")
    parser.add_argument("--float32", action="store_true", help="do not autocast to bfloat16")
    parser.add_argument(
        "--only-load", action="store_true", help="load a whole copy, as a rank does before sharding"
    )
    parser.add_argument(
        "--only-shard", action="store_true", help="load a shard, as each of outsize's ranks does"
    )
    arguments = parser.parse_args()
    if arguments.only_shard:
        _only_shard(arguments)
    elif arguments.only_load:
        _only_load(arguments)
    elif arguments.lora:
        print(json.dumps(_train_lora(arguments)))
    else:
        print(json.dumps(_train(arguments)))


if __name__ == "__main__":
    main()
