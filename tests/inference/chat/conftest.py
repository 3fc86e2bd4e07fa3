from functools import cache

import pytest

from outsize.inference.chat.settings import ChatSettings
from tests.inference.chat.models import Model
from tests.support import tiny


@pytest.fixture(scope="session")
def model_of(tmp_path_factory):
    source = tmp_path_factory.mktemp("bytes")
    tiny.save_tokenizer(source)
    return cache(lambda name: Model(name, source, tmp_path_factory.mktemp("chat")))


@pytest.fixture(scope="session")
def turn_of(model_of):
    def make(name, messages=({"role": "user", "content": "Hi"},), **settings):
        return model_of(name).chat.turn(messages, ChatSettings(**settings), 4000)

    return make
