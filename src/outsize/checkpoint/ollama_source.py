"""Opens a model in Ollama's store where it lies, with the settings of its Modelfile."""

import json
from dataclasses import replace
from functools import cached_property
from typing import Any

from outsize.checkpoint.gguf import vocabulary
from outsize.checkpoint.gguf.generation import with_sampling
from outsize.checkpoint.gguf.metadata import GgufMetadata
from outsize.checkpoint.gguf.source import GgufSource
from outsize.checkpoint.ollama import PREFIX, OllamaModel
from outsize.checkpoint.source import read_json
from outsize.errors import InputError
from outsize.utils.reporter import Reporter

_TEMPLATE_KEY = "tokenizer.chat_template"
_RENAMED_PARAMETERS = {
    "repeat_penalty": "repetition_penalty",
    "num_predict": "max_new_tokens",
    "stop": "stop_strings",
}
_OLLAMA_DEFAULTS = {"temperature": 0.8, "top_k": 40, "top_p": 0.9, "min_p": 0.0}
_READ_LAYERS = ("model", "params", "system")


class OllamaSource(GgufSource):
    """A GGUF in Ollama's store, with its sampling settings, stop strings and system message."""

    def __init__(self, model: OllamaModel, reporter: Reporter) -> None:
        _check_layers(model)
        blobs = model.paths_of("model")
        super().__init__(model.name, blobs[0].parent, [blob.name for blob in blobs], reporter)
        self._model = model
        if model.paths_of("messages"):
            reporter.warn(f"The example messages in the Modelfile of {model.name} are not used.")

    @cached_property
    def metadata(self) -> GgufMetadata:
        """The file's metadata, with a chat template that supplies any default system message."""
        metadata = super().metadata
        template = metadata.get(_TEMPLATE_KEY, str, None)
        if not template:
            if self._model.paths_of("template"):
                self._reporter.warn(
                    f"{self.name} has only Ollama's kind of chat template, which outsize does not "
                    "read. To chat, give a Jinja one with --chat-template."
                )
            return metadata
        for path in self._model.paths_of("system"):
            template = _with_default_system(template, path.read_text("utf-8", errors="replace"))
        return replace(metadata, values=metadata.values | {_TEMPLATE_KEY: template})

    def generation_config(self) -> dict[str, Any]:
        """Return the file's own settings, with the Modelfile's parameters in their place."""
        config = super().generation_config()
        parameters = {}
        for path in self._model.paths_of("params"):
            for name, value in read_json(path).items():
                parameters[_RENAMED_PARAMETERS.get(name, name)] = value
        if parameters.get("max_new_tokens") in (-1, -2, 0):  # These set no limit.
            del parameters["max_new_tokens"]
        defaults = {name: config.get(name, value) for name, value in _OLLAMA_DEFAULTS.items()}
        config |= with_sampling(parameters, defaults)

        # An answer's text leaves out control tokens, so a stop string that is one needs its id.
        stop_strings = config.get("stop_strings")
        if isinstance(stop_strings, list):
            control_ids = vocabulary.control_ids(self.metadata, stop_strings)
            config["eos_token_id"] = [*config.get("eos_token_id", ()), *control_ids]
        return config


def _check_layers(model: OllamaModel) -> None:
    """Raise `InputError` unless the model is a GGUF that is all there."""
    if model.paths_of("tensor"):
        raise InputError(
            f"{model.name} is stored as separate tensors, and outsize reads Ollama's GGUFs. "
            "Choose another tag."
        )
    if not model.paths_of("model"):
        raise InputError(f"{model.name} has no weights on this machine. Is it a cloud model?")
    if model.paths_of("adapter"):
        raise InputError(
            f"{model.name} has an ADAPTER, which outsize does not apply. "
            "Name its base model, and give the adapter in PEFT's format with --adapter."
        )
    for layer in model.layers:
        if layer.kind in _READ_LAYERS and not layer.path.is_file():
            raise InputError(
                f"{model.name} lacks {layer.path}. "
                f"Run `ollama pull {model.name.removeprefix(PREFIX)}`."
            )


def _with_default_system(template: str, text: str) -> str:
    """Return a template that starts a conversation with `text` unless it has a system message."""
    literal = json.dumps(text, ensure_ascii=False)
    return (
        "{% if not messages or messages[0]['role'] not in ['system', 'developer'] %}"
        f"{{% set messages = [{{'role': 'system', 'content': {literal}}}] + messages %}}"
        "{% endif %}" + template
    )
