import csv
import errno
import fcntl
import json
import shlex
import shutil
import subprocess
import sys
import time
from unittest import mock

import pytest
from safetensors.torch import load_file, save_file

import outsize
from benchmarks.checkpoints import OPT_6_7B
from outsize.checkpoint import scratch_file
from outsize.cli.main import app
from outsize.errors import BudgetError, InputError, OutsizeError
from outsize.planner import batch_size, planner
from outsize.tools.batch.results import ResultsFile
from tests.support import ggufs

PROMPTS = [f"Question {number}: " + "why " * (number % 7) for number in range(12)]


@pytest.fixture(scope="module")
def answers(llama):
    with outsize.load(llama) as model:
        return [model.generate(prompt, max_new_tokens=6) for prompt in PROMPTS]


@pytest.fixture
def batch(llama, tmp_path, capsys, monkeypatch):
    """Runs the command on in.jsonl, and returns its summary."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "in.jsonl").write_text(
        "".join(json.dumps({"prompt": prompt}) + "\n" for prompt in PROMPTS)
    )

    def call(*flags, model=llama):
        words = (
            "batch",
            model,
            "in.jsonl",
            "-o",
            "out.jsonl",
            "--max-new-tokens",
            6,
            "--json",
            *flags,
        )
        app(list(map(str, words)), standalone_mode=False)
        return json.loads(capsys.readouterr().out)

    return call


def results(folder):
    return sorted(
        map(json.loads, (folder / "out.jsonl").read_text().splitlines()),
        key=lambda result: result["row"],
    )


def assert_answered(folder, answers):
    found = [
        (line["id"], line["text"], line["token_ids"], line["finish_reason"])
        for line in results(folder)
    ]
    assert found == [
        (n, answer.text, answer.token_ids, answer.finish_reason)
        for n, answer in enumerate(answers, 1)
    ]


def test_each_row_gets_the_answer_that_it_would_alone(batch, tmp_path, answers):
    summary = batch()
    assert_answered(tmp_path, answers)
    assert (summary["completed"], summary["failed"]) == (12, 0) and summary["seconds"] > 0
    assert summary["new_tokens"] == sum(len(answer.token_ids) for answer in answers)


def test_bad_rows_get_an_error_and_the_rest_go_on(batch, tmp_path, answers):
    lines = [
        b"{",
        json.dumps({"prompt": "x" * 3000}).encode(),
        b'{"prompt": "caf\xc3\xa9, caf\xe9"}',
        b'{"prompt": "a", "top_p": 7}',
    ]
    lines += [b'{"prompt": 5}', b'{"prompt": "a", "stop": 5}', b'{"prompt": [true]}']
    lines += [json.dumps({"id": "good", "prompt": PROMPTS[0], "max_new_tokens": 2}).encode()]
    (tmp_path / "in.jsonl").write_bytes(b"\n".join(lines))
    assert [batch()[count] for count in ("completed", "failed")] == [1, 7]
    *bad, good = results(tmp_path)
    causes = "JSON", "3,002 tokens", "Unicode", ": top_p", "not int", ": stop", "message"
    for number, (result, cause) in enumerate(zip(bad, causes, strict=True), 1):
        assert (
            result["id"] == number
            and result["error"].startswith(f"Row {number}: ")
            and cause in result["error"]
        )
    assert (good["id"], good["token_ids"]) == ("good", answers[0].token_ids[:2])


@pytest.mark.parametrize("extra_bytes", [0, 3, 40, -1])
def test_it_continues_from_any_cut(batch, tmp_path, answers, extra_bytes):
    batch()
    lines = (tmp_path / "out.jsonl").read_bytes().splitlines(keepends=True)
    (tmp_path / "out.jsonl").write_bytes(b"".join(lines[:5]) + lines[5][:extra_bytes])
    assert batch("--ram", "90%")["resumed"] == 5 + (extra_bytes == -1)
    assert_answered(tmp_path, answers)
    assert batch()["new_tokens"] == 0


def test_results_of_format_1_can_be_continued(batch, tmp_path, answers):
    """A line as the first release wrote it.

    The model's digest is left open, since the test makes its weights.
    """
    line = '{"id": 2, "text": "kept", "token_ids": [1], "finish_reason": "stop", "row": 2, '
    line += '"job": "1-3c568764-1e82b0d1-%s"}\n'
    batch()
    (tmp_path / "out.jsonl").write_text(line % results(tmp_path)[0]["job"].rpartition("-")[2])
    assert batch()["resumed"] == 1
    assert [result["text"] for result in results(tmp_path)] == [
        answers[0].text,
        "kept",
        *(a.text for a in answers[2:]),
    ]


def test_it_continues_after_a_kill_and_leaves_no_scratch(llama, tmp_path):
    spilling = """if True:
        from outsize.planner import batch_size, placement, planner
        placement._move, planner.slab_bytes = lambda *_: 0, lambda _: 99999
        batch_size._BATCHES = (8,)
        from outsize.cli.main import main
        main()"""
    flags = (
        "--synthetic 300 --prompt-tokens 200 --max-new-tokens 3 --ignore-eos -o out.jsonl "
        "--scratch scratch --json"
    )
    out, words = tmp_path / "out.jsonl", ["batch", llama, *flags.split()]
    with subprocess.Popen(
        [sys.executable, "-c", spilling, *words], cwd=tmp_path, stderr=subprocess.DEVNULL
    ) as process:
        while process.poll() is None and not (out.exists() and out.stat().st_size > 2000):
            time.sleep(0.01)
        process.kill()
    assert not list((tmp_path / "scratch").iterdir())
    summary = json.loads(
        subprocess.check_output([sys.executable, "-m", "outsize", *words], cwd=tmp_path)
    )
    assert 0 < summary["resumed"] < 300
    assert [result["id"] for result in results(tmp_path)] == list(range(1, 301))


def test_it_refuses_to_mix_jobs_and_loses_nothing(batch, tmp_path, llama):
    batch()
    (tmp_path / "out.jsonl").write_bytes(before := (tmp_path / "out.jsonl").read_bytes()[:-150])
    tuned = shutil.copytree(llama, tmp_path / "tuned")
    tensors = load_file(llama / "model.safetensors")
    tensors["model.layers.2.self_attn.v_proj.weight"] += 0.001
    save_file(tensors, tuned / "model.safetensors")
    with pytest.raises(InputError, match="from another model"):
        batch(model=tuned)
    for flags in (["--temperature", 1], ["--raw"], ["--kv-keep", 0.5], ["--kv-dtype", "int8"]):
        with pytest.raises(InputError, match="from other settings"):
            batch(*flags)
    (tmp_path / "in.jsonl").write_text(
        (tmp_path / "in.jsonl").read_text().replace("Question 11", "Question 12")
    )
    with pytest.raises(InputError, match="from another input"):
        batch()
    assert (tmp_path / "out.jsonl").read_bytes() == before


@pytest.mark.parametrize(
    "text", ["my notes", '{"id": 1, "prompt": "a"}', '{"id": 1, "row": 1, "job": "2-a"}\n']
)
def test_it_never_writes_into_another_file(batch, tmp_path, text):
    (tmp_path / "out.jsonl").write_text(text)
    with pytest.raises(InputError, match=r"no result of this job|newer outsize"):
        batch()
    assert (tmp_path / "out.jsonl").read_text() == text


def test_two_runs_cannot_share_a_file(batch, tmp_path):
    with (
        (tmp_path / "out.jsonl").open("w") as file,
        pytest.raises(InputError, match="Another process"),
    ):
        fcntl.flock(file, fcntl.LOCK_EX)
        batch()


def test_a_full_scratch_disk_is_foreseen(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(OPT_6_7B))
    lengths = {"device": "cpu", "prompt_tokens": 2000, "max_new_tokens": 8}
    least = outsize.plan(tmp_path, **lengths).minimum
    assert least.disk > 2008 * 2**19
    with pytest.raises(BudgetError, match="of scratch disk for the KV cache"):
        flags = (
            f"--device cpu --prompt-tokens 2000 --max-new-tokens 8 --ram {least.ram}B --disk 100MiB"
        )
        app(["plan", str(tmp_path), *flags.split()], standalone_mode=False)


def test_finished_rows_are_safe_if_the_scratch_disk_fills_anyway(batch, tmp_path, answers):
    def fill_up(file):
        if (tmp_path / "out.jsonl").stat().st_size:
            with file._writing():
                raise OSError(errno.ENOSPC, "No space left on device")

    with (
        mock.patch("outsize.planner.placement._move", return_value=0),
        mock.patch.object(planner, "slab_bytes", lambda _: 1),
        mock.patch.object(batch_size, "_BATCHES", (2,)),
        mock.patch.multiple(scratch_file, _DIRTY_BYTES=0),
        mock.patch.object(scratch_file.ScratchFile, "flush", fill_up),
        pytest.raises(
            OutsizeError, match=r"No space left on device.* [12] rows are safe in out\.jsonl"
        ),
    ):
        batch()
    assert batch()["resumed"] in (1, 2)
    assert_answered(tmp_path, answers)


SCHEMA = {
    "type": "object",
    "properties": {"topic": {"enum": ["billing", "=other"]}, "urgent": {"type": "boolean"}},
    "required": ["topic", "urgent"],
    "additionalProperties": False,
}


@pytest.fixture
def command(llama, tmp_path, capsys, monkeypatch):
    """Runs a batch with only the given words, and returns its standard error."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "schema.json").write_text(json.dumps(SCHEMA), encoding="utf-16")

    def call(words):
        app(["batch", str(llama), *shlex.split(words)], standalone_mode=False)
        return capsys.readouterr().err

    return call


