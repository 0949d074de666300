"""Notices a command that was given to `sandbox run`, as it would be to `uv run`, and spells out the `exec` for it.

It is only a suggestion: `sandbox run -- find bugs` is a task, and scripts may rely on that.
"""

import shlex
import shutil
from collections.abc import Iterable
from typing import Any

from sandbox.util.text import say

# Many programs are verbs too, as in `make the tests pass`.
_PROSE = frozenset(
    "a an the this that these those it its my our me why what how and of to for in with is are sure please".split()
)
_PROJECT_PROGRAMS = ".venv/bin:node_modules/.bin"


def suggest(arguments: list[str], exec_parameters: Iterable[Any]) -> str | None:
    """`arguments` follow `run`. There is none if they read as a task, or start with an option of the agent's."""
    takes_value = {
        name: not parameter.is_flag
        for parameter in exec_parameters
        if parameter.param_type_name == "option"
        for name in (*parameter.opts, *parameter.secondary_opts)
    }
    at = 0
    while at < len(arguments) and (word := arguments[at]).startswith("-") and word != "--":
        if (name := word.partition("=")[0] if word.startswith("--") else word[:2]) not in takes_value:
            return None
        at += 2 if takes_value[name] and name == word else 1
    has_separator = arguments[at : at + 1] == ["--"]
    options, words = arguments[:at], arguments[at + has_separator :]
    if not words or words[0] == "-" or len(words[0].split()) != 1:
        return None
    on_path = shutil.which(words[0])
    program = words[0] if on_path else shutil.which(words[0], path=_PROJECT_PROGRAMS)
    signs_of_a_command = (bool(program), has_separator, _PROSE.isdisjoint(words))
    if sum(signs_of_a_command) < 2:
        return None
    return shlex.join(["sandbox", "exec", *options, "--", program or words[0], *words[1:]])


def notify(arguments: list[str], exec_parameters: Iterable[Any]) -> None:
    if line := suggest(arguments, exec_parameters):
        say(f"`run` gives a task to the agent; if you meant to run a command: {line}")
