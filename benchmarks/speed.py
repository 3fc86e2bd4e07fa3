"""Compares outsize with its peers on the CPU, for one answer.

Each round runs both sides back to back, and a row of the table shows the median round.
"""

import argparse
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, partial
from pathlib import Path

from benchmarks import checkpoints, commands, measure, peers, report
from benchmarks.commands import ON_CPU, ONE_GIB, Flags
from benchmarks.measure import GiB, MiB, Run
from benchmarks.report import Comparison, Measurement

RESIDENT = (*ON_CPU, "--ram", "5GiB")
STREAMED = (*ON_CPU, *ONE_GIB)

_PROMPT_TOKENS = 32
_MAX_WARM_ATTEMPTS = 4
_MAX_WARM_DISK_BYTES = 256 * MiB
_ALL_LLAMA_CPP_SETTINGS = ("-lm", "mmap,none", "-fa", "on,off")


class SpeedCases:
    """Each method in `names` runs one round of a case, and yields its comparisons."""

    names: tuple[str, ...] = ("cold", "warm", "resident", "prefill")

    def __init__(self) -> None:
        peers.install_packages()
        self.folder = checkpoints.download()
        self.num_threads = commands.doctor()["threads"]
        self._best_llama_cpp_settings: dict[tuple[object, ...], Flags] = {}

    def cold(self) -> Iterator[Comparison]:
        """Decode in 1 GiB from the disk, beside the disk's own rate and beside Accelerate."""
        accelerate = self._run_accelerate(cold=[self.folder, peers.SCRATCH])
        weights = self.folder / "model.safetensors"
        disk_rate_before = measure.direct_read_rate(weights)
        ours = commands.generate(
            self.folder, STREAMED, prompt_tokens=_PROMPT_TOKENS, new_tokens=12, cold=[self.folder]
        )
        disk_rate = (disk_rate_before + measure.direct_read_rate(weights)) / 2
        our_read_rate = ours.output["decode_bytes_read"] / ours.output["decode_seconds"]

        case = "decode at 1 GiB, cold"
        yield Comparison(
            case=case,
            peer="the disk's direct reads",
            ours=Measurement(our_read_rate / 1e9, ours.peak_bytes),
            theirs=Measurement(disk_rate / 1e9),
            target_ratio=0.9,
            unit="GB/s",
        )
        yield Comparison(
            case=case,
            peer="Accelerate",
            ours=Measurement.of_decode(ours),
            theirs=Measurement.of_decode(accelerate),
            target_ratio=1,
        )

    def warm(self) -> Iterator[Comparison]:
        """Decode in 1 GiB from the page cache, beside Accelerate and AirLLM."""
        accelerate = self._run_warm(self._run_accelerate)
        run_ours = partial(commands.generate, self.folder, STREAMED)
        ours = self._run_warm(partial(run_ours, prompt_tokens=_PROMPT_TOKENS, new_tokens=32))
        compare = partial(
            Comparison, case="decode at 1 GiB, warm", ours=Measurement.of_decode(ours)
        )
        yield compare(peer="Accelerate", theirs=Measurement.of_decode(accelerate), target_ratio=2)

        run_airllm = partial(peers.generate, "airllm", self.folder)
        if not (peers.SCRATCH / "airllm").exists():
            run_airllm(prompt_tokens=8, new_tokens=1)  # Its first run writes a copy of the model.
        airllm = self._run_warm(partial(run_airllm, prompt_tokens=_PROMPT_TOKENS, new_tokens=3))
        yield compare(peer="AirLLM", theirs=Measurement.of_decode(airllm), target_ratio=8)

    def resident(self) -> Iterator[Comparison]:
        """Decode with all the weights in RAM, beside llama.cpp and transformers."""
        for context_tokens in (64, 1024):
            llama_cpp = self._measure_llama_cpp(["-p", 0, "-n", 48, "-d", context_tokens])
            ours = commands.generate(
                self.folder, RESIDENT, prompt_tokens=context_tokens, new_tokens=49
            )
            case = f"decode, resident, context {context_tokens:,}"
            compare = partial(Comparison, case=case, ours=Measurement.of_decode(ours))
            yield compare(peer="llama.cpp", theirs=llama_cpp, target_ratio=0.9)

            plain = peers.generate(
                "transformers", self.folder, prompt_tokens=context_tokens, new_tokens=17
            )
            yield compare(peer="transformers", theirs=Measurement.of_decode(plain), target_ratio=2)

    def prefill(self) -> Iterator[Comparison]:
        """Read a prompt, resident and then streamed, beside llama.cpp with all the RAM it wants."""
        llama_cpp = self._measure_llama_cpp(["-p", 512, "-n", 0])
        settings: list[tuple[str, Flags, list[Path]]] = [
            ("resident", RESIDENT, []),
            ("at 1 GiB, cold", STREAMED, [self.folder]),
        ]
        for name, flags, cold in settings:
            ours = commands.generate(self.folder, flags, prompt_tokens=512, new_tokens=1, cold=cold)
            yield Comparison(
                case=f"prefill of 512, {name}",
                peer="llama.cpp",
                ours=Measurement.of_prefill(ours),
                theirs=llama_cpp,
                target_ratio=1,
            )

    @cached_property
    def _run_accelerate(self) -> Callable[..., Run]:
        """Return what runs Accelerate, with the largest `max_memory` whose peak stays in 1 GiB."""
        for limit_mib in range(832, 0, -64):
            run = partial(
                peers.generate,
                "accelerate",
                self.folder,
                ["--ram", f"{limit_mib}MiB"],
                prompt_tokens=_PROMPT_TOKENS,
                new_tokens=8,
            )
            if run().peak_bytes <= GiB:
                return run
        raise SystemExit("Accelerate does not fit in 1 GiB with this build of torch.")

    def _run_warm(self, start: Callable[[], Run]) -> Run:
        """Run with the model in the page cache. A run that went to the disk is thrown away."""
        for _ in range(_MAX_WARM_ATTEMPTS):
            measure.warm([self.folder, peers.SCRATCH])
            run = start()
            if run.disk_bytes < _MAX_WARM_DISK_BYTES:
                return run
        raise SystemExit("The page cache does not hold the model on this machine.")

    def _measure_llama_cpp(self, test: Sequence[object], quant_type: str = "BF16") -> Measurement:
        """Run a test of llama-bench's on our model."""
        return self._measure_gguf(peers.install_llama_cpp(self.folder, quant_type), test)

    def _measure_gguf(self, llama_cpp: peers.LlamaCpp, test: Sequence[object]) -> Measurement:
        """Run a test of llama-bench's.

        The first round tries each way of loading and of attending, and later ones keep the best.
        """
        key = (llama_cpp.gguf, *test)
        settings = self._best_llama_cpp_settings.get(key, _ALL_LLAMA_CPP_SETTINGS)
        run = peers.llama_bench(llama_cpp, [*test, *settings], num_threads=self.num_threads)
        best = run.output
        flash_attention = "on" if best["flash_attn"] else "off"
        self._best_llama_cpp_settings[key] = ("-lm", best["load_mode"], "-fa", flash_attention)
        return Measurement(best["avg_ts"], run.peak_bytes)


def main(cases_class: type[SpeedCases], description: str | None, default_rounds: int) -> None:
    """Run the cases that the command line asks for, and print their table."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--only", nargs="+", choices=cases_class.names, default=cases_class.names)
    parser.add_argument("--rounds", type=int, default=default_rounds)
    arguments = parser.parse_args()

    cases = cases_class()
    comparisons = []
    try:
        for name in arguments.only:
            run_round = getattr(cases, name)
            for _ in range(arguments.rounds):
                for comparison in run_round():
                    comparison.log()
                    comparisons.append(comparison)
    finally:
        peers.clear_scratch()
    report.print_comparisons(comparisons)


if __name__ == "__main__":
    main(SpeedCases, __doc__, default_rounds=3)
