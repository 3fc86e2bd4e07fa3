"""`explain` reads a log however it is decorated, encoded, interleaved or long."""

import io
import json
import re
import textwrap
import tracemalloc

import pytest

from outsize.tools.explain.diagnosis import diagnose
from outsize.tools.explain.excerpt import BLOCK_CHARACTERS
from tests.tools.explain.logs import SAMPLES, cuda_oom, explained, likeliest, traceback

NOISE = "step 100 | grad_norm 0.51 | lr 0.0002 | tokens/s 18234\n"


def each_line(change):
    """Return a function that applies `change` to every line of a log."""
    return lambda log: "".join(f"{change(line)}\n" for line in log.splitlines())


DISGUISES = {
    "colour": each_line(
        lambda line: re.sub(r"[\d.]+ [GM]iB|Error", "\x1b[1;31m\\g<0>\x1b[0m", line)
    ),
    "timestamps": each_line(lambda line: f"2025-08-06T18:45:39.846593152Z {line}"),
    "ranks": each_line(lambda line: f"[rank3]: {line}"),
    "vllm": each_line(
        lambda line: f"(Worker rank=5 pid=3073) ERROR 04-19 15:32:42 [core.py:1108] {line}"
    ),
    "wrapped": each_line(
        lambda line: textwrap.fill(line, 72, break_on_hyphens=False, break_long_words=False)
    ),
    "folded": each_line(lambda line: "\n".join(re.findall(".{1,60}", line))),
    "crlf": lambda log: log.replace("\n", "\r\n"),
    "utf-16": lambda log: log.encode("utf-16"),
    "utf-16 with no mark": lambda log: log.encode("utf-16-le"),
    "bad bytes": lambda log: b"\xff\x00\xc3(\n" + log.encode(),
    "typo": lambda log: log.replace("capacity", "capacty"),
    "json": lambda log: json.dumps({"log": log}),
}


@pytest.mark.parametrize("disguise", DISGUISES)
@pytest.mark.parametrize("path", sorted(SAMPLES.glob("*.log")), ids=lambda path: path.stem)
def test_the_same_answer_however_the_log_is_disguised(path, disguise):
    log = path.read_text()
    assert explained(DISGUISES[disguise](log)) == explained(log)


def test_the_size_that_wsl_cannot_count_is_ignored():
    absurd = "Including non-PyTorch memory, this process has 17179869184.00 GiB memory in use. "
    assert explained(cuda_oom("2.00 GiB", processes=absurd)) == explained(cuda_oom("2.00 GiB"))


def test_the_first_real_failure_among_ranks():
    failed = traceback(("adam.py", "step", "exp_avg = torch.zeros_like(p)"))
    failed += cuda_oom("224.00 MiB")
    waiting = traceback(("llama.py", "forward", "logits = self.lm_head(x)"))
    waiting += "RuntimeError: NCCL error\n"

    log = "CUDA out of memory. Tried to allocate 90.00 GiB, retrying with a smaller batch\n"
    log += "exitcode: -9\n"
    for waiting_line, failed_line in zip(waiting.splitlines(), failed.splitlines(), strict=True):
        log += f"[rank1]: {waiting_line}\n[rank0]: {failed_line}\n"
    log += cuda_oom("64.00 GiB")
    assert likeliest(log).cause == "optimizer_state"


def test_the_settings_are_those_of_the_run_that_failed():
    runs = [f"python run.py --model facebook/opt-{size}\n" for size in ("125m", "30b", "13b")]
    log = runs[0] + runs[1] + cuda_oom("64.00 MiB") + runs[2]
    assert explained(log).model == "facebook/opt-30b"


@pytest.mark.parametrize("offset", [-700, -150, -30, 0])
def test_a_message_across_two_blocks(offset):
    command, _, rest = (SAMPLES / "flexgen-h2o.log").read_text().partition("\n")
    # The filler puts the message `offset` characters from the end of the third block.
    unpadded_start = len(f"{command}\n\n") + rest.index("torch.cuda.Out")
    length = 3 * BLOCK_CHARACTERS + offset - unpadded_start
    filler = (NOISE * (length // len(NOISE) + 1))[:length]
    padded = f"{command}\n{filler}\n{rest}{NOISE * 6000}"
    assert explained(padded) == explained(f"{command}\n{rest}")


@pytest.mark.parametrize("filler", [NOISE, "x"], ids=["lines", "one line"])
def test_a_long_log_takes_bounded_memory(filler):
    log = io.BytesIO((filler * (24_000_000 // len(filler)) + cuda_oom("64.00 MiB")).encode())
    tracemalloc.start()
    try:
        diagnosis = diagnose(log)
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak_bytes < 12_000_000
    assert "64 MiB" in diagnosis.causes[0].evidence[0]
