"""Runs a command and watches it from outside.

Nothing in this process imports torch: a child's peak, as the kernel reports it, starts from its parent's.
"""

import contextlib
import json
import mmap
import os
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from huggingface_hub import snapshot_download

MiB = 1 << 20
MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
NO_GUESSES = "--draft", "none"  # made-up prompts repeat, and n-grams would flatter them
WORDS = (
    "the",
    "river",
    "ran",
    "past",
    "an",
    "old",
    "stone",
    "house",
    "and",
    "down",
    "to",
    "a",
    "field",
)  # a token each


@dataclass(frozen=True)
class Run:
    output: Any
    """The JSON that the command printed."""
    peak_bytes: int
    disk_bytes: int
    """Read from the disk itself, not the page cache."""


def files_under(folders: Sequence[Path]) -> list[Path]:
    return [path for folder in folders for path in folder.rglob("*") if path.is_file()]


def evict(folders: Sequence[Path]) -> None:
    for path in files_under(folders):
        with contextlib.suppress(FileNotFoundError), path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def warm(folders: Sequence[Path]) -> None:
    for path in files_under(folders):
        with path.open("rb", buffering=0) as file:
            while file.read(8 * MiB):
                pass


def run(
    command: Sequence[object], *, cold: Sequence[Path] = (), env: dict[str, str] | None = None
) -> Run:
    """Files under the `cold` folders are kept out of the page cache, as on a machine too small for them."""
    evict(cold)
    finished = threading.Event()

    def keep_cold() -> None:
        while not finished.wait(0.25):
            evict(cold)

    with tempfile.TemporaryFile() as out, tempfile.TemporaryFile() as err:
        words = [str(word) for word in command]
        child = subprocess.Popen(
            words, stdin=subprocess.DEVNULL, stdout=out, stderr=err, env=os.environ | (env or {})
        )
        threading.Thread(target=keep_cold, daemon=True).start()
        _, status, usage = os.wait4(child.pid, 0)
        finished.set()
        child.returncode = os.waitstatus_to_exitcode(status)
        out.seek(0), err.seek(0)
        if child.returncode:
            raise subprocess.CalledProcessError(
                child.returncode, words, out.read(), err.read().decode()[-2000:]
            )
        return Run(json.loads(out.read()), usage.ru_maxrss * 1024, usage.ru_inblock * 512)


def outsize(
    model: object,
    prompt_tokens: int,
    new_tokens: int,
    *flags: object,
    cold: Sequence[Path] = (),
    python: object = None,
) -> Run:
    prompt = "".join(" " + WORDS[index % len(WORDS)] for index in range(prompt_tokens))
    answer = (
        "--raw",
        "--ignore-eos",
        "--temperature",
        0,
        "--max-new-tokens",
        new_tokens,
        *NO_GUESSES,
        "--json",
    )
    return run(
        [python or sys.executable, "-m", "outsize", "run", model, prompt, *answer, *flags],
        cold=cold,
    )


def outsize_batch(
    model: object,
    rows: int,
    prompt_tokens: int,
    new_tokens: int,
    *flags: object,
    cold: Sequence[Path] = (),
) -> Run:
    lengths = "--synthetic", rows, "--prompt-tokens", prompt_tokens, "--max-new-tokens", new_tokens
    with tempfile.TemporaryDirectory() as folder:
        answer = (
            "-o",
            Path(folder) / "out.jsonl",
            "--ignore-eos",
            "--temperature",
            0,
            *NO_GUESSES,
            "--json",
        )
        return run(
            [sys.executable, "-m", "outsize", "batch", model, *lengths, *answer, *flags], cold=cold
        )


def outsize_train(
    model: object,
    rows: int,
    tokens: int,
    steps: int,
    *flags: object,
    home: Path,
    cold: bool = False,
) -> Run:
    """On synthetic rows. All that it writes goes under `home`, and is removed."""
    sizes = "--synthetic", rows * steps, "--batch", rows, "--seq-len", tokens, "--steps", steps
    with tempfile.TemporaryDirectory(dir=home) as folder:
        places = "--out", Path(folder) / "out", "--scratch", Path(folder) / "scratch", "--json"
        command = [sys.executable, "-m", "outsize", "train", model, *sizes, *places, *flags]
        return run(command, cold=[Path(folder), Path(str(model))] if cold else [])


def machine() -> Any:
    return run([sys.executable, "-m", "outsize", "doctor", "--json"]).output


def batch_rate(result: Run) -> float:
    return result.output["new_tokens"] / result.output["seconds"]


def decode_rate(result: Run) -> float:
    return (len(result.output["token_ids"]) - 1) / result.output["decode_seconds"]


def prefill_rate(result: Run) -> float:
    return result.output["prompt_tokens"] / result.output["prefill_seconds"]


def model_folder(model: str = MODEL) -> Path:
    patterns = ["*.json", "*.txt", "*.safetensors"]
    return Path(snapshot_download(model, allow_patterns=patterns, ignore_patterns="*/*"))


def direct_read_rate(path: Path) -> float:
    """The best of 1, 2 and 4 readers, each reading 8 MiB at a time until the whole file is read."""
    descriptor, offsets = (
        os.open(path, os.O_RDONLY | os.O_DIRECT),
        range(0, path.stat().st_size, 8 * MiB),
    )

    def read(share: range) -> int:
        buffer = mmap.mmap(-1, 8 * MiB, flags=mmap.MAP_PRIVATE)
        buffer.madvise(mmap.MADV_HUGEPAGE)
        return sum(os.preadv(descriptor, [buffer], offset) for offset in share)

    rates = []
    for readers in (1, 2, 4):
        with ThreadPoolExecutor(readers) as pool:
            start = time.perf_counter()
            num_bytes = sum(pool.map(read, [offsets[reader::readers] for reader in range(readers)]))
            rates.append(num_bytes / (time.perf_counter() - start))
    os.close(descriptor)
    return max(rates)


def print_table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    for row in (header, ["---"] * len(header), *rows):
        print("| " + " | ".join(map(str, row)) + " |")
    print(flush=True)
