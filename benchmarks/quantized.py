"""Quantized models beside llama.cpp and Accelerate, and a mixture of experts beside Accelerate."""

import shutil
import sys
from collections.abc import Iterator
from functools import cached_property, partial
from pathlib import Path

from benchmarks import checkpoints, measure, peers, speed
from benchmarks.measure import prefill_rate
from benchmarks.speed import BUDGET, Row, Side, decode

_DECODE_TARGETS = {"Q8_0": 0.9, "Q4_0": 0.75, "Q4_K_M": 0.75}
SCRATCH = peers.HOME / "scratch"


class Cases(speed.Cases):
    names = "gguf", "int4", "experts"
    kinds = tuple(_DECODE_TARGETS)

    def gguf(self) -> Iterator[Row]:
        for kind in self.kinds:
            ours = partial(measure.outsize, peers.install_llama_cpp(self.folder, kind)[1])
            llama, flags = (
                self._llama("-p", 0, "-n", 64, "-d", 64, kind=kind),
                ("--device", "cpu", "--ram", "5GiB"),
            )
            case, target = f"decode, {kind} (lossy), resident", _DECODE_TARGETS[kind]
            yield Row(case, "llama.cpp", "tokens/s", target, decode(ours(64, 65, *flags)), llama)
            llama, run = self._llama("-p", 512, "-n", 0, kind=kind), ours(512, 1, *flags)
            prefill = Side(prefill_rate(run), run.peak_bytes)
            yield Row(
                f"prefill of 512, {kind} (lossy)", "llama.cpp", "tokens/s", 0.9, prefill, llama
            )

    def int4(self) -> Iterator[Row]:
        flags = *BUDGET, "--device", "cpu", "--quantize", "int4", "--scratch", SCRATCH / "outsize"
        measure.outsize(self.folder, 8, 1, *flags)  # makes the cache
        cold = [self.folder, SCRATCH]
        theirs, ours = (
            self._accelerate(cold=cold),
            measure.outsize(self.folder, 32, 48, *flags, cold=cold),
        )
        yield Row(
            "decode, int4 (lossy), at 1 GiB, cold",
            "Accelerate in bf16",
            "tokens/s",
            6,
            decode(ours),
            decode(theirs),
        )

    @cached_property
    def _mixture(self) -> Path:
        shutil.rmtree(SCRATCH / "accelerate", ignore_errors=True)
        (folder := SCRATCH / "mixture").mkdir(parents=True, exist_ok=True)
        checkpoints.write_random_llama(folder, checkpoints.MIXTURE)
        checkpoints.write_word_tokenizer(folder, measure.WORDS)
        return folder

    def experts(self) -> Iterator[Row]:
        """Tokens are sampled, since greedy ones would repeat, and so would their experts."""
        folder, config, case = (
            self._mixture,
            checkpoints.MIXTURE,
            "64 experts, 4 routed, at 1 GiB, cold",
        )
        flags = *BUDGET, "--device", "cpu"
        first, ours = (
            measure.outsize(
                folder, 8, count, *flags, "--temperature", 1, "--seed", 0, cold=[folder]
            )
            for count in (1, 65)
        )
        plan = measure.run(
            [sys.executable, "-m", "outsize", "plan", folder, *flags, "--context", 73, "--json"]
        ).output
        streamed = sum(
            part["bytes"]
            for part in plan["parts"]
            if (part["tier"], part["name"]) == ("disk", "weights")
        )
        table_bytes = 2 * config["vocab_size"] * config["hidden_size"]
        needed = Side(
            (streamed - table_bytes) * config["num_experts_per_tok"] / config["num_experts"] / 1e6,
            None,
        )
        read = Side((ours.disk_bytes - first.disk_bytes) / 64e6, ours.peak_bytes)
        yield Row(f"{case}: needed", "read from the disk", "MB a token", 0.83, needed, read)
        theirs = peers.torch_peer("accelerate", folder, 8, 6, "--ram", "320MiB", cold=[SCRATCH])
        yield Row(case, "Accelerate", "tokens/s", 5, decode(ours), decode(theirs))


if __name__ == "__main__":
    speed.main(Cases, rounds=1)
