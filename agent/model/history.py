"""Changes to the stored items, for servers that cannot take them as they are. None alters its argument."""

import hashlib
import json
import re
from dataclasses import replace
from itertools import groupby

from ..core.conversation import Conversation, Item, is_image, message, parts_of, text_of
from .protocol import Model, ModelRequest
from .server import without_credentials

_CALL_ID, _TOOL_NAME = re.compile(r"[a-zA-Z0-9_-]{1,40}"), re.compile(r"[a-zA-Z0-9_-]{1,64}")


def assistant_message(text: str) -> Item:
    return {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": text}]}


def is_from_model(item: Item) -> bool:
    return item["type"] in ("reasoning", "function_call") or item.get("role") == "assistant"


def hand_over(conversation: Conversation, model: Model) -> None:
    """Reasoning goes back only to the server and model that made it, and call ids must suit any API."""
    origin = [model.api, without_credentials(model.url), model.name]
    if conversation.state.get("model", ["responses", *origin[1:]]) != origin:
        items = [_portable(item) for item in without_reasoning(conversation.items)]
        if items != conversation.items:
            conversation.replace_history(items, measured=(0, 0))
    if conversation.state.get("model") != origin:
        conversation.set_state("model", origin)


def _portable(item: Item) -> Item:
    if "call_id" in item and not _CALL_ID.fullmatch(item["call_id"]):
        item = item | {"call_id": f"call_{_digest(item['call_id'])}"}
    return item | {"name": "unknown"} if "name" in item and not _TOOL_NAME.fullmatch(item["name"]) else item


def without_reasoning(items: list[Item]) -> list[Item]:
    """The items' ids go too: OpenAI rejects one whose reasoning item is missing."""
    kept = (item for item in items if item["type"] != "reasoning")
    return [{key: value for key, value in item.items() if key != "id"} for item in kept]


def without_images(items: list[Item]) -> list[Item]:
    """Replace the images that the model has not yet replied to by a note, or all if there are none such."""
    replied = _last_reply(items)
    start = replied if any(is_image(part) for item in items[replied:] for part in parts_of(item)) else 0
    return [*items[:start], *map(_without_images, items[start:])]


def without_seen_images(items: list[Item]) -> list[Item]:
    replied = _last_reply(items)
    return [*map(_without_images, items[:replied]), *items[replied:]]


def _last_reply(items: list[Item]) -> int:
    return max((index for index, item in enumerate(items) if is_from_model(item)), default=0)


def _without_images(item: Item) -> Item:
    if not any(map(is_image, parts_of(item))):
        return item
    text = f"{text_of(item)}\n[An image is left out here, because the server rejected it.]"
    return item | {"output": text} if "output" in item else message(item["role"], text)


def images_after_outputs(items: list[Item]) -> list[Item]:
    """Move the tools' images to user messages. These follow the last output, as nothing may come in between."""
    moved: list[Item] = []
    for are_outputs, run in groupby(items, lambda item: "output" in item):
        later = []
        for item in run:
            if are_outputs and (images := list(filter(is_image, parts_of(item)))):
                note = message("user", f"From the result of the call {item['call_id']}:")
                later.append(note | {"content": note["content"] + images})
                item = item | {"output": text_of(item)}
            moved.append(item)
        moved += later
    return moved


def one_system_message(request: ModelRequest) -> ModelRequest:
    """Join the developer's messages to the instructions, and each run of user messages into one."""
    system, items = [request.instructions], list[Item]()
    for item in request.items:
        if item.get("role") in ("developer", "system"):
            system.append(text_of(item))
        elif item.get("role") == "user" and items and items[-1].get("role") == "user":
            items[-1] = item | {"content": _joined(parts_of(items[-1]), parts_of(item))}
        else:
            items.append(item)
    return replace(request, instructions="\n\n".join(system), items=items)


def _joined(first: list[Item], second: list[Item]) -> list[Item]:
    if first and second and "text" in first[-1] and "text" in second[0]:
        return [*first[:-1], first[-1] | {"text": f"{first[-1]['text']}\n\n{second[0]['text']}"}, *second[1:]]
    return first + second


def alternating(items: list[Item]) -> list[Item]:
    """Some chat templates take a user message only after the assistant's, and not after a tool's output."""
    spaced: list[Item] = []
    for item in items:
        if item.get("role") == "user" and spaced and "output" in spaced[-1]:
            spaced.append(assistant_message("I have the results."))
        spaced.append(item)
    return spaced


def cache_key(request: ModelRequest) -> str:
    """The same for every request of a conversation, also after it is resumed, until it is compacted."""
    opening = next(groupby(request.items, is_from_model), (False, iter(())))[1]
    return _digest(json.dumps([request.instructions, *map(text_of, opening)]))


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:32]
