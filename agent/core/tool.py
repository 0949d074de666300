"""What a tool is: it says what a call would do, and then, if that is permitted, does it."""

import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol

from pydantic import BaseModel, ConfigDict, ValidationError

from .environment import Environment
from .interrupt import Interrupt

# read: only looks, so it is free and runs beside others.     internal: free, but runs alone and in order.
# edit: changes `paths`.    execute: runs code in a sandbox.   fetch: gets a page from `host`.
# search: sends a query out and changes nothing.               external: may act outside any sandbox.
Effect = Literal["read", "internal", "edit", "execute", "fetch", "search", "external"]


class ToolError(Exception):
    """A call cannot be done. The message goes back to the model."""


class Refused(ToolError):
    """A rule, a hook or the user said no."""


@dataclass(frozen=True)
class Intent:
    """What a call would do, which is what the permissions judge."""

    effect: Effect
    summary: str  # For the user and the record.
    paths: tuple[str, ...] = ()  # Absolute.
    command: str | None = None
    host: str | None = None
    port: int | None = None
    subject: str | None = None  # What any other rule's specifier names, as in Agent(explorer).
    preview: Callable[[], str] | None = None  # Gives a diff to show with a question.


@dataclass(frozen=True)
class ToolOutput:
    text: str
    ok: bool = True
    changed: tuple[str, ...] = ()
    diff: str = ""


@dataclass(frozen=True)
class ToolContext:
    """One call's surroundings."""

    call: str
    turn: int
    agent: str | None
    env: Environment
    interrupt: Interrupt
    seen: dict[str, str]  # The hash of each file as this conversation last saw it.
    limit: int  # How many characters of output the model is shown.
    # Judges a further step, such as a redirect. It raises Refused, or gives what `opened` would hold.
    permit: Callable[[Intent], tuple[str, ...]] = field(repr=False)
    opened: tuple[str, ...] = ()  # Network rules that the verdict adds for this call alone.

    def path(self, written: str) -> str:
        """The absolute form of a path that the model wrote. It means something only inside the sandbox."""
        if not written or "\0" in written:
            raise ToolError("the path is empty or holds a NUL character")
        if written == "~" or written.startswith("~/"):
            written = self.env.home + written[1:]
        return "/" + os.path.normpath(os.path.join(self.env.workspace, written)).lstrip("/")

    def short(self, path: str) -> str:
        return "." if path == self.env.workspace else path.removeprefix(self.env.workspace + "/")


class Tool(Protocol):
    """Both methods may raise ToolError, and may be called from several threads."""

    @property
    def name(self) -> str: ...

    @property
    def description(self) -> str: ...

    @property
    def parameters(self) -> Mapping[str, Any]:
        """A JSON Schema of the arguments."""

    def intent(self, arguments: Mapping[str, Any], context: ToolContext) -> Intent:
        """Check the arguments and say what they would do, without doing any of it."""

    def run(self, arguments: Mapping[str, Any], context: ToolContext) -> ToolOutput: ...


class Arguments(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)


class TypedTool[A: Arguments](ABC):
    """A tool whose arguments are a pydantic model, from which its schema is made."""

    name: str
    description: str
    takes: type[A]

    @abstractmethod
    def plan(self, arguments: A, context: ToolContext) -> Intent: ...

    @abstractmethod
    def act(self, arguments: A, context: ToolContext) -> ToolOutput: ...

    @property
    def parameters(self) -> Mapping[str, Any]:
        schema = self.takes.model_json_schema()
        properties = {name: _brief(each) for name, each in schema["properties"].items()}
        definitions = {"$defs": schema["$defs"]} if "$defs" in schema else {}
        return {
            "type": "object",
            "properties": properties,
            "required": schema.get("required", []),
        } | definitions

    def intent(self, arguments: Mapping[str, Any], context: ToolContext) -> Intent:
        return self.plan(self._checked(arguments), context)

    def run(self, arguments: Mapping[str, Any], context: ToolContext) -> ToolOutput:
        return self.act(self._checked(arguments), context)

    def _checked(self, arguments: Mapping[str, Any]) -> A:
        try:
            return self.takes.model_validate(
                {key: value for key, value in arguments.items() if value is not None}
            )
        except ValidationError as error:
            problems = "; ".join(
                f"{'.'.join(map(str, each['loc']))}: {each['msg']}" for each in error.errors()[:5]
            )
            names = ", ".join(self.takes.model_fields) or "no arguments"
            raise ToolError(f"bad arguments ({problems}). {self.name} takes: {names}") from None


def _brief(schema: dict[str, Any]) -> dict[str, Any]:
    """Without what only costs tokens, and without the unions with null that small servers cannot read."""
    options = [option for option in schema.get("anyOf", ()) if option != {"type": "null"}]
    if len(options) == 1:
        schema = options[0] | {key: value for key, value in schema.items() if key != "anyOf"}
    return {key: value for key, value in schema.items() if key not in _UNSAID}


_UNSAID = ("title", "default", "minimum", "exclusiveMinimum", "maximum", "minLength", "maxLength")


def capped(text: str, limit: int) -> str:
    """At most about `limit` characters: the head and the tail, where errors and totals are."""
    if len(text) <= limit:
        return text
    half = limit // 2
    return f"{text[:half]}\n[... {len(text) - 2 * half:,} characters cut ...]\n{text[len(text) - half :]}"
