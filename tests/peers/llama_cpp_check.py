"""Checks the GGUF reader against llama.cpp's own converter, quantizer, tokenizer and perplexity.

    python -m tests.peers.llama_cpp_check [converter] [weights] [tokens] [perplexity] [export]

It builds llama.cpp as the benchmarks do, and downloads SmolLM2-135M.
"""

import functools
import json
import logging
import math
import pydoc_data.topics
import random
import re
import runpy
import subprocess
import sys
import tempfile
from pathlib import Path
from unittest import mock

import peft
import torch
import transformers
from huggingface_hub import snapshot_download
from safetensors.torch import load_file, save_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from benchmarks import peers

peers.install_packages()
PROGRAMS = peers.build_llama_cpp()
SOURCE = PROGRAMS.parents[1]
# The converter needs its own gguf.
sys.path[:0] = [str(path) for path in (SOURCE / "gguf-py", SOURCE, peers.PACKAGES)]

import gguf  # noqa: E402
import sentencepiece  # noqa: E402

import outsize  # noqa: E402
from outsize.checkpoint.gguf.metadata import GgufArray  # noqa: E402
from outsize.checkpoint.gguf.tokenizer import build_tokenizer  # noqa: E402
from outsize.checkpoint.resolve import open_source  # noqa: E402
from outsize.checkpoint.stored_tensor import files_of  # noqa: E402
from outsize.checkpoint.weight_files import WeightFiles  # noqa: E402
from outsize.cli.convert import convert as convert_command  # noqa: E402
from outsize.errors import InputError  # noqa: E402
from outsize.options import Options  # noqa: E402
from outsize.utils.reporter import Reporter  # noqa: E402
from tests.support import (  # noqa: E402
    ggufs,
    parity,
    tiny,
)

PROSE = "\n".join(text for _, text in sorted(pydoc_data.topics.topics.items()))
# llama_cpp_converter.py takes every family through the converter, but without its tokenizer.
WITH_TOKENIZERS = ("llama 3", "mistral", "qwen2", "gemma 3", "phi3", "gpt-oss in MXFP4")
CHUNKS = 4
CHUNK_TOKENS = 512
# Kimi's and Aya's own patterns end a word where the case changes. llama.cpp's do not.
OTHER_PRE_TOKENIZERS = (
    "gpt-4o",
    "tekken",
    "tekken-num3",
    "dbrx",
    "deepseek-v3",
    "glm4",
    "minimax-m2",
    "lfm2",
)
_ODD_PIECES = (
    " ",
    "  ",
    "     ",
    "\n",
    "\n\n",
    "\r\n",
    "\t",
    "the",
    "The",
    "DON'T",
    "it's",
    "we'LL",
    "camelCase",
    "1",
    "2024",
    "3.14159",
    "...",
    "?!",
    "/",
    "$",
    "naïve",
    "Größe",
    "Привет",
    "语言模型",
    "こんにちは",
    "한국어",
    "مرحبا",
    "हिन्दी",
    "🙂",
    "👩‍🚀",
    "\u00a0",
    "<|im_start|>",
    "<|im_end|>",
    "<|endoftext|>",
    "<s>",
    "<|eot_id|>",
    "<start_of_turn>",
    "<table>",
)


def call(program, *arguments):
    done = subprocess.run(
        [PROGRAMS / program, *map(str, arguments)], capture_output=True, check=True
    )
    return done.stdout.decode(errors="replace"), done.stderr.decode(errors="replace")


def report(passed, what):
    print("ok    " if passed else "FAILED", what, flush=True)
    return passed


@functools.cache
def smollm():
    return Path(
        snapshot_download(
            "HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=["*.json", "*.txt", "model*"]
        )
    )


def smollm_as(kind):
    return peers.install_llama_cpp(smollm(), kind)[1]


def convert(folder, out, *flags):
    with mock.patch.object(sys, "argv", ["convert", str(folder), "--outfile", str(out), *flags]):
        runpy.run_path(str(SOURCE / "convert_hf_to_gguf.py"), run_name="__main__")
    return out


def save_original(name, folder):
    """Save a model with a tokenizer that the converter knows: one like Gemma's, or SmolLM2's."""
    folder.mkdir()
    has_pieces = name.startswith(("gemma", "qwen2", "phi3", "mistral"))
    if has_pieces:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(PROSE.splitlines()),
            model_prefix=str(folder / "tokenizer"),
            vocab_size=2000,
            model_type="bpe",
            byte_fallback=True,
            add_dummy_prefix=False,
            remove_extra_whitespaces=False,
            minloglevel=2,
            normalization_rule_name="identity",
            user_defined_symbols=["<start_of_turn>", "<table>", "\n", "▁▁", "▁▁▁"],
        )
    else:
        transformers.AutoTokenizer.from_pretrained(smollm()).save_pretrained(folder)
    model = ggufs.model_of(name.removesuffix(" in MXFP4"), vocab_size=2000 if has_pieces else 49152)
    model.save_pretrained(folder)
    if name.endswith("MXFP4"):
        pack_experts(model, folder)
    return model


