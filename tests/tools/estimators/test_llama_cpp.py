"""`plan --engine llama.cpp` and `ollama`, and plans for several machines."""

import json
import re

import gguf
import numpy as np
import pytest
from typer.testing import CliRunner

from outsize.cli.main import app
from outsize.errors import BudgetError, InputError
from outsize.utils.units import GiB, MiB
from tests.cli.test_plan import ask

MATRIX_BYTES = 64 * 64 * 2
ATTENTION = ["attn_output.weight", "ffn_up.weight"]
RECURRENT = ["ssm_conv1d.weight", "ffn_up_exps.weight"]
SSM_KEYS = {"ssm.conv_kernel": 4, "ssm.inner_size": 256, "ssm.state_size": 16, "ssm.group_count": 2}
MOE = ["Qwen/Qwen3-30B-A3B", "--quantize", "int4"]


def write_gguf(path, architecture, layers, keys):
    """Write a file whose tensors are all 64 x 64. Its attention has 2 KV heads of 16."""
    writer = gguf.GGUFWriter(path, architecture)
    keys = {
        "block_count": len(layers),
        "embedding_length": 64,
        "context_length": 65536,
        "attention.head_count": 4,
        "attention.head_count_kv": 2,
    } | keys
    for key, value in keys.items():
        add = writer.add_array if isinstance(value, list) else writer.add_uint32
        add(f"{architecture}.{key}", value)
    names = [f"blk.{index}.{name}" for index, layer in enumerate(layers) for name in layer]
    for name in ["token_embd.weight", *names]:
        writer.add_tensor(name, np.zeros((64, 64), np.float16))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def parts(answer, tier):
    return {part["name"]: part["bytes"] for part in answer["parts"] if part["tier"] == tier}


@pytest.mark.parametrize(
    ("architecture", "layers", "keys", "flags", "cache_bytes"),
    [
        ("unheard-of", [ATTENTION] * 2, {}, [], 2 * 8192 * 128),
        ("llama", [ATTENTION] * 2, {}, ["--kv-dtype", "int8", "--batch", 3], 3 * 2 * 8192 * 68),
        ("gpt-oss", [ATTENTION] * 2, {"attention.sliding_window": 128}, [], (768 + 8192) * 128),
        (
            "gemma4",
            [ATTENTION] * 3,
            {
                "attention.sliding_window": 512,
                "attention.sliding_window_pattern": [True, False, True],
                "attention.shared_kv_layers": 1,
                "attention.head_count_kv": [2, 1, 2],
            },
            [],
            1024 * 128 + 8192 * 64,
        ),
        (
            "deepseek2",
            [ATTENTION],
            {
                "attention.head_count_kv": 1,
                "attention.key_length": 576,
                "attention.key_length_mla": 192,
            },
            [],
            8192 * 576 * 2,
        ),
        ("jamba", [RECURRENT, ATTENTION], SSM_KEYS, [], 4 * (3 * 320 + 16 * 256) + 8192 * 128),
    ],
)
def test_weights_and_cache_come_from_the_header(
    tmp_path, architecture, layers, keys, flags, cache_bytes
):
    path = write_gguf(tmp_path / "m.gguf", architecture, layers, keys)
    answer = ask(
        "plan", path, "--engine", "llama.cpp", "--hardware", "cpu", "--context", 8192, *flags
    )
    assert parts(answer, "ram")["weights"] == (1 + 2 * len(layers)) * MATRIX_BYTES
    assert parts(answer, "ram")["KV cache"] == cache_bytes
    assert answer["command"].startswith(f"llama-server --model {path} --ctx-size")
    assert ("q8_0" in answer["flags"]) == bool(flags)


def test_as_few_experts_as_possible_leave_the_gpu():
    answer = ask("plan", *MOE, "--engine", "llama.cpp", "--hardware", "4070", "--context", 16384)
    num_layers = int(re.search(r"--n-gpu-layers 49 --n-cpu-moe (\d+)", answer["flags"])[1])
    layer_experts_bytes = 128 * 3 * 2048 * 768 * 4.9 / 8
    embedding_bytes = 151936 * 2048 * 4.9 / 8
    assert parts(answer, "ram")["weights"] == pytest.approx(
        num_layers * layer_experts_bytes + embedding_bytes, abs=MiB
    )
    assert parts(answer, "vram")["KV cache"] == 16384 * 48 * 2 * 4 * 128 * 2
    spare_bytes = answer["budget"]["vram"][0] - answer["planned_peak"]["vram"][0]
    assert 0 <= spare_bytes < layer_experts_bytes


def test_ollama_moves_whole_layers_and_a_shared_memory_is_counted_once():
    names = ["4060", "2xrtx-3090", "m4 24GB", "m1 8GB"]
    hardware = [word for name in names for word in ("--hardware", name)]
    small, pair, mac, tiny = ask("plan", *MOE, "--engine", "ollama", *hardware)["plans"]
    num_tokens = small["context_tokens"]
    assert small["flags"].startswith(f"OLLAMA_CONTEXT_LENGTH={num_tokens} ")
    assert parts(small, "ram")["KV cache"] + parts(small, "vram")["KV cache"] == num_tokens * 98304
    assert pair["context_tokens"] == 32768
    assert max(pair["planned_peak"]["vram"]) < 1.15 * min(pair["planned_peak"]["vram"])
    assert pair["tokens_per_second"] > 3 * small["tokens_per_second"]
    assert mac["budget"]["ram"] + mac["budget"]["vram"][0] <= 24 * GiB
    assert (mac["fits"], tiny["fits"], tiny["flags"]) == (True, False, "")
    assert tiny["command"].startswith("outsize run")


def test_a_comparison_has_the_plans_of_each_machine(llama):
    plans = ask("plan", llama, "--hardware", "t4,Strix Halo")["plans"]
    alone = ask("plan", llama, "--hardware", "t4")
    for field in ("hardware", "fits", "tokens_per_second", "bottleneck"):
        assert plans[0][field] == alone[field]
    assert plans[1]["planned_peak"]["vram"] == []
    assert "only the CPU" in json.dumps(plans[1]["hardware_notes"])

    words = ["plan", str(llama), "--hardware", "t4", "--hardware", "cpu"]
    done = CliRunner().invoke(app, [*words, "--ram", "1MiB"])
    assert re.search(r"(?m)^t4 +no .*\n^cpu +no ", done.stdout)
    assert isinstance(done.exception, BudgetError)
    assert isinstance(CliRunner().invoke(app, [*words, "--find", "batch"]).exception, InputError)
