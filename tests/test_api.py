import shutil

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import outsize
from outsize.utils.units import MiB

MESSAGES = [
    {"role": "user", "content": "Hi"},
    {"role": "assistant", "content": "Yes?"},
    {"role": "user", "content": "é"},
]


@pytest.fixture(scope="module")
def model(llama):
    with outsize.load(llama) as loaded:
        yield loaded


def plain_answer(folder, prompt, count):
    tokenizer, model = (
        AutoTokenizer.from_pretrained(folder),
        AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32),
    )
    if isinstance(prompt, str):
        inputs = tokenizer(prompt, return_tensors="pt")
    else:
        inputs = tokenizer.apply_chat_template(
            prompt, add_generation_prompt=True, return_tensors="pt"
        )
    tokens = model.generate(**inputs, max_new_tokens=count, do_sample=False)[
        0, inputs["input_ids"].shape[1] :
    ]
    return tokens.tolist(), tokenizer.decode(tokens, skip_special_tokens=True)


def test_text_messages_and_raw_prompts_match_transformers(model, llama):
    for prompt, raw, same in (
        ("Hi", False, MESSAGES[:1]),
        (MESSAGES, False, MESSAGES),
        ("Once upon", True, "Once upon"),
    ):
        result = model.generate(prompt, raw=raw, max_new_tokens=12)
        assert (result.token_ids, result.text) == plain_answer(llama, same, 12)
        assert "".join(model.stream(prompt, raw=raw, max_new_tokens=12)) == result.text


@pytest.mark.hub
@pytest.mark.parametrize(
    ("name", "prompt"),
    [
        ("HuggingFaceTB/SmolLM2-135M-Instruct", MESSAGES[:1]),
        ("distilbert/distilgpt2", "The sky is"),
    ],
)
def test_published_models_match_transformers(name, prompt):
    with outsize.load(name, dtype="float32", context=128) as model:
        result = model.generate(prompt, max_new_tokens=12, temperature=0)
    assert (result.token_ids, result.text) == plain_answer(name, prompt, 12)


def test_a_list_of_prompts_gives_each_its_own_answer(model):
    prompts = ["one", "two", MESSAGES]
    results = model.generate(prompts, max_new_tokens=5)
    assert [r.token_ids for r in results] == [
        model.generate(p, max_new_tokens=5).token_ids for p in prompts
    ]
    assert model.generate([]) == []


def test_a_stop_string_ends_the_answer_before_it(model):
    whole = model.generate("Hi", max_new_tokens=40, ignore_eos=True)
    stop = [letter for letter in whole.text if letter.isascii()][3]
    cut = model.generate("Hi", max_new_tokens=40, ignore_eos=True, stop=stop)
    assert (whole.finish_reason, len(whole.token_ids), whole.passes) == ("length", 40, 40)
    assert (cut.finish_reason, cut.text) == ("stop", whole.text.partition(stop)[0])


def test_the_end_token_ends_the_answer(copy_of_llama, model):
    tokens = model.generate("Hi", max_new_tokens=9).token_ids
    (copy_of_llama / "generation_config.json").write_text(f'{{"eos_token_id": [{tokens[4]}]}}')
    with outsize.load(copy_of_llama) as other:
        result = other.generate("Hi", max_new_tokens=9)
        assert (result.finish_reason, result.token_ids) == (
            "stop",
            tokens[: tokens.index(tokens[4]) + 1],
        )
        assert other.generate("Hi", max_new_tokens=9, ignore_eos=True).token_ids == tokens


def test_two_streams_can_be_read_in_turn(model):
    expected = [model.generate(prompt, max_new_tokens=12).text for prompt in ("one", "two")]
    first, second = (model.stream(prompt, max_new_tokens=12) for prompt in ("one", "two"))
    starts = next(first), next(second)
    assert [starts[0] + "".join(first), starts[1] + "".join(second)] == expected


def test_the_context_grows_with_the_prompt(llama, monkeypatch):
    monkeypatch.setattr("outsize.inference.startup.engine_builder._MAX_OPEN_CONTEXT_TOKENS", 64)
    with outsize.load(llama) as model:
        assert model.plan.context_tokens == 64
        assert (
            model.generate("x" * 300, raw=True, max_new_tokens=4).token_ids
            == plain_answer(llama, "x" * 300, 4)[0]
        )
        assert model.plan.context_tokens >= 304


@pytest.mark.parametrize(
    ("prompt", "message"),
    [
        ("", "empty"),
        ("x" * 10**7, "more than 2,047 tokens"),
        ([1, 9999], "token 9999"),
        ([{"text": "Hi"}], "role"),
        (b"Hi", "not bytes"),
        ("\ud800", "Unicode"),
    ],
    ids=lambda value: repr(value)[:20],
)
def test_a_bad_prompt_is_named_and_the_model_goes_on(model, prompt, message):
    with pytest.raises(outsize.InputError, match=message):
        model.generate(prompt)
    assert len(model.generate("Hi", max_new_tokens=2, ignore_eos=True).token_ids) == 2


def test_a_closed_model_says_so(llama):
    with outsize.load(llama) as model:
        pass
    with pytest.raises(outsize.OutsizeError, match="closed"):
        model.generate("Hi")


def test_a_config_is_enough_to_plan(tmp_path):
    """Llama 3.1 70B has 70,553,706,496 parameters, and 80 layers of 8 KV heads of 128."""
    (tmp_path / "config.json").write_text("""{
        "model_type": "llama", "hidden_size": 8192, "intermediate_size": 28672,
        "num_hidden_layers": 80, "num_attention_heads": 64, "num_key_value_heads": 8,
        "vocab_size": 128256, "torch_dtype": "bfloat16"
    }""")
    plan = outsize.plan(tmp_path, ram="100MiB", device="cpu", prompt_tokens=32, max_new_tokens=32)
    assert (plan.parameters, plan.weights_bytes) == (70_553_706_496, 2 * 70_553_706_496)
    assert (plan.fits, plan.kv_bytes_per_token) == (False, 80 * 2 * 8 * 128 * 2)
    assert (
        sum(part.num_bytes for part in plan.parts if part.tier == "ram" and part.name != "runtime")
        < 128 * MiB
    )


def test_random_weights_need_only_a_config_and_are_the_same_on_disk(llama, tmp_path, monkeypatch):
    shutil.copy(llama / "config.json", tmp_path)
    with outsize.load(tmp_path, random_weights=True, context=4000, scratch=tmp_path) as model:
        result = model.generate([5] * 3000, max_new_tokens=3, ignore_eos=True)
    assert (
        result.text == "".join(f"<{token}>" for token in result.token_ids)
        and len(result.token_ids) == 3
    )
    monkeypatch.setattr("outsize.planner.placement._move", lambda *_: 0)
    with outsize.load(tmp_path, random_weights=True, context=4000, scratch=tmp_path) as model:
        streamed = model.generate([5] * 3000, max_new_tokens=3, ignore_eos=True)
        assert [path.name for path in tmp_path.iterdir()] == ["config.json"]
    assert (
        streamed.token_ids == result.token_ids
        and 0 < streamed.measured_peak.disk <= streamed.planned_peak.disk
    )


def test_without_the_native_kernels_it_runs_and_says_so(llama, monkeypatch, caplog):
    monkeypatch.setattr("outsize.backend.probe.usable_builds", dict)
    with outsize.load(llama, device="cpu") as model:
        assert (
            model.generate("Hi", max_new_tokens=8).token_ids
            == plain_answer(llama, MESSAGES[:1], 8)[0]
        )
    assert "slower path" in caplog.text
