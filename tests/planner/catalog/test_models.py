"""The bundled models, and finding them by name."""

from dataclasses import replace

import pytest

from outsize.checkpoint.bundled import BundledSource
from outsize.model.dimensions import read_dimensions
from outsize.planner.catalog.models import find_model

# What transformers counts for the published configs.
_PARAMETERS = {
    "falcon-7b": 6_921_720_704,
    "gemma-3-27b": 27_432_406_640,
    "gpt-oss-20b": 20_914_757_184,
    "llama-2-70b": 68_976_648_192,
    "llama-2-7b": 6_738_415_616,
    "llama-3.1-70b": 70_553_706_496,
    "llama-3.1-8b": 8_030_261_248,
    "llama-30b": 32_528_943_616,
    "llama-65b": 65_285_660_672,
    "mistral-7b-v0.3": 7_248_023_552,
    "mpt-30b": 29_957_200_896,
    "opt-30b": 29_974_540_288,
    "opt-6.7b": 6_658_473_984,
    "opt-66b": 65_719_701_504,
    "qwen2.5-7b": 7_615_616_512,
    "qwen3-30b-a3b": 30_532_122_624,
    "tinyllama-1.1b": 1_100_048_384,
}


def test_parameter_counts_are_exact():
    assert {name: find_model(name).dimensions().parameters for name in _PARAMETERS} == _PARAMETERS


@pytest.mark.parametrize("name", ["mpt-30b", "gemma-3-27b", "gpt-oss-20b", "Llama-3.1-8B"])
def test_bundled_dimensions_are_those_of_their_configs(name):
    known = find_model(name)
    assert replace(read_dimensions(BundledSource(known)), name=known.name) == known.dimensions()


@pytest.mark.parametrize(
    ("name", "entry"),
    [
        ("meta-llama/Meta-Llama-3.1-8B-Instruct", "meta-llama/Llama-3.1-8B"),
        ("/models/mpt-30b-chat/", "mosaicml/mpt-30b"),
        ("Qwen/Qwen2.5-7B-Instruct-AWQ", "Qwen/Qwen2.5-7B"),
        ("Qwen/Qwen2.5-3B", None),
    ],
)
def test_tunings_share_their_base_models_entry(name, entry):
    known = find_model(name)
    assert (known.entry if known else None) == entry