def pack_experts(model, folder):
    """Store random blocks as the published gpt-oss does, and give the model their values."""
    tensors = load_file(folder / "model.safetensors")
    for key, parameter in model.named_parameters():
        if parameter.ndim == 3:
            experts, columns, rows = tensors.pop(key).shape
            blocks = torch.randint(256, (experts, rows, columns // 32, 16), dtype=torch.uint8)
            scales = torch.randint(120, 124, blocks.shape[:-1], dtype=torch.uint8)
            tensors |= {f"{key}_blocks": blocks, f"{key}_scales": scales}
            parameter.data = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
    save_file(tensors, folder / "model.safetensors")
    tiny.edit_json(folder / "config.json", quantization_config={"quant_method": "mxfp4"})


def converter(scratch):
    for number, name in enumerate(WITH_TOKENIZERS):
        model = save_original(name, scratch / str(number))
        path = convert(scratch / str(number), scratch / f"{number}.gguf", "--outtype", "f32")
        expected = parity.reference(model, parity.PROMPTS[1])[1]
        with parity.start(parity.prepare(path), parity.CHUNKED) as engine:
            logits = parity.run(engine, parity.Recorder(parity.PROMPTS[1])).logits
        error = (logits - expected).abs().max()
        yield report(
            error <= parity.TOLERANCE, f"{name}: logits within {error:.1e} of the original's"
        )


def weights(scratch):
    """SmolLM2's rows are too short for most K-quants, so a wider tiny model has those."""
    transformers.AutoTokenizer.from_pretrained(smollm()).save_pretrained(scratch / "wide")
    sizes = {"hidden_size": 256, "intermediate_size": 512, "head_dim": 64, "vocab_size": 49152}
    ggufs.model_of("llama 3", **sizes).save_pretrained(scratch / "wide")
    wide = convert(scratch / "wide", scratch / "wide.gguf", "--outtype", "f16")
    for kind in (
        "Q2_K",
        "Q3_K_M",
        "Q4_K_M",
        "Q5_K_M",
        "Q6_K",
        "Q4_0",
        "Q4_1",
        "Q5_0",
        "Q5_1",
        "Q8_0",
    ):
        call("llama-quantize", wide, scratch / f"{kind}.gguf", kind, 1)
        yield report(
            has_weights_of(scratch / f"{kind}.gguf", scratch / f"{kind}.gguf"), f"weights in {kind}"
        )
    call(
        "llama-gguf-split",
        "--split-max-size",
        "30M",
        "--no-tensor-first-split",
        smollm_as("Q4_K_M"),
        scratch / "s",
    )
    parts = sorted(scratch.glob("s-*"))
    yield report(
        has_weights_of(parts[-1], smollm_as("Q4_K_M")),
        f"weights of SmolLM2 in Q4_K_M, in {len(parts)} parts",
    )


def has_weights_of(path, whole):
    source = open_source(path, None, Reporter())
    theirs = {tensor.name: tensor for tensor in gguf.GGUFReader(whole).tensors}
    index = source.index()
    fields = source.config_fields()
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, fields["num_hidden_layers"])
    with WeightFiles(files_of(index.values())) as files:
        for key, stored in index.items():
            ours = torch.empty(stored.shape)
            files.load(stored, ours)
            if "q_proj" in key or "k_proj" in key:
                ours = (
                    ours.unflatten(0, (-1, 2, fields["head_dim"] // 2))
                    .transpose(1, 2)
                    .flatten(0, 2)
                )
            tensor = theirs.pop(names.get_name(key, (".weight",)))
            if not torch.equal(
                ours, torch.tensor(gguf.dequantize(tensor.data, tensor.tensor_type))
            ):
                return False
    return set(theirs) <= {"rope_freqs.weight"}


def llama_3_cut_as(pre, scratch):
    """For the pre-tokenizers of which llama.cpp keeps no vocabulary."""
    stated = open_source(
        SOURCE / "models/ggml-vocab-llama-bpe.gguf", None, Reporter()
    ).metadata.values
    keys = {
        key: list(value) if isinstance(value, GgufArray) else value
        for key, value in stated.items()
        if "ggml" in key
    }
    return ggufs.write(scratch / f"{pre}.gguf", "llama", keys | {"tokenizer.ggml.pre": pre})


def tokens(scratch):
    rng = random.Random(0)
    text = PROSE[:100_000] + "".join(rng.choices(_ODD_PIECES, k=20_000))
    (scratch / "text").write_bytes(text.encode())
    save_original("gemma 3", scratch / "gemma")
    gemma = convert(scratch / "gemma", scratch / "gemma-like.gguf", "--vocab-only")
    others = [llama_3_cut_as(pre, scratch) for pre in OTHER_PRE_TOKENIZERS]
    for path in [
        smollm_as("Q8_0"),
        gemma,
        *others,
        *sorted(SOURCE.glob("models/ggml-vocab-*.gguf")),
    ]:
        name = "SmolLM2" if path == smollm_as("Q8_0") else path.stem.removeprefix("ggml-vocab-")
        try:
            tokenizer = build_tokenizer(open_source(path, None, Reporter()).metadata)
        except InputError as error:
            print("refused", name, str(error).removeprefix(str(path)))
            continue
        flags = "--ids", "--no-escape", "--log-disable"
        theirs = json.loads(call("llama-tokenize", "-m", path, "-f", scratch / "text", *flags)[0])
        ours = tokenizer.encode(text)
        same = next(
            (at for at, pair in enumerate(zip(ours, theirs, strict=False)) if pair[0] != pair[1]),
            len(ours),
        )
        near = [
            tokenizer.convert_ids_to_tokens(ids[max(0, same - 2) : same + 4])
            for ids in (ours, theirs)
        ]
        summary = f"{name}: {same:,} of {len(theirs):,} tokens"
        yield report(ours == theirs, summary if ours == theirs else f"{summary} {near}")
        cases = Path(f"{path}.inp")
        if cases.exists():
            texts = cases.read_bytes().decode().split("\n__ggml_vocab_test__\n")[:-1]
            expected = [
                [*map(int, line.split())]
                for line in cases.with_suffix(".out").read_text().splitlines()
            ]
            found = [tokenizer.encode(each, add_special_tokens=False) for each in texts]
            yield report(found == expected, f"{name}: llama.cpp's {len(texts)} test cases")


def their_perplexity(path, text_path):
    """llama-perplexity cuts the tokens into chunks, and scores the second half of each."""
    flags = "-c", CHUNK_TOKENS, "--chunks", CHUNKS, "-t", 1, "--no-escape"
    output = "".join(call("llama-perplexity", "-m", path, "-f", text_path, *flags))
    return float(re.search(r"PPL = ([\d.]+)", output)[1])


def our_perplexity(path, ids, **options):
    chunks = [ids[at * CHUNK_TOKENS : (at + 1) * CHUNK_TOKENS] for at in range(CHUNKS)]
    given = CHUNK_TOKENS // 2 + 1
    with outsize.load(path, context=2 * CHUNK_TOKENS, **options) as model:
        logprobs = [each for chunk in chunks for each in model.score(chunk[:given], chunk[given:])]
    return math.exp(-sum(logprobs) / len(logprobs))


def perplexity(scratch):
    text = PROSE[:20_000]
    (scratch / "text").write_text(text)
    for kind in ("Q8_0", "Q4_0", "Q4_K_M", "IQ4_XS", "IQ2_M"):
        theirs = their_perplexity(smollm_as(kind), scratch / "text")
        ids = build_tokenizer(open_source(smollm_as(kind), None, Reporter()).metadata).encode(text)
        ours = our_perplexity(smollm_as(kind), ids)
        yield report(
            abs(ours / theirs - 1) < 0.01,
            f"{kind}: perplexity {ours:.3f}, and llama.cpp's {theirs:.3f}",
        )


def export(scratch):
    """Tune SmolLM2 with a random adapter, and give llama.cpp what `convert` makes of that."""
    torch.manual_seed(0)
    base = transformers.AutoModelForCausalLM.from_pretrained(smollm())
    tuned = peft.get_peft_model(base, peft.LoraConfig(target_modules="all-linear"))
    for name, parameter in tuned.named_parameters():
        if "lora_B" in name:
            parameter.data.normal_(std=0.02)
    adapter = str(scratch / "adapter")
    tuned.save_pretrained(adapter)
    tokenizer = transformers.AutoTokenizer.from_pretrained(smollm())
    text = PROSE[:20_000]
    (scratch / "text").write_text(text)
    ours = our_perplexity(smollm(), tokenizer.encode(text), adapter=adapter)

    for quantize in ("none", "int8"):
        path = scratch / f"{quantize}.gguf"
        options = Options(adapter=adapter, quantize=quantize)
        convert_command(str(smollm()), options, path, as_gguf=True, yes=True, as_json=False)
        theirs = their_perplexity(path, scratch / "text")
        summary = (
            f"--quantize {quantize}: perplexity {theirs:.3f} in llama.cpp, and {ours:.3f} before"
        )
        yield report(abs(theirs / ours - 1) < 0.01, summary)

    text += "".join(random.Random(0).choices(_ODD_PIECES, k=5_000))
    (scratch / "text").write_bytes(text.encode())
    flags = "--ids", "--no-escape", "--log-disable"
    token_ids = json.loads(call("llama-tokenize", "-m", path, "-f", scratch / "text", *flags)[0])
    yield report(token_ids == tokenizer.encode(text), f"{len(token_ids):,} exported tokens")
    template = gguf.GGUFReader(path).fields["tokenizer.chat_template"].contents()
    yield report(template == tokenizer.chat_template, "the exported chat template")


def main():
    logging.disable(logging.WARNING)
    transformers.logging.disable_progress_bar()
    results = []
    for check in (converter, weights, tokens, perplexity, export):
        if check.__name__ in sys.argv[1:] or not sys.argv[1:]:
            with tempfile.TemporaryDirectory() as scratch:
                results += check(Path(scratch))
    sys.exit(not all(results))


if __name__ == "__main__":
    main()
