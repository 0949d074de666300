"""Replaces the history by a summary when it is about to outgrow the model's context window."""

import json
from collections.abc import Callable

from . import prompt
from .core.conversation import Conversation, Item, message, text_of
from .core.tool import truncate
from .model import ContextFull, Model, ModelError, Reply

THRESHOLD = 0.8  # Of the context window. The rest is room for the summary.
_BYTES_PER_TOKEN = 3  # A low estimate, which suits code and JSON.
REQUEST = (
    "Your context is nearly full and will be replaced by what you write now. Call no tools. Summarise for yourself: "
    "the task and its constraints, what is done, what you learnt (with exact paths, names and errors), "
    "and what is left."
)


def estimate_tokens(conversation: Conversation) -> int:
    """The next request's tokens: the server's last count, and a guess for what was added since."""
    tokens, size = conversation.state.get("measured", (0, 0))
    return int(tokens + (conversation.size - size) // _BYTES_PER_TOKEN)


def is_due(conversation: Conversation, window: int) -> bool:
    """Never before the model has replied, since there would be nothing to summarise."""
    return (
        conversation.state.get("measured", (0, 0))[1] > 0
        and estimate_tokens(conversation) > THRESHOLD * window
    )


def compact(
    conversation: Conversation, model: Model, call_model: Callable[[list[Item]], Reply], focus: str = ""
) -> None:
    history = conversation.items
    while True:
        try:
            reply = call_model([*history, message("user", f"{REQUEST} {focus}".strip())])
            break
        except ContextFull:
            shorter = _shortened(history)
            if len(json.dumps(shorter)) > 0.95 * len(json.dumps(history)):
                raise
            history = shorter
    summary = reply.text()
    # A small model may call a tool instead of summarising, or run out of room. The history's end is then added.
    if reply.cut_short or not summary:
        summary = "\n".join(filter(None, (summary, *map(_as_text, history[-8:]))))
    if not summary:
        raise ModelError("the model gave no summary, so the conversation is left as it was")
    window = model.context_window
    prompts = truncate("\n\n".join(conversation.state.get("prompts", ())), window // 2)
    note = (
        f"Earlier work was cut to save room. Go on from this summary of it:\n{truncate(summary, window // 2)}"
    )
    opening = prompt.messages(conversation.state.get("told", {}), opening=True)
    skills = [truncate(text, window) for text in conversation.state.get("skills", {}).values()]
    kept = [message("user", text) for text in (prompts, *skills, note)]
    conversation.replace_history([*opening, *kept], measured=(0, 0))


def _shortened(history: list[Item]) -> list[Item]:
    """The same history as one text of half the length, without its middle."""
    text = "\n".join(filter(None, map(_as_text, history)))
    return [message("user", truncate(text, max(1000, len(text) // 2)))]


def _as_text(item: Item) -> str:
    if item["type"] == "function_call":
        return f"called {item['name']} with {item['arguments']}"
    if item["type"] == "function_call_output":
        return f"result: {text_of(item)}"
    return f"{item.get('role')}: {text_of(item)}" if item["type"] == "message" else ""
