"""Fills in the references to variables and keys that a profile's tables may have."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from sandbox.filesystem import program_formats
from sandbox.filesystem.program_formats import Tree
from sandbox.policy.program_tables import Program

_REFERENCE = re.compile(r"\$\{(\w+)(?::\+([^}]*)|: (-\d+))?\}")


def expand(template: str, variables: Mapping[str, str]) -> str | None:
    """None if it names a variable that is unset. `${NAME:+TEXT}` and `${NAME: -20}` mean what they do in bash."""
    if not all(variables.get(name) for name, *_ in _REFERENCE.findall(template)):
        return None
    return _REFERENCE.sub(lambda found: found[2] or variables[found[1]][int(found[3] or 0) :], template)


def expand_tree(tree: Mapping[str, Any], variables: Mapping[str, str]) -> Tree:
    """Without each key whose value names a variable that is unset."""

    def fill(value: object) -> object:
        if isinstance(value, Mapping):
            return {key: fill(inner) for key, inner in value.items()}
        if isinstance(value, list):
            return list(map(fill, value))
        return expand(value, variables) if isinstance(value, str) else value

    def is_complete(value: object) -> bool:
        return all(expand(text, variables) is not None for _, text in program_formats.leaves(value))

    return {key: fill(value) for key, value in tree.items() if is_complete(value)}


def moving_variables(program: Program) -> Iterator[tuple[str, str]]:
    """Each path in home with a variable that names it."""
    for usual, templates in program.moved.items():
        found = filter(None, map(_REFERENCE.fullmatch, templates))
        yield from ((usual, each[1]) for each in found if re.fullmatch(r"~[\w./-]+", usual))


def variables_in(tree: Tree, keys: Mapping[str, str]) -> Iterator[tuple[str, str]]:
    """In a key, `{name}` stands for the value of that other key."""
    texts = {".".join(key): value for key, value in program_formats.leaves(tree)}
    for template, name in keys.items():
        key = re.sub(r"\{(.+?)\}", lambda found: texts.get(found[1], "\0"), template)
        if name == "*":
            prefix = f"{key}." if key else ""
            yield from ((each.removeprefix(prefix), texts[each]) for each in texts if each.startswith(prefix))
        elif key in texts:
            yield name, texts[key]
