"""Turns the fields of the settings' dataclasses into the flags of a command.

Each setting is declared once, with a `CliFlag`, in `Options`, `SamplingParams`, `TrainConfig` or
`LoopConfig`. A command takes a whole group of them as one parameter:

    @app.command()
    @with_flag_groups
    def run(model: ModelName, job_flags: JobFlags) -> None:
        options = make_options(job_flags)
"""

import inspect
from collections.abc import Callable, Iterator
from dataclasses import Field, dataclass, fields
from functools import wraps
from types import UnionType
from typing import Annotated, Any, get_args, get_origin

import typer

from outsize.errors import InputError
from outsize.inference.sampling_params import SamplingParams
from outsize.options import CliFlag, Options, cli_flag_of, flag
from outsize.train.config import LoopConfig, TrainConfig
from outsize.utils.units import parse_size


@dataclass(frozen=True)
class FlagGroup:
    """Marks a command's parameter as standing for the flags of a dataclass.

    The parameter receives a dict of the settings that the user gave, by their fields' names.
    """

    settings_class: type
    uses_field_defaults: bool = False
    """Whether a flag's default is its field's. Otherwise it is None, so that a flag that is left
    out can be told from one that is given its field's default. A switch's is always False."""
    without: tuple[str, ...] = ()
    """Fields whose flags the command declares itself."""

    def parameters(self) -> Iterator[inspect.Parameter]:
        """Yield a parameter for each flag, as Typer reads it from a function's signature."""
        for setting in fields(self.settings_class):
            cli_flag = cli_flag_of(setting)
            if cli_flag is None or setting.name in self.without:
                continue
            value_type = cli_flag.parse_as or _first_type(setting)
            has_default = self.uses_field_defaults or value_type is bool
            yield inspect.Parameter(
                setting.name,
                inspect.Parameter.KEYWORD_ONLY,
                default=setting.default if has_default else None,
                annotation=Annotated[value_type, _typer_option(setting.name, cli_flag)],
            )

    def take_given(self, values: dict[str, Any]) -> dict[str, Any]:
        """Remove this group's flags from the parsed `values`, and return those that were given."""
        given = {}
        for parameter in self.parameters():
            value = values.pop(parameter.name)
            is_empty_list = value == []  # Some versions of Typer give that for a repeatable flag.
            if value != parameter.default and not is_empty_list:
                given[parameter.name] = value
        return given


JobFlags = Annotated[dict[str, Any], FlagGroup(Options, uses_field_defaults=True)]
SamplingFlags = Annotated[dict[str, Any], FlagGroup(SamplingParams)]
LoopFlags = Annotated[dict[str, Any], FlagGroup(LoopConfig)]
TrainFlags = Annotated[dict[str, Any], FlagGroup(TrainConfig)]
TrainFlagsWithoutBatch = Annotated[dict[str, Any], FlagGroup(TrainConfig, without=("batch",))]


def with_flag_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Wrap a command so that Typer sees each group's flags in place of the group's parameter."""
    groups: dict[str, FlagGroup] = {}
    parameters: list[inspect.Parameter] = []
    for parameter in inspect.signature(command).parameters.values():
        _, marker = get_args(parameter.annotation)
        if isinstance(marker, FlagGroup):
            groups[parameter.name] = marker
            parameters += marker.parameters()
        else:
            parameters.append(parameter.replace(kind=inspect.Parameter.KEYWORD_ONLY))

    @wraps(command)
    def wrapper(**values: Any) -> None:
        given_by_group = {name: group.take_given(values) for name, group in groups.items()}
        command(**values, **given_by_group)

    wrapper.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    wrapper.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return wrapper


def panel_option(panel: str, text: str, *names: str, metavar: str | None = None) -> Any:
    """Return a Typer option that `--help` shows under the heading `panel`."""
    return typer.Option(
        *names, help=text, metavar=metavar, rich_help_panel=panel, show_default=False
    )


def option_for(settings_class: type, name: str) -> Any:
    """Return the Typer option of one field, for a command that does not take its whole group."""
    [setting] = [each for each in fields(settings_class) if each.name == name]
    cli_flag = cli_flag_of(setting)
    assert cli_flag, f"{name} is not a flag"
    return _typer_option(name, cli_flag)


def _typer_option(name: str, cli_flag: CliFlag) -> Any:
    metavar = cli_flag.metavar
    if metavar is None and cli_flag.choices:
        metavar = "|".join(cli_flag.choices)
    if metavar is None and cli_flag.is_size:
        metavar = "SIZE"
    # Naming the flag keeps Typer from adding a --no-... form to a switch.
    return panel_option(cli_flag.panel, cli_flag.help, flag(name), metavar=metavar)


def _first_type(setting: Field[Any]) -> Any:
    """Return the type of an annotated field or, if that is a union, its first member."""
    field_type, _ = get_args(setting.type)
    if get_origin(field_type) is UnionType:
        return get_args(field_type)[0]
    return field_type


def make_options(job_flags: dict[str, Any], *, takes_draft: bool = True) -> Options:
    """Return the options that the flags give, and check what can be checked without torch.

    A command that generates no text does not take a draft model.
    """
    for setting in fields(Options):
        cli_flag = cli_flag_of(setting)
        if cli_flag and cli_flag.is_size and setting.name in job_flags:
            parse_size(job_flags[setting.name], option=flag(setting.name), total_bytes=0)
    options = Options(**job_flags)
    if options.asks_for_drafts and not takes_draft:
        raise InputError("--draft goes with run, batch and serve.")
    return options
