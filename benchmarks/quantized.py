"""Compares quantized models, and a mixture of experts, with llama.cpp and Accelerate."""

import shutil
import subprocess
import sys
from collections.abc import Iterator
from functools import cached_property, partial
from pathlib import Path

from benchmarks import checkpoints, commands, measure, peers, speed
from benchmarks.measure import WORDS
from benchmarks.report import Comparison, Measurement
from benchmarks.speed import RESIDENT, STREAMED, SpeedCases

_DECODE_TARGET_RATIOS = {"Q8_0": 0.9, "Q4_0": 0.75, "Q4_K_M": 0.75, "IQ4_XS": 0.85, "IQ2_M": 0.85}
_MIXTURE_PROMPT_TOKENS = 8
_MIXTURE_DECODED_TOKENS = 64
_MIXTURE_CONTEXT_TOKENS = _MIXTURE_PROMPT_TOKENS + 1 + _MIXTURE_DECODED_TOKENS


class QuantizedCases(SpeedCases):
    """The cases in which a token needs fewer bytes than the whole model has in 16 bits."""

    names: tuple[str, ...] = ("gguf", "gptq", "int4", "experts")
    quant_types = tuple(_DECODE_TARGET_RATIOS)

    def gguf(self) -> Iterator[Comparison]:
        """Decode and prefill from the same GGUF file as llama.cpp, with both sides resident."""
        for quant_type in self.quant_types:
            gguf = peers.install_llama_cpp(self.folder, quant_type).gguf
            run_ours = partial(commands.generate, gguf, RESIDENT)

            theirs = self._measure_llama_cpp(["-p", 0, "-n", 64, "-d", 64], quant_type)
            yield Comparison(
                case=f"decode, {quant_type} (lossy), resident",
                peer="llama.cpp",
                ours=Measurement.of_decode(run_ours(prompt_tokens=64, new_tokens=65)),
                theirs=theirs,
                target_ratio=_DECODE_TARGET_RATIOS[quant_type],
            )

            theirs = self._measure_llama_cpp(["-p", 512, "-n", 0], quant_type)
            yield Comparison(
                case=f"prefill of 512, {quant_type} (lossy)",
                peer="llama.cpp",
                ours=Measurement.of_prefill(run_ours(prompt_tokens=512, new_tokens=1)),
                theirs=theirs,
                target_ratio=0.9,
            )

    def gptq(self) -> Iterator[Comparison]:
        """Decode from 4-bit GPTQ, beside outsize's own speed with the same model in Q4_0."""
        folder = peers.SCRATCH / "gptq"
        if not folder.exists():
            writer = [sys.executable, "-m", "benchmarks.gptq_checkpoint", self.folder, folder]
            subprocess.run(measure.as_strings(writer), check=True)
        gguf = peers.install_llama_cpp(self.folder, "Q4_0").gguf
        run = partial(commands.generate, flags=RESIDENT, prompt_tokens=64, new_tokens=65)
        yield Comparison(
            case="decode, 4-bit GPTQ (lossy), resident",
            peer="outsize in Q4_0",
            ours=Measurement.of_decode(run(folder)),
            theirs=Measurement.of_decode(run(gguf)),
            target_ratio=0.85,
        )

    def int4(self) -> Iterator[Comparison]:
        """Decode with --quantize int4 in 1 GiB from the disk, beside Accelerate in 16 bits."""
        flags = [*STREAMED, "--quantize", "int4", "--scratch", peers.SCRATCH / "outsize"]
        run_ours = partial(commands.generate, self.folder, flags)
        run_ours(prompt_tokens=8, new_tokens=1)  # This makes the quantized cache.
        cold = [self.folder, peers.SCRATCH]
        theirs = self._run_accelerate(cold=cold)
        ours = run_ours(prompt_tokens=32, new_tokens=48, cold=cold)
        yield Comparison(
            case="decode, int4 (lossy), at 1 GiB, cold",
            peer="Accelerate in bf16",
            ours=Measurement.of_decode(ours),
            theirs=Measurement.of_decode(theirs),
            target_ratio=6,
        )

    def experts(self) -> Iterator[Comparison]:
        """Decode a mixture in 1 GiB from the disk: its reads, and its speed beside Accelerate."""
        folder = self._mixture_folder
        # Tokens are sampled, since greedy ones would repeat, and so would their experts.
        flags = [*STREAMED, "--temperature", 1, "--seed", 0]
        run_ours = partial(
            commands.generate, folder, flags, prompt_tokens=_MIXTURE_PROMPT_TOKENS, cold=[folder]
        )
        prefill_only = run_ours(new_tokens=1)
        ours = run_ours(new_tokens=1 + _MIXTURE_DECODED_TOKENS)
        read_bytes = (ours.disk_bytes - prefill_only.disk_bytes) / _MIXTURE_DECODED_TOKENS

        case = "64 experts, 4 routed, at 1 GiB, cold"
        yield Comparison(
            case=f"{case}: needed",
            peer="read from the disk",
            ours=Measurement(_needed_bytes_per_token(folder) / 1e6),
            theirs=Measurement(read_bytes / 1e6, ours.peak_bytes),
            target_ratio=0.83,
            unit="MB a token",
        )

        theirs = peers.generate(
            "accelerate",
            folder,
            ["--ram", "320MiB"],
            prompt_tokens=_MIXTURE_PROMPT_TOKENS,
            new_tokens=6,
            cold=[peers.SCRATCH],
        )
        yield Comparison(
            case=case,
            peer="Accelerate",
            ours=Measurement.of_decode(ours),
            theirs=Measurement.of_decode(theirs),
            target_ratio=5,
        )

    @cached_property
    def _mixture_folder(self) -> Path:
        """Write the mixture, in the place of Accelerate's copy of the other model."""
        shutil.rmtree(peers.SCRATCH / "accelerate", ignore_errors=True)
        folder = peers.SCRATCH / "mixture"
        folder.mkdir(parents=True, exist_ok=True)
        checkpoints.write_random_llama(folder, checkpoints.MIXTURE)
        checkpoints.write_word_tokenizer(folder, WORDS)
        return folder


def _needed_bytes_per_token(folder: Path) -> float:
    """Return the size of a token's experts that are not resident, if all are equally busy."""
    config = checkpoints.MIXTURE
    plan = commands.plan(folder, [*STREAMED, "--context", _MIXTURE_CONTEXT_TOKENS])
    streamed_bytes = sum(
        part["bytes"]
        for part in plan["parts"]
        if part["tier"] == "disk" and part["name"] == "weights"
    )
    embedding_bytes = checkpoints.BF16_BYTES * config["vocab_size"] * config["hidden_size"]
    expert_bytes = streamed_bytes - embedding_bytes
    return expert_bytes * config["num_experts_per_tok"] / config["num_experts"]


if __name__ == "__main__":
    speed.main(QuantizedCases, __doc__, default_rounds=1)
