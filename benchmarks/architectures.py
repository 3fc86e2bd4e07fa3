"""Compares outsize with llama.cpp on hybrid and latent models, and with its own plans for them."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

from benchmarks import commands, peers, speed
from benchmarks.commands import NO_DRAFT, ON_CPU, Flags
from benchmarks.measure import Run
from benchmarks.report import Comparison, Measurement
from benchmarks.speed import STREAMED, SpeedCases

_RESIDENT = (*ON_CPU, "--ram", "7GiB")
_NEW_TOKENS = 48
_BATCH_ROWS = 16
_MAX_PLAN_ERROR = 1.4
_CACHED_PROMPT_TOKENS = 4000


class ArchitectureCases(SpeedCases):
    """The models are those of wide_models.py. llama.cpp runs its own conversion of each."""

    names: tuple[str, ...] = ("hybrid", "latent", "hybrid_batch", "prompt_cache")

    def hybrid(self) -> Iterator[Comparison]:
        """Measure Qwen3.5-35B-A3B's blocks."""
        yield from self._compare_wide_model("hybrid")

    def latent(self) -> Iterator[Comparison]:
        """Measure DeepSeek V3's kind of block."""
        yield from self._compare_wide_model("latent")

    def _compare_wide_model(self, name: str) -> Iterator[Comparison]:
        folder, llama_cpp = peers.install_wide_model(name)
        for context_tokens in (64, 4096):
            test = ["-p", 0, "-n", _NEW_TOKENS, "-d", context_tokens]
            theirs = self._measure_gguf(llama_cpp, test)
            ours = _decode(folder, _RESIDENT, context_tokens)
            case = f"{name}, decode, resident, context {context_tokens:,}"
            yield Comparison(
                case=case,
                peer="llama.cpp",
                ours=Measurement.of_decode(ours),
                theirs=theirs,
                target_ratio=0.9,
            )
            yield beside_plan(case, ours, folder, _RESIDENT)

        theirs = self._measure_gguf(llama_cpp, ["-p", 512, "-n", 0])
        ours = commands.generate(folder, _RESIDENT, prompt_tokens=512, new_tokens=1)
        yield Comparison(
            case=f"{name}, prefill of 512, resident",
            peer="llama.cpp",
            ours=Measurement.of_prefill(ours),
            theirs=theirs,
            target_ratio=1.3,
        )

        flags = [*STREAMED, "--io", "direct"]
        ours = _decode(folder, flags, prompt_tokens=64)
        yield beside_plan(f"{name}, decode at 1 GiB, cold", ours, folder, flags)

    def hybrid_batch(self) -> Iterator[Comparison]:
        """Decode 16 sequences together, beside one alone. Their prompts are single tokens."""
        folder, _ = peers.install_wide_model("hybrid")
        alone = _decode(folder, _RESIDENT, prompt_tokens=8)
        together = commands.batch(
            folder, _RESIDENT, num_rows=_BATCH_ROWS, prompt_tokens=1, new_tokens=_NEW_TOKENS
        )
        yield Comparison(
            case=f"hybrid, {_BATCH_ROWS} sequences, resident",
            peer="one sequence",
            ours=Measurement.of_batch(together),
            theirs=Measurement.of_decode(alone),
            target_ratio=4,
        )

    def prompt_cache(self) -> Iterator[Comparison]:
        """Answer a long prompt in a new process, beside the process that computed it first."""
        hybrid, _ = peers.install_wide_model("hybrid")
        for name, folder in (("dense", self.folder), ("hybrid", hybrid)):
            with peers.temporary_folder() as scratch:
                flags = [*_RESIDENT, "--prompt-cache", "2GiB", "--scratch", scratch]
                answer = partial(_decode, folder, flags, _CACHED_PROMPT_TOKENS, new_tokens=8)
                first = answer()
                second = answer()
            if first.output["token_ids"] != second.output["token_ids"]:
                raise SystemExit(f"The {name} model's cached prompt gave another answer.")
            yield Comparison(
                case=f"{name}, a prompt of {_CACHED_PROMPT_TOKENS:,} tokens after a restart",
                peer="the first time",
                ours=Measurement.of_prefill(second),
                theirs=Measurement.of_prefill(first),
                target_ratio=10,
            )


def _decode(folder: Path, flags: Flags, prompt_tokens: int, new_tokens: int = _NEW_TOKENS) -> Run:
    run = commands.generate(folder, flags, prompt_tokens=prompt_tokens, new_tokens=new_tokens + 1)
    return commands.require_kept_to_plan(run)


def beside_plan(case: str, run: Run, folder: Path, flags: Flags) -> Comparison:
    """Compare a run with its plan. The target also has an upper end, at `_MAX_PLAN_ERROR`."""
    lengths = ["--prompt-tokens", run.output["prompt_tokens"], "--max-new-tokens", _NEW_TOKENS]
    plan = commands.plan(folder, [*flags, *lengths, *NO_DRAFT])
    return Comparison(
        case=case,
        peer="its plan",
        ours=Measurement.of_decode(run),
        theirs=Measurement(plan["tokens_per_second"]),
        target_ratio=round(1 / _MAX_PLAN_ERROR, 2),
    )


if __name__ == "__main__":
    speed.main(ArchitectureCases, __doc__, default_rounds=1)
