"""The part of pydantic's interface that the config's tables use, built directly on pydantic's compiled validator.

Importing pydantic itself would be two fifths of a cold start. So the commands that a fork server can run, warm or
cold, set `in_use` before they import the tables. The library and all other commands use pydantic.
A test compares the schemas and the results of the two.
"""

from collections.abc import Callable, Iterator, Mapping
from functools import cache
from math import isfinite
from types import NoneType, UnionType
from typing import Annotated, Any, ClassVar, Literal, Self, Union, get_args, get_origin

from sandbox.util.extension import pydantic_extension

in_use = False

type _Schema = dict[str, Any]
_REQUIRED: Any = object()
_SCALARS = {str: "str", int: "int", float: "float", bool: "bool", Any: "any"}
_CONFIG_KEYS = {"extra": "extra_fields_behavior", "serialize_by_alias": "serialize_by_alias"}


class AfterValidator:
    mode = "after"

    def __init__(self, function: Callable[[Any], Any], json_schema_input_type: object = None) -> None:
        self.function = function

    def around(self, schema: _Schema) -> _Schema:
        function = {"type": "no-info", "function": self.function}
        return {"type": f"function-{self.mode}", "function": function, "schema": schema}


class BeforeValidator(AfterValidator):
    mode = "before"


class WithJsonSchema:
    def __init__(self, json_schema: object) -> None:
        """Only pydantic makes JSON schemas."""

    def around(self, schema: _Schema) -> _Schema:
        return schema


def model_validator(*, mode: Literal["before", "after"]) -> type[AfterValidator]:
    return BeforeValidator if mode == "before" else AfterValidator


class Field:
    annotation: Any

    def __init__(
        self,
        default: Any = _REQUIRED,
        *,
        default_factory: Callable[[], Any] | None = None,
        alias: str | None = None,
        repr: bool = True,
        description: str = "",
        **bounds: float,
    ) -> None:
        self.default, self.default_factory = default, default_factory
        self.alias, self.repr, self.bounds = alias, repr, bounds

    def core_schema(self) -> _Schema:
        schema = _schema(self.annotation, self.bounds)
        if self.default_factory:
            schema = {"type": "default", "schema": schema, "default_factory": self.default_factory}
        elif self.default is not _REQUIRED:
            schema = {"type": "default", "schema": schema, "default": self.default}
        return {"type": "model-field", "schema": schema} | (
            {"validation_alias": self.alias} if self.alias else {}
        )

    def is_default(self, value: object) -> bool:
        return bool(value == (self.default_factory() if self.default_factory else self.default))


