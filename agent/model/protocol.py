"""What the loop asks of a model, and what the client asks of the adapter for one API."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from ..core.budget import Usage
from ..core.conversation import Item, text_of
from ..core.events import Notice, ReasoningDelta, Retrying, TextDelta
from ..core.interrupt import Interrupt

Show = Callable[[TextDelta | ReasoningDelta | Retrying | Notice], None]


class ModelError(Exception):
    usage = Usage()  # What the failed call cost, if the server says.
    history: list[Item] | None = None  # As in a Reply.


class ContextFull(ModelError):
    pass


class PolicyBlock(ModelError):
    """The provider or the model has refused. The request is never sent again."""


@dataclass(frozen=True)
class ModelRequest:
    instructions: str
    items: list[Item]
    tools: Sequence[Mapping[str, Any]] = ()  # Each has a name, a description and parameters.
    may_call_tools: bool = True


@dataclass(frozen=True)
class Reply:
    items: list[Item]
    usage: Usage
    cut_short: str | None = None  # Why the model was stopped, if it was.
    refusal: str | None = None
    history: list[Item] | None = None  # Replaces the request's items, if the server rejected a part of them.

    def text(self, *, commentary: bool = False) -> str:
        """The answer. Commentary is what the model says of its progress."""
        messages = (item for item in self.items if item["type"] == "message")
        wanted = (item for item in messages if commentary or item.get("phase") != "commentary")
        return "\n\n".join(map(text_of, wanted)).strip()


class Model(Protocol):
    """`name` may be changed between calls. `context_window` shrinks if the server names a smaller one."""

    api: str
    url: str
    name: str
    context_window: int

    def respond(self, request: ModelRequest, interrupt: Interrupt, show: Show) -> Reply:
        """Raises ModelError or Interrupted."""


@dataclass(frozen=True)
class ModelOptions:
    name: str
    effort: str | None
    wants_summary: bool  # Whether to ask for the reasoning in readable form.
    max_tokens: int  # For an API that requires a limit.
    lacking: frozenset[str]  # The features in errors.toml that the server has rejected.


class Adapter(Protocol):
    """A module that translates between the stored items and one API. It does no I/O."""

    TITLE: str
    PATH: str

    def body(self, request: ModelRequest, options: ModelOptions) -> dict[str, Any]: ...

    def read_reply(self, events: Iterable[Any], show: Show) -> Reply | None:
        """None if the stream ends before the reply does. Raises ServerError for an error event."""
