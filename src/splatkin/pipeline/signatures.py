"""Derive a public function's signature, docstring and input protection from a dataclass in `pipeline.options`.

`splatkin --help` imports this module, so it must not import PyTorch or NumPy.
"""

import functools
import inspect
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Concatenate, get_args

from splatkin.errors import SplatkinError
from splatkin.io.inputs import protect_inputs
from splatkin.option_types import (
    PathLike,
)

type PythonOnly[T] = T
type OutputPath = PathLike
type Paths = PathLike | Sequence[PathLike]
type NameOrPath = PathLike  # A name such as "walk" takes precedence, so "./walk" must not be normalized.
type NamesOrPaths = NameOrPath | Sequence[NameOrPath] | None
type SeedOrPath = int | PathLike


@dataclass(frozen=True)
class Help:
    """The help text of an option. `python` is appended to it in the Python docstring only."""

    text: str
    python: str = ""


def list_options(options_type: Callable[..., Any]) -> list[tuple[inspect.Parameter, Help]]:
    """Return each field of the dataclass `options_type` as a parameter with a plain type, and its help text."""
    options = []
    for parameter in inspect.signature(options_type).parameters.values():
        value_type, option_help = get_args(parameter.annotation)
        options.append((parameter.replace(annotation=value_type), option_help))
    return options


def expand_options[**P, O, R](options_type: Callable[P, O]) -> Callable[[Callable[[O], R]], Callable[P, R]]:
    """Return a decorator that turns a function of one `options_type` into a function of that dataclass's fields."""

    def wrap_function(function: Callable[[O], R]) -> Callable[P, R]:
        @functools.wraps(function)
        def run_function(*args: P.args, **kwargs: P.kwargs) -> R:
            options = options_type(*args, **kwargs)
            with protect_inputs(_list_input_paths(options)):
                return function(options)

        _declare_options(run_function, function, options_type)
        return run_function

    return wrap_function


def expand_method_options[**P, O, S, R](
    options_type: Callable[P, O],
) -> Callable[[Callable[[S, O], R]], Callable[Concatenate[S, P], R]]:
    """Return the decorator of `expand_options` for a method, which takes `self` before its options."""

    def wrap_method(method: Callable[[S, O], R]) -> Callable[Concatenate[S, P], R]:
        @functools.wraps(method)
        def run_method(self: S, /, *args: P.args, **kwargs: P.kwargs) -> R:
            options = options_type(*args, **kwargs)
            with protect_inputs(_list_input_paths(options)):
                return method(self, options)

        _declare_options(run_method, method, options_type)
        return run_method

    return wrap_method


def _list_input_paths(options: object) -> list[Path]:
    """Return the values in `options` that may name an input file. Raise if an output path is empty."""
    paths = []
    for option, _ in list_options(type(options)):
        value = getattr(options, option.name)
        if OutputPath not in (option.annotation, *get_args(option.annotation)):
            items = value if isinstance(value, list | tuple) else [value]
            paths += [Path(item) for item in items if isinstance(item, str | os.PathLike)]
        elif value == "":
            raise SplatkinError(f"{option.name} is an empty path. Name a file, or use . for the current directory.")
    return paths


def _declare_options(wrapper: Any, function: Callable[..., Any], options_type: Callable[..., Any]) -> None:
    """Give `wrapper` the signature and docstring of `function`, with the options in place of its last parameter."""
    options = list_options(options_type)
    parameters = [parameter for parameter, _ in options]
    signature = inspect.signature(function)
    *leading_parameters, _ = signature.parameters.values()
    annotations = {parameter.name: parameter.annotation for parameter in parameters}
    arguments = [f"    {parameter.name}: {help.text} {help.python}".rstrip() for parameter, help in options]
    wrapper.__signature__ = signature.replace(parameters=[*leading_parameters, *parameters])
    wrapper.__annotations__ = annotations | {"return": signature.return_annotation}
    wrapper.__doc__ = "\n".join([inspect.getdoc(function) or "", "", "Args:", *arguments])
