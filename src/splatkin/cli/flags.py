"""Derive a command's positional arguments and flags from the dataclasses of `splatkin.pipeline.options`."""

import dataclasses
import functools
import glob
import inspect
import operator
import os
import types
import typing
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Annotated, Any, get_args, get_origin

import tyro

from splatkin.option_types import PathLike
from splatkin.pipeline.signatures import (
    NameOrPath,
    NamesOrPaths,
    OutputPath,
    Paths,
    PythonOnly,
    SeedOrPath,
    list_options,
)

# The type that tyro parses for each of the library's types. Other types are parsed as they are declared.
_PARSED_TYPES: dict[Any, Any] = {
    PathLike: Path,
    OutputPath: str,  # A Path would drop the trailing slash that marks a directory, and turn "" into ".".
    Paths: list[Path],
    NameOrPath: str,
    SeedOrPath: str,
    NamesOrPaths: tyro.conf.UseAppendAction[tuple[tuple[str, ...], ...]],  # `--motion a b` or `--motion a --motion b`
}
# Converts a parsed value to the library's type, where the two differ.
_CONVERTERS: dict[Any, Callable[[Any], Any]] = {
    SeedOrPath: lambda text: int(text) if text.isdecimal() else Path(text),
    Paths: lambda paths: [Path(path) for path in _expand_wildcards(map(str, paths))],
    NamesOrPaths: lambda groups: tuple(_expand_wildcards(sum(groups, ()))),
}
_METAVARS_BY_TYPE: dict[Any, str] = {SeedOrPath: "SEED|FILE", NamesOrPaths: "MOTION ...", OutputPath | None: "PATH"}
_METAVARS_BY_NAME = {"motion": "MOTION", "ray": "ADDRESS"}


class Command:
    """A parsed command line. `run` executes it and returns the text to print.

    Each command is a subclass, which tyro instantiates. Given functions instead, tyro would import typeguard, which
    takes a third of the time of `splatkin --help`.
    """

    run: Callable[[], str]


def make_command(handler: Callable[..., str]) -> type[Command]:
    """Return a command whose arguments are the parameters of `handler`.

    A parameter whose type is an options dataclass is expanded into one argument per field. The docstring of the first
    such dataclass describes the command. Any other parameter is a flag that only the command line has.
    """
    options_types = {}
    parameters = []
    for name, parameter in inspect.signature(handler).parameters.items():
        if isinstance(parameter.annotation, type) and dataclasses.is_dataclass(parameter.annotation):
            options_types[name] = parameter.annotation
            parameters += _make_parameters(parameter.annotation)
        else:
            parameters.append(parameter.replace(kind=parameter.KEYWORD_ONLY))

    def bind_handler(values: dict[str, Any]) -> Callable[[], str]:
        options = {name: _pop_options(options_type, values) for name, options_type in options_types.items()}
        return functools.partial(handler, **options, **values)

    description = next(iter(options_types.values())).__doc__
    return _make_command_class(description, parameters, bind_handler)


def make_command_group(description: str, handlers: dict[str, Callable[..., str]]) -> type[Command]:
    """Return a command that has one subcommand for each name in `handlers`."""
    subcommands = [
        Annotated[Any, tyro.conf.subcommand(name, constructor=make_command(handler), prefix_name=False)]
        for name, handler in handlers.items()
    ]
    union = functools.reduce(operator.or_, subcommands)
    parameter = inspect.Parameter("subcommand", inspect.Parameter.KEYWORD_ONLY, annotation=union)
    return _make_command_class(description, [parameter], lambda values: values["subcommand"].run)


def _make_command_class(
    description: str | None, parameters: list[inspect.Parameter], bind: Callable[[dict[str, Any]], Callable[[], str]]
) -> type[Command]:
    """Return a subclass of `Command` that takes `parameters`, and sets `run` to `bind` of their values by name."""
    signature = inspect.Signature(parameters)

    def initialize(self: Command, *args: Any, **kwargs: Any) -> None:
        self.run = bind(signature.bind(*args, **kwargs).arguments)

    self_parameter = inspect.Parameter("self", inspect.Parameter.POSITIONAL_ONLY)
    initialize.__signature__ = inspect.Signature([self_parameter, *parameters])  # type: ignore[attr-defined]
    initialize.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return type("Command", (Command,), {"__init__": initialize, "__doc__": description})


def _make_parameters(options_type: type) -> list[inspect.Parameter]:
    """Return tyro's parameters for `options_type`: the required flag -o, positional arguments, and optional flags."""
    parameters = []
    for option, option_help in list_options(options_type):
        parsed_type = _get_parsed_type(option.annotation)
        if parsed_type is None:
            continue
        metavar = _METAVARS_BY_TYPE.get(option.annotation) or _METAVARS_BY_NAME.get(option.name)
        argument = tyro.conf.arg(help=option_help.text, metavar=metavar)
        if option.name == "output":
            argument = tyro.conf.arg(help=option_help.text, metavar="PATH", aliases=["-o"])
            parameter = option.replace(kind=option.KEYWORD_ONLY, default=option.empty)
        elif option.default is option.empty:
            parameter = option.replace(kind=option.POSITIONAL_ONLY)
        else:
            default = () if option.annotation is NamesOrPaths else option.default
            parameter = option.replace(kind=option.KEYWORD_ONLY, default=default)
        parameters.append(parameter.replace(annotation=Annotated[parsed_type, argument]))
    return parameters


def _get_parsed_type(option_type: Any) -> Any:
    """Return the type that tyro parses for `option_type`, or None if only Python can pass such a value."""
    is_union = get_origin(option_type) in (typing.Union, types.UnionType)
    members = get_args(option_type) if is_union else (option_type,)
    parsed_types = [_PARSED_TYPES.get(member, member) for member in members if get_origin(member) is not PythonOnly]
    if parsed_types in ([], [types.NoneType]):
        return None
    return functools.reduce(operator.or_, parsed_types)


def _expand_wildcards(arguments: Iterable[str]) -> list[str]:
    """Expand patterns as a POSIX shell does, for Windows' shells. An existing path or a pattern with no match stays."""
    expanded = []
    for argument in arguments:
        matches = [] if os.path.lexists(argument) else sorted(glob.glob(argument))
        expanded += matches or [argument]
    return expanded


def _pop_options(options_type: type, values: dict[str, Any]) -> Any:
    """Remove the fields of `options_type` from the parsed `values`, and return them as an instance."""
    fields = {}
    for option, _ in list_options(options_type):
        if option.name in values:
            value = values.pop(option.name)
            convert = _CONVERTERS.get(option.annotation)
            fields[option.name] = convert(value) if convert else value
    return options_type(**fields)
