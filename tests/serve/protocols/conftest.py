import pytest

from outsize.serve.choice import Choice
from tests.inference.chat.models import END, TEMPLATES


@pytest.fixture(scope="session")
def agent_server(serve, llama, tmp_path_factory):
    """A server whose template has reasoning and tool calls."""
    template = tmp_path_factory.mktemp("template") / "hermes.jinja"
    template.write_text(TEMPLATES["hermes"][0])
    options = {"chat_template": template, "draft": "none"}
    with serve(llama, key="open sesame", **options) as running:
        yield running


class Script:
    """Has the model write `text` whatever it samples, and keeps the last prompt that it saw."""

    def __init__(self, tokenizer):
        self.tokenizer = tokenizer
        self.text = ""
        self.prompt = ""

    def next_token(self, choice):
        self.prompt = self.tokenizer.decode(choice.token_ids[: choice.prompt_tokens])
        return [*self.tokenizer.encode(self.text), END][len(choice.new_token_ids)]


@pytest.fixture
def script(agent_server, monkeypatch):
    script = Script(agent_server.server.app.handler.served.tokenizer.backend)
    append = Choice.append_token
    monkeypatch.setattr(
        Choice, "append_token", lambda self, _: append(self, script.next_token(self))
    )
    return script
