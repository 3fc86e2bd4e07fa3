"""A model's own multi-token head drafts what transformers' layers give, and changes no answer."""

import copy
import re
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers.modeling_layers import MtpLayer

from outsize.errors import InputError
from outsize.inference.request_factory import make_request
from outsize.inference.sampling_params import SamplingParams
from outsize.inference.speculative.draft_proposer import DRAFT_MODEL_SOURCE
from outsize.inference.startup.workload import Workload
from outsize.planner.plan import Tier
from tests.support import parity, tiny

NEW_TOKENS = 14
PROMPT = parity.PROMPTS[0]
STREAMED = parity.Placement((Tier.DISK, Tier.RAM), chunk_tokens=64, kv_tiers=(Tier.RAM, Tier.DISK))
# For each part of transformers' MtpLayer, its name in a published checkpoint.
QWEN_NAMES = {
    "enorm": "mtp.pre_fc_norm_embedding",
    "hnorm": "mtp.pre_fc_norm_hidden",
    "eh_proj": "mtp.fc",
    "post_norm": "mtp.norm",
    "mtp_block": "mtp.layers.0",
}
DEEPSEEK_NAMES = {
    "enorm": "model.layers.4.enorm",
    "hnorm": "model.layers.4.hnorm",
    "eh_proj": "model.layers.4.eh_proj",
    "post_norm": "model.layers.4.shared_head.norm",
    "mtp_block": "model.layers.4",
}


def save_with_head(model_type, names, folder):
    """Save a tiny model with a head whose block is a copy of its last. Return both."""
    model = tiny.save_tiny(model_type, folder)
    decoder = model.model
    head = MtpLayer(model.config, type(decoder.layers[-1]), type(decoder.norm), tiny.LAYERS - 1)
    for parameter in head.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    head.mtp_block = copy.deepcopy(decoder.layers[-1])

    tensors = load_file(folder / "model.safetensors")
    for name, tensor in list(tensors.items()):
        if match := re.fullmatch(r"model\.(?:language_model\.)?layers\.3(\..+)", name):
            tensors[names["mtp_block"] + match[1]] = tensor.clone()
    for part in ("enorm", "hnorm", "eh_proj", "post_norm"):
        tensors[f"{names[part]}.weight"] = getattr(head, part).weight.data
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    return model, head.eval()


@torch.no_grad()
def reference_draft_logits(model, head, known_ids, draft_ids):
    """Return the head's logits after the known tokens and some draft tokens, with no cache."""
    decoder = model.model
    hidden = decoder(torch.tensor([known_ids[:-1]])).last_hidden_state
    previous = torch.cat([torch.zeros_like(hidden[:, :1]), hidden], dim=1)
    for num_drafts in range(len(draft_ids) + 1):
        embeddings = decoder.embed_tokens(torch.tensor([known_ids + draft_ids[:num_drafts]]))
        positions = torch.arange(embeddings.shape[1])[None]
        is_mrope = hasattr(decoder.rotary_emb, "mrope_section")
        angles = decoder.rotary_emb(
            embeddings, positions.expand(3, 1, -1) if is_mrope else positions
        )
        output = head(embeddings, previous, angles, None, positions, None)[:, -1:]
        previous = torch.cat([previous, output], dim=1)
    return model.lm_head(output)[0]


@pytest.mark.parametrize(
    ("model_type", "names"), [("qwen3_5_moe_text", QWEN_NAMES), ("deepseek_v3", DEEPSEEK_NAMES)]
)
def test_the_head_drafts_as_transformers_layers_do(model_type, names, tmp_path):
    model, head = save_with_head(model_type, names, tmp_path)
    right_ids = model.generate(
        torch.tensor([PROMPT]),
        min_new_tokens=NEW_TOKENS,
        max_new_tokens=NEW_TOKENS,
        eos_token_id=None,
    )[0].tolist()
    builder = parity.prepare(tmp_path, draft="mtp")
    params = SamplingParams(max_new_tokens=NEW_TOKENS, ignore_eos=True)
    request = make_request(builder.setup, PROMPT, params)
    depths = []

    def check_and_propose(parents, logits, temperature):
        """A random head is never right, so propose the answer with every fourth token wrong."""
        [node] = parents
        draft_ids = [each.token for each in node.path()]
        parity.assert_close(
            logits, reference_draft_logits(model, head, request.token_ids, draft_ids)
        )
        depths.append(node.depth)
        position = len(request.token_ids) + node.depth
        node.add_child(right_ids[position] if position % 4 else 1, DRAFT_MODEL_SOURCE, 0.99)

    with (
        mock.patch("outsize.inference.speculative.mtp_proposer.add_top_tokens", check_and_propose),
        parity.start(builder, STREAMED) as engine,
    ):
        parity.run(engine, request)
        assert engine.runner.executor.num_steps < 0.7 * NEW_TOKENS
    assert request.token_ids == right_ids
    assert max(depths) > 0


def test_auto_takes_the_head_only_if_the_plan_gains(tmp_path):
    save_with_head("deepseek_v3", DEEPSEEK_NAMES, tmp_path)
    builder = parity.prepare(tmp_path)
    workload = Workload.any_prompt(parity.CONTEXT)
    for share, gains in ((0.01, True), (2, False)):
        with mock.patch(
            "outsize.inference.startup.mtp_planning._share_of_a_step", return_value=share
        ):
            assert builder.plan(workload).layout.has_mtp_head == gains


@pytest.mark.parametrize(
    ("model_type", "message"),
    [("llama", "this model is of type llama"), ("deepseek_v3", "without its multi-token head")],
)
def test_a_model_with_no_head_is_refused(model_type, message, tmp_path):
    tiny.save_tiny(model_type, tmp_path)
    with pytest.raises(InputError, match=message):
        parity.prepare(tmp_path, draft="mtp")
