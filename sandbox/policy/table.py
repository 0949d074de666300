"""The base class of the config tables, and the value types that they share."""

import re
from typing import TYPE_CHECKING, Annotated

from sandbox.policy import light_models, units
from sandbox.util.extension import pydantic_extension

if TYPE_CHECKING or not light_models.in_use:
    from pydantic import (
        AfterValidator,
        BaseModel,
        BeforeValidator,
        ConfigDict,
        Field,
        ValidationError,
        WithJsonSchema,
        model_validator,
    )
else:
    from sandbox.policy.light_models import (
        AfterValidator,
        BaseModel,
        BeforeValidator,
        Field,
        WithJsonSchema,
        model_validator,
    )

    ConfigDict, ValidationError = dict, pydantic_extension.ValidationError

__all__ = [
    "AfterValidator",
    "BeforeValidator",
    "ConfigDict",
    "Field",
    "ValidationError",
    "WithJsonSchema",
    "model_validator",
]


class Table(BaseModel):
    # Validators are built at first use, which keeps unused tables out of start-up.
    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True)


def _text(value: str) -> str:
    if "\0" in value:
        raise ValueError("it contains a NUL character")
    return value


def _path(value: object) -> object:
    text = value.__fspath__() if hasattr(value, "__fspath__") else value
    if isinstance(text, str) and not text.strip():
        raise ValueError("the path is empty")
    return text


def lower_case(value: object) -> object:
    return value.strip().lower() if isinstance(value, str) else value


def _variable(name: str) -> str:
    if not re.fullmatch(r"[^\s=\0]+", name.strip()):
        raise ValueError(f"{name!r} is not the name of an environment variable")
    return name.strip()


_NUMBER_OR_TEXT = WithJsonSchema({"type": ["number", "string"]})

Text = Annotated[str, AfterValidator(_text)]
PathText = Annotated[Text, BeforeValidator(_path)]
Variable = Annotated[str, AfterValidator(_variable)]
Seconds = Annotated[float, BeforeValidator(units.seconds), _NUMBER_OR_TEXT]
Size = Annotated[int, BeforeValidator(units.size), _NUMBER_OR_TEXT]
