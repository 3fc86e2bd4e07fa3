import shutil

import pytest
from transformers import LlamaConfig

from outsize.checkpoint.source import CheckpointSource
from outsize.inference.tokenizer.tokenizer import Tokenizer
from outsize.train.data import source as source_module
from outsize.train.data.shapes import DataRules
from outsize.train.data.token_dataset import TokenDataset
from outsize.utils.reporter import Reporter
from outsize.utils.units import KiB
from tests.support import tiny


class Warnings(Reporter, list):
    def warn(self, message):
        self.append(message)


@pytest.fixture(scope="session")
def tokenizer_folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tokenizer")
    tiny.save_tokenizer(folder)
    return folder


@pytest.fixture(scope="session")
def tokenizer(tokenizer_folder):
    return Tokenizer(
        CheckpointSource("tiny", tokenizer_folder),
        LlamaConfig(vocab_size=260),
        own=False,
        random_weights=False,
    )


@pytest.fixture
def tokenizer_with(tokenizer_folder, tmp_path):
    def make(template):
        folder = shutil.copytree(tokenizer_folder, tmp_path / f"tokenizer{hash(template)}")
        (folder / "chat_template.jinja").write_text(template)
        return Tokenizer(
            CheckpointSource("tiny", folder),
            LlamaConfig(vocab_size=260),
            own=False,
            random_weights=False,
        )

    return make


@pytest.fixture
def small_bundles(monkeypatch):
    """Shrink bundles and sweeps to a quarter, so that a quarter of the data has as many."""
    monkeypatch.setattr(source_module, "_MIN_BUNDLE_BYTES", 8 * KiB)
    monkeypatch.setattr(source_module, "_BYTES_PER_SWEEP", 64 * KiB)


@pytest.fixture
def warnings():
    return Warnings()


@pytest.fixture
def dataset_of(tokenizer, warnings):
    def make(
        source,
        *,
        seq_len=64,
        seed=0,
        validation=0.0,
        vocabulary_size=260,
        tokenizer=tokenizer,
        **rules,
    ):
        return TokenDataset(
            source,
            tokenizer,
            vocabulary_size,
            DataRules(**rules),
            seq_len=seq_len,
            seed=seed,
            validation=validation,
            reporter=warnings,
        )

    return make
