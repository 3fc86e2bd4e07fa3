"""outsize beside its peers on the CPU. Each round runs both sides back to back, and a row shows the median round."""

import argparse
import shutil
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import cached_property, partial
from typing import NamedTuple

from benchmarks import measure, peers
from benchmarks.measure import MiB, Run, decode_rate, prefill_rate

BUDGET = "--ram", "1GiB"


class Side(NamedTuple):
    rate: float
    peak_bytes: int | None


class Row(NamedTuple):
    case: str
    peer: str
    unit: str
    target: float
    ours: Side
    theirs: Side

    @property
    def ratio(self) -> float:
        return self.ours.rate / self.theirs.rate

    def logged(self) -> "Row":
        print(
            f"{self.case}, {self.peer}: {self.ours.rate:.3g} / {self.theirs.rate:.3g}",
            file=sys.stderr,
        )
        return self


def decode(result: Run) -> Side:
    return Side(decode_rate(result), result.peak_bytes)


class Cases:
    names: tuple[str, ...] = "cold", "warm", "resident", "prefill"

    def __init__(self) -> None:
        peers.install_packages()
        self.folder = measure.model_folder()
        self.machine = measure.machine()
        self._best_llama_flags: dict[tuple[object, ...], tuple[object, ...]] = {}

    def _outsize(
        self, prompt_tokens: int, new_tokens: int, *flags: object, cold: bool = False
    ) -> Run:
        folders = [self.folder] if cold else []
        return measure.outsize(
            self.folder, prompt_tokens, new_tokens, "--device", "cpu", *flags, cold=folders
        )

    @cached_property
    def _accelerate(self) -> Callable[..., Run]:
        """With the largest `max_memory` whose measured peak stays inside outsize's budget."""
        for mebibytes in range(832, 0, -64):
            start = partial(
                peers.torch_peer, "accelerate", self.folder, 32, 8, "--ram", f"{mebibytes}MiB"
            )
            if start().peak_bytes <= 1024 * MiB:
                return start
        raise SystemExit("Accelerate does not fit in 1 GiB with this build of torch.")

    def _warm(self, start: Callable[[], Run]) -> Run:
        """A run that went to the disk was not warm, and is thrown away."""
        for _ in range(4):
            measure.warm([self.folder, peers.HOME / "scratch"])
            if (result := start()).disk_bytes < 256 * MiB:
                return result
        raise SystemExit("The page cache does not hold the model on this machine.")

    def _llama(self, *test: object, kind: str = "BF16") -> Side:
        """The first round tries each way of loading and of attending, and later ones keep the best."""
        flags = self._best_llama_flags.get((kind, *test), ("-lm", "mmap,none", "-fa", "on,off"))
        result = peers.llama_bench(
            peers.install_llama_cpp(self.folder, kind), self.machine["threads"], *test, *flags
        )
        best = result.output
        self._best_llama_flags[kind, *test] = (
            "-lm",
            best["load_mode"],
            "-fa",
            "on" if best["flash_attn"] else "off",
        )
        return Side(best["avg_ts"], result.peak_bytes)

    def cold(self) -> Iterator[Row]:
        accelerate = self._accelerate(cold=[self.folder, peers.HOME / "scratch"])
        disk_rate = partial(measure.direct_read_rate, self.folder / "model.safetensors")
        before, ours, after = disk_rate(), self._outsize(32, 12, *BUDGET, cold=True), disk_rate()
        disk = Side((before + after) / 2e9, None)
        read = Side(
            ours.output["decode_bytes_read"] / ours.output["decode_seconds"] / 1e9, ours.peak_bytes
        )
        yield Row("decode at 1 GiB, cold", "the disk's direct reads", "GB/s", 0.9, read, disk)
        yield Row(
            "decode at 1 GiB, cold", "Accelerate", "tokens/s", 1, decode(ours), decode(accelerate)
        )

    def warm(self) -> Iterator[Row]:
        row = partial(Row, "decode at 1 GiB, warm")
        accelerate = decode(self._warm(self._accelerate))
        ours = decode(self._warm(partial(self._outsize, 32, 32, *BUDGET)))
        yield row("Accelerate", "tokens/s", 2, ours, accelerate)
        if not (
            peers.HOME / "scratch/airllm"
        ).exists():  # its first run writes a second copy of the model
            peers.torch_peer("airllm", self.folder, 8, 1)
        airllm = self._warm(partial(peers.torch_peer, "airllm", self.folder, 32, 3))
        yield row("AirLLM", "tokens/s", 8, ours, decode(airllm))

    def resident(self) -> Iterator[Row]:
        for context in (64, 1024):
            row = partial(Row, f"decode, resident, context {context:,}")
            llama = self._llama("-p", 0, "-n", 48, "-d", context)
            ours = decode(self._outsize(context, 49, "--ram", "5GiB"))
            yield row("llama.cpp", "tokens/s", 0.9, ours, llama)
            yield row(
                "transformers",
                "tokens/s",
                2,
                ours,
                decode(peers.torch_peer("transformers", self.folder, context, 17)),
            )

    def prefill(self) -> Iterator[Row]:
        llama = self._llama("-p", 512, "-n", 0)
        for case, ram, cold in (("resident", "5GiB", False), ("at 1 GiB, cold", "1GiB", True)):
            ours = self._outsize(512, 1, "--ram", ram, cold=cold)
            yield Row(
                f"prefill of 512, {case}",
                "llama.cpp",
                "tokens/s",
                1,
                Side(prefill_rate(ours), ours.peak_bytes),
                llama,
            )


def _cell(side: Side, unit: str) -> str:
    return f"{side.rate:.3g} {unit}" + (
        f", {side.peak_bytes / MiB:,.0f} MiB" if side.peak_bytes else ""
    )


def print_rows(cases: list[list[Row]], model: str = measure.MODEL) -> None:
    """Each case has a row for each round."""
    machine, table = measure.machine(), []
    print(
        f"{model} on {machine['cpu']['name']}, {machine['threads']} threads, {machine['kernels']}"
    )
    print(
        *(f"{name} {number}" for name, number in machine["versions"].items()), sep=", ", end="\n\n"
    )
    for rows in cases:
        rows.sort(key=lambda row: row.ratio)
        row = rows[(len(rows) - 1) // 2]
        ratio = f"**{row.ratio:.2f}x**" + (
            f" ({rows[0].ratio:.2f} to {rows[-1].ratio:.2f})" if rows[1:] else ""
        )
        target = f"{row.target:g}x" + ("" if row.ratio >= row.target else ", missed")
        table.append(
            (
                row.case,
                _cell(row.ours, row.unit),
                row.peer,
                _cell(row.theirs, row.unit),
                ratio,
                target,
            )
        )
    measure.print_table(
        ("Case", "outsize, and its peak", "Peer", "Peer, and its peak", "Ratio", "Target"), table
    )


def main(kind: type[Cases] = Cases, rounds: int = 3) -> None:
    names = kind.names
    parser = argparse.ArgumentParser(description=sys.modules[kind.__module__].__doc__)
    parser.add_argument("--only", nargs="+", choices=names, default=names)
    parser.add_argument("--rounds", type=int, default=rounds)
    arguments, cases = parser.parse_args(), kind()
    found: dict[tuple[str, str], list[Row]] = defaultdict(list)
    try:
        for name in arguments.only:
            for _ in range(arguments.rounds):
                for row in getattr(cases, name)():
                    found[row.case, row.peer].append(row.logged())
    finally:
        shutil.rmtree(peers.HOME / "scratch", ignore_errors=True)
    print_rows(list(found.values()))


if __name__ == "__main__":
    main()