def read_table(path, delimiter=","):
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.reader(file, delimiter=delimiter))


def test_a_spreadsheet_gets_its_fields_and_continues(command, tmp_path, llama):
    header = ["Nr", "Text", "system", "topic"]
    tickets = [[f"00{n}", f"Größe; café\n{'€' * (9 - n)}", "SAP", "-5"] for n in range(4)]
    tickets += [["=1+1", "", "@x", "+49 30"]]
    with (tmp_path / "in.csv").open("w", encoding="cp1252", newline="") as file:
        csv.writer(file, delimiter=";").writerows([header, *tickets])
    with outsize.load(llama) as model:
        prompts = [f"Sort: {ticket[1]}" for ticket in tickets[:4]]
        answers = model.generate(prompts, system="Be brief.", schema=SCHEMA)
    expected = [[*header, "answer_topic", "urgent", "error"]]
    for ticket, answer in zip(tickets, answers, strict=False):
        topic, urgent = json.loads(answer.text).values()
        expected.append([*ticket, topic.replace("=", "'="), str(urgent).lower(), ""])
    expected.append(["'=1+1", "", "'@x", "'+49 30", "", "", "Row 5: It has nothing in text."])

    words = "in.csv --prompt-template 'Sort: {text}' --system 'Be brief.' --schema schema.json "
    words += "--keep-columns -o out.csv"
    err = command(words)
    assert read_table(tmp_path / "out.csv", ";") == expected
    assert err.count("is not UTF-8") == 1 and "do not change any answer: system." in err

    progress = tmp_path / "out.csv.jsonl"
    lines = progress.read_bytes().splitlines(keepends=True)
    assert json.loads(lines[0])["columns"].keys() == set(header)
    progress.write_bytes(lines[3] + lines[1] + lines[0][:30])
    assert "has 2 of the 5 rows" in command(words)
    assert read_table(tmp_path / "out.csv", ";") == expected
    with pytest.raises(InputError, match="other settings"):
        command(words.replace("brief", "long"))


