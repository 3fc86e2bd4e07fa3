"""New weights, against transformers' own initialisation."""

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

import outsize
from outsize.model.initializer import Initializer
from tests.support import tiny, training
from tests.support.marks import slow


@pytest.mark.parametrize(
    "model_type", ["llama", "gpt2", "opt", "mixtral", "modernbert-decoder", *slow("qwen3_next")]
)
def test_each_tensor_has_the_models_own_distribution(model_type, tmp_path):
    tiny.tiny_model(model_type, vocab_size=1500).config.save_pretrained(tmp_path / "config")
    with outsize.Trainer(
        tmp_path / "config", from_scratch=True, seq_len=16, dtype="float32"
    ) as trainer:
        trainer.save(tmp_path / "new")
        loss = trainer.evaluate(ids := next(training.batches(1)).input_ids[:, :16])
    ours, report = AutoModelForCausalLM.from_pretrained(tmp_path / "new", output_loading_info=True)
    assert not any(report.values())
    assert ours(ids, labels=ids).loss.item() == pytest.approx(loss, rel=1e-5)
    torch.manual_seed(0)
    for name, theirs in AutoModelForCausalLM.from_config(
        AutoConfig.from_pretrained(tmp_path / "config")
    ).named_parameters():
        values = ours.get_parameter(name)
        if theirs.ndim > 1:
            assert values.std().item() == pytest.approx(
                theirs.std().item(), rel=4 * theirs.numel() ** -0.5
            ), name
            assert values.abs().max() < 1.6 * theirs.abs().max() and (values == 0).all(-1).equal(
                (theirs == 0).all(-1)
            )
        elif not theirs.std():
            assert values.equal(theirs), name


def test_any_run_of_a_tensor_is_a_part_of_the_same_whole():
    config, name = (
        tiny.tiny_model("opt", vocab_size=5000).config,
        "model.decoder.embed_tokens.weight",
    )
    first, again, other = (Initializer(config, seed) for seed in (1, 1, 2))
    first.read(name, 0, whole := torch.empty(5000 * 32))
    for start, stop in [(0, 7), (65_000, 66_000), (65_536, 160_000), (159_999, 160_000)]:
        again.read(name, start, part := torch.empty(stop - start))
        assert part.equal(whole[start:stop])
    other.read(name, 0, different := torch.empty_like(whole))
    assert (different != whole)[32:].all() and not whole[:20_000].equal(whole[65_536:85_536])
