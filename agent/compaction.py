"""Putting a summary in the place of a history that is about to outgrow the model's context."""

import json
from collections.abc import Callable

from . import prompt
from .core.conversation import Conversation, Item, message, text_of
from .core.tool import capped
from .model import ContextFull, ModelError, Reply

THRESHOLD = 0.8  # Of the context. The rest is room for the summary.
_BYTES_A_TOKEN = 3  # On the low side, as it is for code and JSON.
REQUEST = (
    "Your context is nearly full and will be replaced by what you write now. Call no tools. Summarise for yourself: "
    "the task and its constraints, what is done, what you learnt (with exact paths, names and errors), "
    "and what is left."
)


def estimate(conversation: Conversation) -> int:
    """The next request's tokens: the server's last count, and a guess for what was added since."""
    tokens, size = conversation.state.get("measured", (0, 0))
    return int(tokens + (conversation.size - size) // _BYTES_A_TOKEN)


def is_due(conversation: Conversation, window: int) -> bool:
    """Only after the model has spoken, since a summary of nothing would free nothing."""
    return conversation.state.get("measured", (0, 0))[1] > 0 and estimate(conversation) > THRESHOLD * window


def compact(
    conversation: Conversation, window: int, ask: Callable[[list[Item]], Reply], focus: str = ""
) -> None:
    history = conversation.items
    while True:
        try:
            reply = ask([*history, message("user", f"{REQUEST} {focus}".strip())])
            break
        except ContextFull:
            shorter = _shortened(history)
            if len(json.dumps(shorter)) > 0.95 * len(json.dumps(history)):
                raise
            history = shorter
    summary = "\n".join(text_of(item) for item in reply.items if item["type"] == "message").strip()
    # A small model may call a tool whatever it is told. The end of the history is then the best there is.
    summary = summary or "\n".join(filter(None, map(_transcribed, history[-8:])))
    if not summary:
        raise ModelError("the model gave no summary, so the conversation is left as it was")
    prompts = capped("\n\n".join(conversation.state.get("prompts", ())), window // 2)
    note = (
        f"Earlier work was cut to save room. Go on from this summary of it:\n{capped(summary, window // 2)}"
    )
    opening = prompt.messages(conversation.state.get("told", {}), opening=True)
    conversation.restart([*opening, message("user", prompts), message("user", note)], measured=(0, 0))


def _shortened(history: list[Item]) -> list[Item]:
    """The same history as one text of half the length, without its middle."""
    text = "\n".join(filter(None, map(_transcribed, history)))
    return [message("user", capped(text, max(1000, len(text) // 2)))]


def _transcribed(item: Item) -> str:
    if item["type"] == "function_call":
        return f"called {item['name']} with {item['arguments']}"
    if item["type"] == "function_call_output":
        return f"result: {item['output']}"
    return f"{item.get('role')}: {text_of(item)}" if item["type"] == "message" else ""
