"""pydantic's errors, reworded for someone who is editing a config file."""

from collections.abc import Iterator, Sequence
from typing import get_args

from sandbox.policy.table import Table, ValidationError

_EXPECTED = {
    "tuple_type": 'it must be a list, as in ["a", "b"]',
    "dict_type": "it must be a table",
    "model_type": "it must be a table",
    "int_parsing": "it must be one whole number",
    "string_type": "it must be text, in quotes",
}


def describe(error: ValidationError, model: type[Table]) -> str:
    """One line for each of the first ten problems. An unknown key gets a spelling suggestion."""
    lines = []
    for problem in error.errors(include_url=False)[:10]:
        parts = [part for part in problem["loc"] if isinstance(part, str) and part != "[key]"]
        key = ".".join(parts)
        if problem["type"] == "extra_forbidden":
            lines.append(f"unknown key {key}{_suggestion(model, parts)}")
        else:
            message = _EXPECTED.get(problem["type"], problem["msg"].removeprefix("Value error, "))
            lines.append(f"{key}: {message}" if key else message)
    return "\n".join(lines)


def _suggestion(model: type[Table], parts: Sequence[str]) -> str:
    from difflib import get_close_matches

    *tables, name = parts
    current = model
    for table in tables:
        if table in current.model_fields:
            current = next(_models(current.model_fields[table].annotation), current)
    wanted = name.lower().replace("-", "_")
    if wanted not in current.model_fields:
        # Reversed, to prefer the sandbox's own tables to the agent's, which it inherits.
        for table, field in reversed(model.model_fields.items()):
            if any(wanted in inner.model_fields for inner in _models(field.annotation)):
                return f"; did you mean {table}.{wanted}?"
    if nearest := get_close_matches(wanted, current.model_fields, n=1, cutoff=0.5):
        return f"; did you mean {'.'.join([*tables, *nearest])}?"
    return f"; the keys there are {', '.join(current.model_fields)}"


def _models(annotation: object) -> Iterator[type[Table]]:
    if isinstance(annotation, type) and issubclass(annotation, Table):
        yield annotation
    for argument in get_args(annotation):
        yield from _models(argument)
