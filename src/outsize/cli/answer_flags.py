"""The flags that `run` and `batch` share, which say how a prompt is to be answered."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from outsize.errors import InputError
from outsize.inference.chat.settings import ChatSettings
from outsize.inference.sampling_params import SamplingParams
from outsize.tools.batch.row_settings import unwrap_schema
from outsize.utils.json_records import read_json_file

_MAX_SCHEMA_CHARACTERS = 1_000_000
# An object with none of these, such as an example of an answer, would allow any JSON at all.
_SCHEMA_KEYWORDS = {
    "type",
    "properties",
    "items",
    "enum",
    "const",
    "$ref",
    "allOf",
    "anyOf",
    "oneOf",
}


@dataclass(frozen=True, kw_only=True)
class AnswerFlags:
    """What the user gave. It is checked as far as it can be without a model."""

    raw: bool
    sampling: dict[str, Any]
    system: str | None
    schema: dict[str, Any] | None

    def __post_init__(self) -> None:
        SamplingParams().overridden(self.sampling)
        if self.system and self.raw:
            raise InputError("--system goes into the chat template, and --raw skips that.")

    @property
    def chat(self) -> ChatSettings:
        """Return the system message and the schema, as `make_request` takes them."""
        return ChatSettings(system=self.system, schema=self.schema)

    @property
    def keywords(self) -> dict[str, Any]:
        """Return all the flags, as `Model.generate` takes them."""
        return {"raw": self.raw, "system": self.system, "schema": self.schema, **self.sampling}


def read_schema_file(path: Path | None) -> dict[str, Any] | None:
    """Return the JSON schema that `--schema` names, if it is given."""
    if path is None:
        return None
    if str(path).lstrip().startswith("{") and '"' in str(path):
        raise InputError("--schema takes the name of a file. Save the schema in one.")
    schema = read_json_file(path, _MAX_SCHEMA_CHARACTERS)
    schema = unwrap_schema(schema) if isinstance(schema, dict) else None
    if schema is None or (schema and not schema.keys() & _SCHEMA_KEYWORDS):
        raise InputError(
            f"{path} is not a JSON schema. One looks like "
            '{"type": "object", "properties": {"name": {"type": "string"}}, "required": ["name"]}.'
        )
    return schema
