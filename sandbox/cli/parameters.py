"""Declares a command's parameters without importing typer, which would be an eighth of a cold start.

`commands.py` hands them to typer. `parse_plain` reads the usual command line without it, and leaves the rest to it:
help, every mistake, and forms such as `-qC.`.
"""

import inspect
from collections.abc import Callable, Collection, Iterable
from functools import cache
from typing import Any, NamedTuple, get_args


class Option:
    """It takes the arguments of `typer.Option`."""

    def __init__(self, *flags: str, **settings: Any) -> None:
        self.flags, self.settings = flags, settings


class Argument(Option):
    """It takes the arguments of `typer.Argument`."""


class Invocation(NamedTuple):
    """What a parameter of this type is given."""

    job_control: Any  # A fork server's worker has its own.
    values: dict[str, Any]  # Of all other parameters.
    typed: Collection[str]  # The names of those that are on the command line.


def declaration(parameter: inspect.Parameter) -> tuple[Any, object]:
    """Its type, and its `Option` or `Argument` if it has one."""
    annotation = parameter.annotation
    return (
        (annotation.__origin__, annotation.__metadata__[0])
        if hasattr(annotation, "__metadata__")
        else (annotation, None)
    )


class _Syntax(NamedTuple):
    defaults: dict[str, Any]
    switches: dict[str, tuple[str, bool]]
    with_value: dict[str, tuple[str, bool]]  # Each flag's parameter, and whether that is a list.
    rest: str | None  # The parameter that takes the words after the options.


@cache
def _syntax(command: Callable[..., int]) -> _Syntax:
    syntax = _Syntax({}, {}, {}, None)
    for name, parameter in inspect.signature(command).parameters.items():
        kind, declared = declaration(parameter)
        if isinstance(declared, Argument):
            syntax = syntax._replace(rest=name)
        elif isinstance(declared, Option):
            syntax.defaults[name], kinds = parameter.default, get_args(kind) or (kind,)
            for flag in declared.flags or [f"--{name.replace('_', '-')}"]:
                if bool in kinds:
                    syntax.switches.update(zip(flag.split("/"), ((name, True), (name, False)), strict=False))
                else:
                    syntax.with_value[flag] = name, list[str] in kinds
    return syntax


def parse_plain(command: Callable[..., int], words: list[str], job_control: object) -> Invocation | None:
    """For a command whose options are switches or take text, and end at its first other word."""
    syntax, typed, at = _syntax(command), dict[str, Any](), 0
    while at < len(words) and (word := words[at]).startswith("-"):
        at += 1
        flag, equals, value = word.partition("=") if word.startswith("--") else (word, "", "")
        if word == "--":
            break
        if word in syntax.switches:
            typed.update([syntax.switches[word]])
        elif flag in syntax.with_value and (equals or at < len(words)):
            value, at = (value, at) if equals else (words[at], at + 1)
            name, is_list = syntax.with_value[flag]
            typed[name] = [*typed.get(name, ()), value] if is_list else value
        else:
            return None
    if bool(words[at:]) != bool(syntax.rest):
        return None
    if syntax.rest:
        typed[syntax.rest] = words[at:]
    return Invocation(job_control, syntax.defaults | typed, set(typed))


def with_signature[T](
    wrapper: Callable[..., T], command: Callable[..., T], parameters: Iterable[inspect.Parameter]
) -> Callable[..., T]:
    """Make the parser see `wrapper` as `command` with these parameters, which it passes by name."""
    parameters = [parameter.replace(kind=parameter.KEYWORD_ONLY) for parameter in parameters]
    wrapper.__doc__, wrapper.__module__ = command.__doc__, command.__module__
    wrapper.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    wrapper.__dict__["__signature__"] = inspect.Signature(parameters)
    return wrapper
