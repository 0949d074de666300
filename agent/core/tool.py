"""The tool interface. A tool first declares what a call would do, and runs only if that is permitted."""

import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Annotated, Any, ClassVar, Literal, Protocol, TypeVar

from pydantic import BaseModel, ConfigDict, ValidationError
from pydantic.json_schema import SkipJsonSchema

from sandbox.util.pathnames import within

from .environment import Environment
from .images import Image
from .interrupt import Interrupt

# read      changes nothing. It is allowed by default, and runs concurrently with other reads.
# internal  changes only the agent's own state. It is allowed by default, and runs alone and in order.
# edit      changes `paths`.
# execute   runs code in a sandbox.
# fetch     gets a page from `host`.
# search    sends a query out and changes nothing.
# external  may act outside any sandbox.
Effect = Literal["read", "internal", "edit", "execute", "fetch", "search", "external"]


class ToolError(Exception):
    """A call cannot be carried out. The message goes back to the model."""


class Refused(ToolError):
    """A rule, a hook or the user has refused the call."""


@dataclass(frozen=True)
class Intent:
    """What a call would do. Permission rules are evaluated against this."""

    effect: Effect
    summary: str  # For the user and the audit log.
    paths: tuple[str, ...] = ()  # Absolute.
    command: str | None = None
    host: str | None = None
    port: int | None = None
    subject: str | None = None  # What a specifier matches for other tools, as in Agent(explorer).
    other_subjects: tuple[str, ...] = ()  # Its other spellings, which a restriction matches too.
    preview: Callable[[], str] | None = None  # Returns a diff to show with a question.
    # The arguments for a hook to read, if not the model's own: the same whichever spelling the call used.
    arguments: Mapping[str, Any] | None = field(default=None, compare=False)


@dataclass(frozen=True)
class ToolOutput:
    text: str
    ok: bool = True
    changed: tuple[str, ...] = ()
    diff: str = ""
    images: tuple[Image, ...] = ()
    # What Claude Code gives a hook as this tool's `tool_response`, as JSON values.
    response: object = None
    # The call waited for something that has not happened yet, so repeating it is no sign of a stuck model.
    waited: bool = False


class Denials(Protocol):
    """For a tool that comes upon files or pages which its call did not name."""

    def denies_reading(self, path: str) -> bool: ...

    def url_refusal(self, host: str, port: int, path: str, extra_rules: Sequence[str]) -> str | None: ...


@dataclass(frozen=True)
class ToolContext:
    """What a tool is given for one call."""

    call: str
    turn: int
    agent: str | None
    env: Environment
    interrupt: Interrupt
    file_hashes: dict[str, str]  # Each file's hash when this conversation last read or wrote it.
    max_output: int  # How many characters of output the model is shown.
    # Checks a further step, such as a redirect. Raises Refused, or returns that step's network rules.
    authorise: Callable[[Intent], tuple[str, ...]] = field(repr=False)
    denials: Denials = field(repr=False)
    show_output: Callable[[str], None] = field(repr=False)  # Shows the user a command's output as it comes.
    network_rules: tuple[str, ...] = ()  # Extra allow rules for the proxy, for this call only.

    def absolute_path(self, path: str) -> str:
        """The absolute form of a path that the model wrote. Use it only inside the sandbox."""
        if not path or "\0" in path:
            raise ToolError("the path is empty or holds a NUL character")
        if path == "~" or path.startswith("~/"):
            path = self.env.home + path[1:]
        path = "/" + os.path.normpath(os.path.join(self.env.cwd, path)).lstrip("/")
        # Permission rules name the host's paths, wherever commands find the workspace.
        inside = self.env.to_guest_path(self.env.workspace)
        return self.env.workspace + path[len(inside) :] if within(path, inside) else path

    def display_path(self, path: str) -> str:
        return os.path.relpath(path, self.env.cwd) if within(path, self.env.workspace) else path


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
        """Validate the arguments and describe what they would do, with no side effects."""

    def run(self, arguments: Mapping[str, Any], context: ToolContext) -> ToolOutput: ...


_T = TypeVar("_T")
Unlisted = Annotated[_T, SkipJsonSchema()]  # An argument that is accepted, but costs no tokens in the schema.


class Arguments(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)
    # Groups of names for one argument. The first of each is the one in the schema.
    synonyms: ClassVar[tuple[tuple[str, ...], ...]] = ()

    def for_hooks(self) -> dict[str, Any]:
        """The given values, as validated, under each of their names. Otherwise a spelling could evade a hook."""
        given = self.model_dump(mode="json", by_alias=True, exclude_unset=True)
        return given | {
            name: given[names[0]] for names in self.synonyms if names[0] in given for name in names
        }


class TypedTool[A: Arguments](ABC):
    """A tool whose arguments are a pydantic model, from which its schema is made."""

    name: str
    description: str
    arguments_model: type[A]

    @abstractmethod
    def plan(self, arguments: A, context: ToolContext) -> Intent: ...

    @abstractmethod
    def act(self, arguments: A, context: ToolContext) -> ToolOutput: ...

    @property
    def parameters(self) -> Mapping[str, Any]:
        schema = self.arguments_model.model_json_schema()
        properties = {name: _simplify_schema(value) for name, value in schema["properties"].items()}
        definitions = {"$defs": schema["$defs"]} if "$defs" in schema else {}
        return {
            "type": "object",
            "properties": properties,
            "required": schema.get("required", []),
        } | definitions

    def intent(self, arguments: Mapping[str, Any], context: ToolContext) -> Intent:
        planned = self.plan(valid := self._validate(arguments), context)
        return replace(planned, arguments={**arguments, **valid.for_hooks(), **(planned.arguments or {})})

    def run(self, arguments: Mapping[str, Any], context: ToolContext) -> ToolOutput:
        return self.act(self._validate(arguments), context)

    def _validate(self, arguments: Mapping[str, Any]) -> A:
        given = {key: value for key, value in arguments.items() if value is not None}
        for group in self.arguments_model.synonyms:
            values = {name: given.pop(name) for name in group if name in given}
            if len(set(map(str, values.values()))) > 1:
                raise ToolError(f"bad arguments ({' and '.join(values)} mean the same, but differ)")
            if values:
                given[group[0]] = values.popitem()[1]
        try:
            return self.arguments_model.model_validate(given)
        except ValidationError as error:
            problems = "; ".join(
                f"{'.'.join(map(str, problem['loc']))}: {problem['msg']}" for problem in error.errors()[:5]
            )
            names = ", ".join(self.parameters["properties"]) or "no arguments"
            raise ToolError(f"bad arguments ({problems}). {self.name} takes: {names}") from None


def _simplify_schema(schema: dict[str, Any]) -> dict[str, Any]:
    """Drop keywords that only cost tokens, and unions with null, which small servers cannot read."""
    options = [option for option in schema.get("anyOf", ()) if option != {"type": "null"}]
    if len(options) == 1:
        schema = options[0] | {key: value for key, value in schema.items() if key != "anyOf"}
    return {key: value for key, value in schema.items() if key not in _OMITTED_KEYWORDS}


_OMITTED_KEYWORDS = ("title", "default", "minimum", "exclusiveMinimum", "maximum", "minLength", "maxLength")


def truncate(text: str, limit: int) -> str:
    """Cut `text` to about `limit` characters. The head and the tail are kept, where errors and totals are."""
    if len(text) <= limit:
        return text
    half = limit // 2
    return f"{text[:half]}\n[... {len(text) - 2 * half:,} characters cut ...]\n{text[len(text) - half :]}"
