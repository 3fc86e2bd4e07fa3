"""A model on several ranks, in real processes over Gloo, against plain transformers."""

import pytest

from tests import parity, teams, tiny

_SHAPES = {  # 12 heads divide by 2, 3 and 4. With one key head, or two, some ranks keep the same
    "opt": {"hidden_size": 96, "num_attention_heads": 12, "ffn_dim": 100},
    "mpt": {"d_model": 96, "n_heads": 12},
    "llama": {"hidden_size": 96, "num_attention_heads": 12, "num_key_value_heads": 6, "head_dim": 8},
    "mixtral": {"hidden_size": 96, "num_attention_heads": 12, "num_key_value_heads": 1, "head_dim": 8},
}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    def save(model_type, name=None, **changes):
        folder = tmp_path_factory.mktemp(name or model_type)
        model = tiny.save_tiny(model_type, folder, **changes)
        return folder, [parity.reference(model, prompt) for prompt in parity.PROMPTS]

    return {name: save(name, **shape) for name, shape in _SHAPES.items()} | {"small llama": save("llama", "small")}


@pytest.mark.parametrize("count", [2, 3, 4])
def test_each_split_gives_transformers_logits_and_tokens(count, models, tmp_path):
    with teams.started(count) as team:
        for name in _SHAPES:
            teams.assert_split_matches(team, *models[name], "pipeline")
            teams.assert_split_matches(
                team, *models["small llama" if (name, count) == ("llama", 4) else name], "tensor"
            )