def test_rows_have_their_own_system_message_and_schema(command, tmp_path):
    system, user = {"role": "system", "content": "French."}, {"role": "user", "content": "hi"}
    wrapped = {"type": "json_schema", "json_schema": {"name": "x", "schema": {"const": 7}}}
    rows = [
        {"messages": [system, user]},
        {"prompt": "hi", "system": "French.", "temprature": 1, "raw": "false"},
        {"messages": [system, user | {"content": [{"type": "text", "text": "hi"}]}]},
        {"prompt": "hi", "temprature": 1},
        {"prompt": "hi", "json_schema": {"const": 5}},
        {"body": {"messages": [user], "response_format": wrapped}},
    ]
    (tmp_path / "in.jsonl").write_text("\n".join(map(json.dumps, rows)))
    err = command("in.jsonl -o out.jsonl --max-new-tokens 8 --export out.tsv")
    lines = results(tmp_path)
    assert [line["token_ids"] == lines[0]["token_ids"] for line in lines[1:4]] == [1, 1, 0]
    table = read_table(tmp_path / "out.tsv", "\t")
    assert [table[0], *table[5:]] == [["text", "error"], ["5", ""], ["7", ""]]
    assert err.count("temprature (did you mean temperature?)") == 1


def test_json_that_is_cut_off_is_an_error_in_the_table(command, tmp_path):
    (tmp_path / "in.txt").write_text("a")
    err = command("in.txt --schema schema.json --max-new-tokens 3 --export out.csv")
    [*fields, error] = read_table(tmp_path / "out.csv")[1]
    assert fields == ["", ""] and "cut off" in error and "--max-new-tokens" in err


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("-o out.jsonl", "--prompt-template"),
        ("-o out.jsonl --prompt-template {reveiw}", "no column named reveiw.*'id,review'"),
        ("-o out.jsonl --prompt-template {{review}}", "names no column"),
        ("-o notes.csv", "exists already"),
        ("--export ./in.csv", "would replace the input"),
        ("--export out.xlsx", "must end in .csv"),
        ("--export notes.csv/out.csv", "Cannot write"),
        ("-o out.jsonl --schema notes.csv", "not a JSON schema"),
        ("-o out.jsonl --schema bad.json", "schema: cannot be enforced"),
        ("", "Give -o"),
    ],
)
def test_a_mistake_is_refused_before_anything_is_written(command, tmp_path, words, message):
    (tmp_path / "in.csv").write_text("id,review\n1,good")
    (tmp_path / "notes.csv").write_text('{"name": "string"}')
    (tmp_path / "bad.json").write_text('{"type": "word"}')
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    with pytest.raises(InputError, match=message):
        command(f"in.csv {words}")
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_format_1_continues_with_an_input_that_is_now_read_better(command, tmp_path):
    """The digest of the input is the one that the first release gave this file."""
    text = 'id;prompt;system;raw;stop;max_tokens\ncafé;a;b;yes;["x"];2.000\nb;c;;;;2\n'
    (tmp_path / "in.csv").write_text(text, encoding="cp1252")
    command("in.csv -o new.jsonl")
    _, _, settings, model = json.loads((tmp_path / "new.jsonl").read_bytes().splitlines()[0])[
        "job"
    ].split("-")
    line = {"id": 0, "text": "kept", "row": 1, "job": f"1-160c4442-{settings}-{model}"}
    (tmp_path / "old.csv").write_text(json.dumps(line) + "\n")
    assert "has 1 of the 2 rows" in command("in.csv -o old.csv")
    assert len(json.loads((tmp_path / "old.csv").read_text().splitlines()[1])["token_ids"]) == 2


