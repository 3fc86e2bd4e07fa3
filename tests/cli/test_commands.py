"""The command as users and scripts meet it: in a process of its own."""

import json
import os
import pty
import signal
import subprocess
import sys

import pytest

import outsize
from benchmarks import checkpoints, measure
from outsize.utils.units import MiB

COMMAND = sys.executable, "-m", "outsize"
ENDLESS = "--raw", "--ignore-eos", "--max-new-tokens", "2000"


def call(*arguments, stdin=b""):
    done = subprocess.run(
        [*COMMAND, *map(str, arguments)], input=stdin, capture_output=True, timeout=300
    )
    return done.returncode, done.stdout.decode(), done.stderr.decode()


@pytest.fixture(scope="module")
def expected(llama):
    with outsize.load(llama) as model:
        return model.generate("Why?\nBecause.", max_new_tokens=16)


def test_the_answer_alone_goes_to_standard_output(llama, expected):
    code, out, err = call("run", llama, "Why?\nBecause.", "--max-new-tokens", 16)
    assert (code, out) == (0, expected.text + "\n")
    assert "tokens/s" in err and "GB/s" in err and "planned" in err


def test_json_from_piped_utf16(llama, expected):
    code, out, _ = call(
        "run",
        llama,
        "--max-new-tokens",
        16,
        "--json",
        stdin="Why?\r\nBecause.\r\n".encode("utf-16"),
    )
    result = json.loads(out)
    assert (code, result["token_ids"], result["text"], result["prompt_tokens"]) == (
        0,
        expected.token_ids,
        expected.text,
        15,
    )
    assert result.keys() >= {
        "finish_reason",
        "prefill_seconds",
        "decode_seconds",
        "passes",
        "bytes_read",
    }
    assert (
        result["planned_peak"].keys() == result["measured_peak"].keys() == {"ram", "vram", "disk"}
    )


def test_a_chat_remembers_its_turns(llama):
    with outsize.load(llama) as model:
        turns = [{"role": "user", "content": "one"}]
        turns += [{"role": "assistant", "content": model.generate(turns, max_new_tokens=8).text}]
        second = model.generate([*turns, {"role": "user", "content": "two"}], max_new_tokens=8).text
    keyboard, terminal = pty.openpty()
    os.write(keyboard, b"one\ntwo\n/clear\none\n/exit\n")
    done = subprocess.run(
        [*COMMAND, "run", llama, "--max-new-tokens", "8"],
        stdin=terminal,
        capture_output=True,
        timeout=300,
    )
    os.close(keyboard), os.close(terminal)
    first = turns[1]["content"]
    assert (done.returncode, done.stdout.decode()) == (
        0,
        f"\n> {first}\n\n> {second}\n\n> \n> {first}\n\n> ",
    )


def test_plan_draws_the_tiers(llama):
    code, out, _ = call("plan", llama, "--ram", "4GiB", "--device", "cpu")
    assert (
        code == 0
        and "of 4.00 GiB" in out
        and "limited by memory bandwidth" in out
        and "Least  --ram" in out
    )


def test_doctor():
    code, out, _ = call("doctor", "--json")
    assert code == 0 and all(json.loads(out)["checks"].values())


@pytest.mark.parametrize(
    ("flags", "exit_code", "message"),
    [
        (["Hi", "--ram", "8"], 2, "--ram 8 has no unit"),
        (["Hi", "--ram", "100MiB"], 3, "the budget is 100 MiB. Use --ram "),
        (["Hi", "--context", "9999"], 2, "at most 2,048 tokens"),
        (["Hi", "--device", "tpu"], 2, "must be one of auto, cpu, cuda"),
        (["--prompt-file", "absent.txt"], 2, "absent.txt: No such file"),
    ],
)
def test_bad_input_gets_one_line_and_its_exit_code(llama, flags, exit_code, message):
    code, out, err = call("run", llama, *flags)
    assert (code, out, err.count("\n")) == (exit_code, "", 1) and message in err


def test_an_endless_prompt_is_refused(llama):
    with subprocess.Popen(["yes"], stdout=subprocess.PIPE) as writer:
        done = subprocess.run(
            [*COMMAND, "run", llama],
            stdin=writer.stdout,
            capture_output=True,
            text=True,
            timeout=300,
        )
    assert done.returncode == 2 and "more than 2,047 tokens" in done.stderr


@pytest.mark.parametrize("ending", ["interrupt", "closed pipe"])
def test_it_ends_quietly(llama, ending):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen([*COMMAND, "run", llama, "Hi", *ENDLESS], **pipes) as process:
        process.stdout.read(1)
        process.send_signal(signal.SIGINT) if ending == "interrupt" else process.stdout.close()
        err = process.stderr.read().decode()
    assert process.returncode == (130 if ending == "interrupt" else 1)
    assert "Traceback" not in err and "Error" not in err and "planned" not in err


def test_help_does_not_import_torch():
    code = "import sys, outsize.cli.main; sys.exit('torch' in sys.modules)"
    assert subprocess.call([sys.executable, "-c", code]) == 0


def test_a_model_larger_than_its_budget_stays_inside_it(tmp_path):
    """The peak is the kernel's figure, taken by a small parent, since a child's starts from its
    parent's.
    """
    sizes = {
        "hidden_size": 2048,
        "intermediate_size": 8192,
        "num_hidden_layers": 3,
        "vocab_size": 32000,
    }
    checkpoints.write_random_llama(
        tmp_path, sizes | {"num_attention_heads": 16, "num_key_value_heads": 16}
    )
    checkpoints.write_word_tokenizer(tmp_path, measure.WORDS)
    lengths = "--max-new-tokens", "3", "--device", "cpu", "--json"
    min_bytes = json.loads(call("plan", tmp_path, "--prompt-tokens", 100, *lengths)[1])["minimum"][
        "ram"
    ]
    watch = (
        "import sys, os; print(os.wait4(os.spawnv(os.P_NOWAIT, sys.argv[1], sys.argv[1:]), "
        "0)[2].ru_maxrss)"
    )
    answers = []
    for budget_bytes in (min_bytes, min_bytes + 200 * MiB):
        run = (
            *COMMAND,
            "run",
            tmp_path,
            "the " * 100,
            "--ram",
            f"{budget_bytes}B",
            "--ignore-eos",
            *lengths,
        )
        result, kibibytes = map(
            json.loads, subprocess.check_output([sys.executable, "-c", watch, *run]).splitlines()
        )
        assert (
            kibibytes * 1024 <= result["planned_peak"]["ram"] <= budget_bytes
            and result["bytes_read"] > 400 * MiB
        )
        answers.append(result["token_ids"])
    (tmp_path / "model.safetensors").unlink()
    assert answers[0] == answers[1]
