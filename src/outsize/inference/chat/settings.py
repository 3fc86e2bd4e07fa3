"""The settings of a chat request, apart from its messages and its sampling parameters."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any, Self

from outsize.errors import FieldError


@dataclass(frozen=True, kw_only=True)
class ChatSettings:
    """The tools, the output schema and the template options of one chat request."""

    system: str | None = None
    """A system message, which goes before the conversation's own."""
    tools: Sequence[Mapping[str, Any]] = ()
    """Tool definitions in the form of any of the three APIs, not yet checked."""
    tool_choice: str = "auto"
    """One of `auto`, `none` and `required`."""
    forced_tool: str | None = None
    """The name of the one tool that the answer must call."""
    parallel_tool_calls: bool = True
    """Whether one answer may make several calls."""
    schema: Mapping[str, Any] | None = None
    """The JSON schema that the answer's content must follow."""
    think: str | None = None
    """`on`, `off` or an effort such as `low`. None leaves reasoning as the template has it."""
    template_options: Mapping[str, Any] = field(default_factory=dict)
    """Extra variables for the chat template: the request's `chat_template_kwargs`."""

    def __post_init__(self) -> None:
        if not isinstance(self.system, str | None):
            raise FieldError("system", "must be text.")
        if not isinstance(self.tools, list | tuple):
            raise FieldError("tools", "must be a list of tool definitions.")
        if not isinstance(self.schema, Mapping | None):
            raise FieldError("schema", 'must be a JSON schema, such as {"type": "object"}.')
        if not isinstance(self.template_options, Mapping):
            raise FieldError("template_options", "must map the template's variables to values.")

    @classmethod
    def take_from(cls, settings: dict[str, Any]) -> Self:
        """Remove the chat's settings from a caller's keywords, and return them.

        `think` stays, since it is one of `SamplingParams` too. None keeps a default.
        """
        names = settings.keys() & {each.name for each in fields(cls)} - {"think"}
        given = {name: value for name in names if (value := settings.pop(name)) is not None}
        if "tool_choice" in given:
            given["tool_choice"], given["forced_tool"] = read_tool_choice(given["tool_choice"])
        return cls(**given)

    @property
    def must_call(self) -> bool:
        """Whether the answer has to call a tool."""
        return self.tool_choice == "required" or self.forced_tool is not None

    @property
    def may_think(self) -> bool:
        """Whether the model may reason before it answers."""
        return self.think != "off"


NO_CHAT_SETTINGS = ChatSettings()


def read_tool_choice(tool_choice: Any) -> tuple[str, str | None]:
    """Return "auto", "none" or "required", and the name of any tool that has to be called."""
    match tool_choice:
        case "auto" | "none" | "required":
            return tool_choice, None
        case {"type": "auto" | "none"}:
            return tool_choice["type"], None
        case {"type": "any"}:
            return "required", None
        case {"type": "function", "function": {"name": str(name)}}:
            return "required", name
        case {"type": "function" | "tool", "name": str(name)}:
            return "required", name
    raise FieldError("tool_choice", 'it must be "auto", "none", "required", or name a function.')
