import io
import json
import re
import textwrap
import tracemalloc

import pytest

from outsize.tools.explain.diagnosis import diagnose
from outsize.tools.explain.excerpt import BLOCK_CHARACTERS
from tests.tools.explain.logs import SAMPLES, cuda, explained, first, traceback

NOISE = "step 100 | grad_norm 0.51 | lr 0.0002 | tokens/s 18234\n"


def each_line(change):
    return lambda log: "".join(f"{change(line)}\n" for line in log.splitlines())


DRESSES = {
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


@pytest.mark.parametrize("dress", DRESSES)
@pytest.mark.parametrize("path", sorted(SAMPLES.glob("*.log")), ids=lambda path: path.stem)
def test_the_same_answer_however_the_log_is_dressed(path, dress):
    log = path.read_text()
    assert explained(DRESSES[dress](log)) == explained(log)


def test_the_size_that_wsl_cannot_count_is_ignored():
    absurd = "Including non-PyTorch memory, this process has 17179869184.00 GiB memory in use. "
    assert explained(cuda("2.00 GiB", processes=absurd)) == explained(cuda("2.00 GiB"))


def test_the_first_real_failure_among_ranks():
    own = traceback(("adam.py", "step", "exp_avg = torch.zeros_like(p)")) + cuda("224.00 MiB")
    other = (
        traceback(("llama.py", "forward", "logits = self.lm_head(x)"))
        + "RuntimeError: NCCL error\n"
    )
    mixed = "".join(
        f"[rank1]: {a}\n[rank0]: {b}\n"
        for a, b in zip(other.splitlines(), own.splitlines(), strict=True)
    )
    survived = "CUDA out of memory. Tried to allocate 90.00 GiB, retrying with a smaller batch\n"
    assert first(f"{survived}exitcode: -9\n{mixed}{cuda('64.00 GiB')}").cause == "optimizer_state"


def test_the_settings_are_those_of_the_run_that_failed():
    runs = [f"python run.py --model facebook/opt-{size}\n" for size in ("125m", "30b", "13b")]
    assert explained(runs[0] + runs[1] + cuda("64.00 MiB") + runs[2]).model == "facebook/opt-30b"


@pytest.mark.parametrize("offset", [-700, -150, -30, 0])
def test_a_message_across_two_blocks(offset):
    command, _, rest = (SAMPLES / "flexgen-h2o.log").read_text().partition("\n")
    length = 3 * BLOCK_CHARACTERS + offset - len(command) - rest.index("torch.cuda.Out") - 2
    filler = (NOISE * (length // len(NOISE) + 1))[:length]
    assert explained(f"{command}\n{filler}\n{rest}{NOISE * 6000}") == explained(
        f"{command}\n{rest}"
    )


@pytest.mark.parametrize("filler", [NOISE, "x"], ids=["lines", "one line"])
def test_a_long_log_takes_bounded_memory(filler):
    log = io.BytesIO((filler * (24_000_000 // len(filler)) + cuda("64.00 MiB")).encode())
    tracemalloc.start()
    try:
        diagnosis = diagnose(log)
        assert tracemalloc.get_traced_memory()[1] < 12_000_000
    finally:
        tracemalloc.stop()
    assert "64 MiB" in diagnosis.causes[0].evidence[0]
