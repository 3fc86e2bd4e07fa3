"""Writes GGUFs for tests: of any keys and tensors, or of a model in any block format."""

import gguf
import torch
from tokenizers.pre_tokenizers import ByteLevel

from outsize.checkpoint.gguf import writing
from outsize.checkpoint.gguf.config import model_keys
from outsize.checkpoint.gguf.tensors import ParameterWriter, text_model_names
from tests.support.gguf_models import MODELS, model_of  # noqa: F401

TEMPLATE = (
    "{% for m in messages %}{% if m.role == 'user' %}<user>{% endif %}"
    "{{ m.content }}<end>{% endfor %}"
)
BYTE_TOKENIZER = {
    "tokenizer.ggml.model": "gpt2",
    "tokenizer.ggml.pre": "gpt-2",
    "tokenizer.ggml.tokens": [*sorted(ByteLevel.alphabet()), "<user>", "<end>"],
    "tokenizer.ggml.token_type": [1] * 256 + [3, 3],
    "tokenizer.ggml.merges": ["n o"],
    "tokenizer.ggml.eos_token_id": 257,
    "tokenizer.chat_template": TEMPLATE,
}


def write(path, architecture, metadata, tensors=(), **options):
    """Write a GGUF. Each tensor is a name, an array, and the type of its blocks if it has any."""
    writer = gguf.GGUFWriter(path, architecture, **options)
    types = gguf.GGUFValueType
    for key, value in metadata.items():
        kind = types.UINT32 if type(value) is int else types.get_type(value)
        is_wide = key.endswith(
            ("ple.layer_multipliers", "ple.head_offsets", "ple.head_vocab_sizes")
        )
        writer.add_key_value(key, value, kind, types.UINT64 if is_wide else None)
    for name, data, kind in tensors:
        writer.add_tensor(name, data, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def save(model, path, kind="F32", metadata=None, **options):
    """Save a model with its matrices as `kind`, and leave it with their rounded values.

    The gguf library rounds and writes. The layout is outsize's own, which test_families.py holds
    to that of llama.cpp's converter. A value of None in `metadata` removes a key.
    """
    fields = writing.all_fields(model.config.get_text_config())
    family = writing.family_of_config("The model", fields)
    settings = writing.setting_tensors(fields, family)
    tensors = [(name, torch.tensor(values).numpy(), None) for name, values in settings.items()]
    stated = model_keys(fields, family)
    state = model.state_dict()
    for full_name, name in text_model_names(state).items():
        values = state[full_name]
        writer = ParameterWriter.find(name, family, fields)
        if writer.key:
            stated[f"{family.architecture}.{writer.key}"] = values.tolist()
        elif not (name == "lm_head.weight" and fields["tie_word_embeddings"]):
            tensors += _round(writer, values, kind)
    stated |= metadata or {}
    stated = {key: value for key, value in stated.items() if value is not None}
    return write(path, family.architecture, stated, tensors, **options)


def _round(writer, values, kind):
    """Yield the tensors that a parameter becomes, and round it in place as they are."""
    positions = writer.write(torch.arange(values.numel(), dtype=torch.float64).view(values.shape))
    for name, tensor in writer.write(
        values.clone() if values.is_floating_point() else values.int()
    ).items():
        ggml_type = gguf.GGMLQuantizationType[kind]
        block_values, _ = gguf.GGML_QUANT_SIZES[ggml_type]
        if not writing.may_be_rounded(name, tensor.shape) or tensor.shape[-1] % block_values:
            yield name, tensor.contiguous().numpy(), None
            continue
        data = gguf.quantize(tensor.contiguous().numpy(), ggml_type)
        values.view(-1)[positions[name].long()] = torch.from_numpy(gguf.dequantize(data, ggml_type))
        yield name, data, ggml_type