@pytest.mark.parametrize("harm", ["deleted", "emptied", "replaced"])
def test_results_are_never_lost_in_silence(batch, tmp_path, answers, harm):
    out, add = tmp_path / "out.jsonl", ResultsFile.add

    def add_and_harm(file, *arguments):
        add(file, *arguments)
        if file.num_rows in (5, 12):
            out.write_text("") if harm == "emptied" else out.unlink()
            if harm == "replaced":
                out.write_text("mine")

    with mock.patch.object(ResultsFile, "add", add_and_harm):
        if harm == "deleted":
            batch()
        else:
            with pytest.raises(OutsizeError, match="Another program"):
                batch()
    if harm == "replaced":
        assert out.read_text() == "mine"
        next(tmp_path.glob("out-*.jsonl")).replace(out)
    assert batch()["resumed"] == {"deleted": 12, "emptied": 0, "replaced": 5}[harm]
    assert_answered(tmp_path, answers)


def test_results_of_version_1_go_on_without_a_ggufs_own_sampling(batch, plain_llama, tmp_path):
    """Version 0.1.0 ran a GGUF greedily, as a file with no settings still is."""
    plain = ggufs.save(plain_llama, tmp_path / "plain.gguf", metadata=ggufs.BYTE_TOKENIZER)
    metadata = ggufs.BYTE_TOKENIZER | {"general.sampling.temp": 5.0}
    sampled = ggufs.save(plain_llama, tmp_path / "sampled.gguf", metadata=metadata)
    batch(model=plain)
    out = tmp_path / "out.jsonl"
    rows = [json.loads(line) for line in out.read_text().splitlines()]
    out.write_text(json.dumps(rows[0] | {"job": "1" + rows[0]["job"][1:]}) + "\n")
    batch(model=sampled)
    resumed = [json.loads(line) for line in out.read_text().splitlines()]
    assert {row["id"]: row["token_ids"] for row in resumed} == {
        row["id"]: row["token_ids"] for row in rows
    }