class BaseModel:
    """Always frozen."""

    __slots__ = ("__dict__", "__pydantic_extra__", "__pydantic_fields_set__", "__pydantic_private__")
    model_config: ClassVar[dict[str, Any]] = {}
    model_fields: ClassVar[dict[str, Field]] = {}
    model_validators: ClassVar[list[AfterValidator]] = []

    def __init_subclass__(cls) -> None:
        base: Any = cls.__base__
        cls.model_config, cls.model_fields = base.model_config | cls.model_config, dict(base.model_fields)
        own = [each for each in vars(cls).values() if isinstance(each, AfterValidator)]
        cls.model_validators = [*base.model_validators, *own]
        for name, annotation in cls.__annotations__.items():
            declared = vars(cls).get(name, _REQUIRED)
            cls.model_fields[name] = field = declared if isinstance(declared, Field) else Field(declared)
            field.annotation = annotation

    def __init__(self, /, **values: Any) -> None:
        _validator(type(self)).validate_python(values, self_instance=self)  # type: ignore[arg-type]

    @classmethod
    def model_validate(cls, given: object) -> Any:
        return _validator(cls).validate_python(given)  # type: ignore[arg-type]

    @property
    def model_fields_set(self) -> set[str]:
        names: set[str] = getattr(self, "__pydantic_fields_set__")  # noqa: B009
        return names

    def model_copy(self, *, update: Mapping[str, Any]) -> Self:
        copy = object.__new__(type(self))
        vars(copy).update(vars(self), **update)
        object.__setattr__(copy, "__pydantic_fields_set__", self.model_fields_set | update.keys())
        return copy

    def model_dump(
        self,
        *,
        include: Any = None,
        exclude: Any = (),
        mode: Literal["python", "json"] = "python",
        exclude_unset: bool = False,
        exclude_defaults: bool = False,
        exclude_none: bool = False,
    ) -> dict[str, Any]:
        def table(model: BaseModel, include: Any = None, exclude: Any = ()) -> dict[str, Any]:
            result = {}
            for name, value in model:
                field = model.model_fields[name]
                if not (
                    name in exclude
                    or (include is not None and name not in include)
                    or (exclude_unset and name not in model.model_fields_set)
                    or (exclude_none and value is None)
                    or (exclude_defaults and field.is_default(value))
                ):
                    inner = include[name] if isinstance(include, dict) else True
                    key = (model.model_config.get("serialize_by_alias") and field.alias) or name
                    result[key] = plain(value) if inner is True else table(value, inner)
            return result

        def plain(value: Any) -> Any:
            if isinstance(value, BaseModel):
                return table(value)
            if isinstance(value, dict):
                return {key: plain(item) for key, item in value.items()}
            if isinstance(value, tuple | list):
                return (list if mode == "json" else type(value))(map(plain, value))
            is_json = isinstance(value, str | int | NoneType) or (
                isinstance(value, float) and isfinite(value)
            )
            return (
                value
                if is_json or mode == "python"
                else pydantic_extension.to_jsonable_python(value, inf_nan_mode="null")
            )

        return table(self, include, exclude)

    def __iter__(self) -> Iterator[tuple[str, Any]]:
        return iter(vars(self).items())

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and vars(other) == vars(self)

    def __hash__(self) -> int:
        return hash(tuple(self))

    def __setattr__(self, name: str, value: object) -> None:
        raise AttributeError(f"{type(self).__name__} is frozen")


@cache
def _validator(model: Any) -> Any:
    return pydantic_extension.SchemaValidator(model_schema(model))


@cache
def model_schema(model: Any) -> _Schema:
    schema: _Schema = {
        "type": "model-fields",
        "fields": {name: field.core_schema() for name, field in model.model_fields.items()},
    }
    for each in model.model_validators:
        if each.mode == "before":
            schema = BeforeValidator(each.function.__get__(None, model)).around(schema)
    config = {
        key: model.model_config[name] for name, key in _CONFIG_KEYS.items() if name in model.model_config
    }
    schema = {"type": "model", "cls": model, "schema": schema, "config": config}
    if hasattr(model, "model_post_init"):
        schema["post_init"] = "model_post_init"
    for each in model.model_validators:
        if each.mode == "after":
            schema = each.around(schema)
    return schema


def _schema(annotation: Any, bounds: Mapping[str, float] = {}) -> _Schema:
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin is Annotated:
        schema = _schema(arguments[0], bounds)
        for marker in arguments[1:]:
            schema = marker.around(schema)
        return schema
    if origin in (Union, UnionType):
        choices = [_schema(each, bounds) for each in arguments if each is not NoneType]
        schema = choices[0] if len(choices) == 1 else {"type": "union", "choices": choices}
        return {"type": "nullable", "schema": schema} if NoneType in arguments else schema
    if origin is Literal:
        return {"type": "literal", "expected": list(arguments)}
    if origin is tuple:
        return {"type": "tuple", "items_schema": [_schema(arguments[0])], "variadic_item_index": 0, **bounds}
    if origin is dict:
        return {"type": "dict", "keys_schema": _schema(arguments[0]), "values_schema": _schema(arguments[1])}
    return {"type": _SCALARS[annotation], **bounds} if annotation in _SCALARS else model_schema(annotation)
