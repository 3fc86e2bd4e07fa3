from functools import cache
from pathlib import Path
from typing import NamedTuple

import pytest

from tests.support import parity, tiny


class TinyCheckpoint(NamedTuple):
    folder: Path
    references: list
    """transformers' answer and logits for each of `parity.PROMPTS`."""


@pytest.fixture(scope="session")
def tiny_checkpoint(tmp_path_factory):
    """A function that saves a tiny model of a type, once. Tests must not change it."""

    @cache
    def save(model_type):
        folder = tmp_path_factory.mktemp(model_type)
        model = tiny.save_tiny(model_type, folder)
        references = [parity.reference(model, prompt) for prompt in parity.PROMPTS]
        return TinyCheckpoint(folder, references)

    return save
