import json
from functools import cache

import pytest

from outsize.inference.chat.settings import ChatSettings
from tests.inference.chat.models import ChatModel
from tests.support import tiny


@pytest.fixture(scope="session")
def model_of(tmp_path_factory):
    """Return a function that gives the model for a name in `TEMPLATES`. Each is built once."""
    byte_tokenizer = tmp_path_factory.mktemp("bytes")
    tiny.save_tokenizer(byte_tokenizer)

    def build(name, template=None, response_json="null"):
        folder = tmp_path_factory.mktemp("chat")
        return ChatModel(name, byte_tokenizer, folder, template, json.loads(response_json))

    return cache(build)


@pytest.fixture(scope="session")
def prompt_of(model_of):
    """Return a function that renders a request for the named model."""

    def render(name, messages=({"role": "user", "content": "Hi"},), **settings):
        return model_of(name).renderer.turn(messages, ChatSettings(**settings), 4000)

    return render
