"""Measures mixtures of experts, resident and from the disk, beside llama.cpp and the disk."""

import os
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

from benchmarks import checkpoints, commands, measure, peers, speed
from benchmarks.architectures import beside_plan
from benchmarks.commands import NO_DRAFT, ON_CPU
from benchmarks.measure import WORDS, Run
from benchmarks.report import Comparison, Measurement
from benchmarks.speed import STREAMED, SpeedCases

_REAL_MIXTURE = "ibm-granite/granite-3.1-1b-a400m-instruct"
_REAL_PROMPT = "Explain how vaccines train the immune system."
_RESIDENT = (*ON_CPU, "--ram", "19GiB")
_IN_4_GIB = (*ON_CPU, "--ram", "4GiB")
# Greedy tokens from random weights would repeat, and so would their experts.
_SAMPLED = ("--temperature", 1, "--seed", 0)
_NEW_TOKENS = 48
_PROMPT_TOKENS = 16
# The bytes of random_mixture.py's experts that a token chooses: 8 in each of 48 layers.
_CHOSEN_BYTES = 8 * 24 * (2_654_208 + 3_059_712)


class MixtureCases(SpeedCases):
    """`mixture` is Qwen3-30B-A3B in Q4_K_M, with random weights. It needs 20 GiB of free RAM."""

    names: tuple[str, ...] = ("mixture", "mixture_cold", "real_mixture")

    def mixture(self) -> Iterator[Comparison]:
        """Decode and prefill with every expert in RAM."""
        gguf = _write_mixture()
        llama_cpp = peers.LlamaCpp(peers.build_llama_cpp() / "llama-bench", gguf)
        theirs = self._measure_gguf(llama_cpp, ["-p", 0, "-n", _NEW_TOKENS])
        ours = _decode(gguf, _RESIDENT)
        case = "mixture, decode, resident"
        yield Comparison(
            case=case,
            peer="llama.cpp",
            ours=Measurement.of_decode(ours),
            theirs=theirs,
            target_ratio=0.9,
        )
        yield beside_plan(case, ours, gguf, _RESIDENT)

        theirs = self._measure_gguf(llama_cpp, ["-p", 512, "-n", 0])
        ours = commands.generate(gguf, _RESIDENT, prompt_tokens=512, new_tokens=1)
        yield Comparison(
            case="mixture, prefill of 512, resident",
            peer="llama.cpp",
            ours=Measurement.of_prefill(ours),
            theirs=theirs,
            target_ratio=1.3,
        )

    def mixture_cold(self) -> Iterator[Comparison]:
        """Decode in 4 GiB. An expert that was read ahead in vain does not count."""
        gguf = _write_mixture()
        ours = _decode(gguf, _IN_4_GIB, cold=[gguf.parent])
        disk_rate = measure.direct_read_rate(gguf)
        needed_bytes = (1 - ours.output["expert_hit_rate"]) * _CHOSEN_BYTES
        case = "mixture, decode at 4 GiB, cold"
        yield Comparison(
            case=f"{case}: reads that were needed",
            peer="the disk's direct reads",
            ours=Measurement(needed_bytes * ours.decode_rate / 1e9, ours.peak_bytes),
            theirs=Measurement(disk_rate / 1e9),
            target_ratio=0.75,
            unit="GB/s",
        )
        yield beside_plan(case, ours, gguf, _IN_4_GIB)

    def real_mixture(self) -> Iterator[Comparison]:
        """Answer with a trained mixture in 1 GiB, beside its plan."""
        folder = checkpoints.download(_REAL_MIXTURE)
        answer = ["--max-new-tokens", _NEW_TOKENS + 1, "--temperature", 0, "--ignore-eos"]
        flags = [*answer, *STREAMED, *NO_DRAFT]
        ours = commands.outsize("run", folder, _REAL_PROMPT, *flags, cold=[folder])
        case = "granite-3.1-1b-a400m, decode at 1 GiB, cold"
        yield beside_plan(case, commands.require_kept_to_plan(ours), folder, STREAMED)


def _write_mixture() -> Path:
    gguf = peers.SCRATCH / "qwen3-30b-a3b" / "model.gguf"
    if not (gguf.parent / "tokenizer.json").exists():
        gguf.parent.mkdir(parents=True, exist_ok=True)
        subprocess.run([sys.executable, "-m", "benchmarks.random_mixture", gguf], check=True)
        with gguf.open("rb") as file:
            os.fsync(file.fileno())  # Only clean pages can be evicted.
        checkpoints.write_word_tokenizer(gguf.parent, WORDS)
    return gguf


def _decode(gguf: Path, flags: commands.Flags, cold: list[Path] | None = None) -> Run:
    run = commands.generate(
        gguf,
        [*flags, *_SAMPLED],
        prompt_tokens=_PROMPT_TOKENS,
        new_tokens=_NEW_TOKENS + 1,
        cold=cold or [],
    )
    return commands.require_kept_to_plan(run)


if __name__ == "__main__":
    speed.main(MixtureCases, __doc__, default_rounds=1)
