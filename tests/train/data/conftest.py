import pytest
from transformers import LlamaConfig

from outsize.checkpoint.source import CheckpointSource
from outsize.inference.tokenizer.tokenizer import Tokenizer
from outsize.train.data.token_dataset import TokenDataset
from outsize.utils.reporter import Reporter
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
def warnings():
    return Warnings()


@pytest.fixture
def corpus_of(tokenizer, warnings):
    def make(
        source, *, seq_len=64, seed=0, validation=0.0, vocabulary_size=260, tokenizer=tokenizer
    ):
        return TokenDataset(
            source,
            tokenizer,
            vocabulary_size,
            seq_len=seq_len,
            seed=seed,
            validation=validation,
            reporter=warnings,
        )

    return make
