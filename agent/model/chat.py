"""OpenAI's Chat Completions API, with the fields in which other servers send reasoning.

Reasoning is stored in a reasoning item's `encrypted_content`, as JSON, and goes back in the fields that it came in.
"""

import json
from collections.abc import Iterable
from dataclasses import replace
from itertools import groupby
from typing import Any

from ..core.budget import Usage
from ..core.conversation import Item, is_image, parts_of, text_of
from ..core.events import ReasoningDelta, TextDelta
from . import history
from .errors import ServerError
from .protocol import ModelOptions, ModelRequest, Reply, Show

TITLE, PATH = "the Chat Completions API", "/chat/completions"
_REASONING_FIELDS = ("reasoning_content", "reasoning")
_CUT_SHORT, _FAILED = ("length", "model_length"), ("error", "abort", "insufficient_system_resource")


def body(request: ModelRequest, options: ModelOptions) -> dict[str, Any]:
    key, items = history.cache_key(request), history.images_after_outputs(request.items)
    if "any_order_of_roles" in options.lacking:
        items = history.alternating(items)
    request = history.one_system_message(replace(request, items=items))
    messages: list[Item] = [{"role": "system", "content": request.instructions}]
    for from_model, run in groupby(request.items, history.is_from_model):
        items = list(run)
        messages += [_assistant_message(items)] if from_model else map(_input_message, items)
    optional = {
        "stream_options": {"include_usage": True},
        "prompt_cache_key": key,
        "reasoning_effort": options.effort,
        "tools": [{"type": "function", "function": tool} for tool in request.tools],
        "tool_choice": "none" if request.tools and not request.may_call_tools else None,
    }
    return {"messages": messages} | {name: value for name, value in optional.items() if value}


def _input_message(item: Item) -> Item:
    if item["type"] == "function_call_output":
        return {"role": "tool", "tool_call_id": item["call_id"], "content": text_of(item)}
    parts = [
        {"type": "image_url", "image_url": {"url": part["image_url"]}}
        if is_image(part)
        else {"type": "text", "text": part["text"]}
        for part in parts_of(item)
    ]
    # Servers of text-only models may take only a string.
    return {"role": "user", "content": parts if any(map(is_image, parts_of(item))) else text_of(item)}


def _assistant_message(items: list[Item]) -> Item:
    text = "\n\n".join(text_of(item) for item in items if item["type"] == "message")
    fields: Item = {}
    calls: list[Item] = []
    for item in items:
        if item["type"] == "reasoning":
            fields = json.loads(item["encrypted_content"])
        elif item["type"] == "function_call":
            function = {"name": item["name"], "arguments": item["arguments"]}
            calls.append({"id": item["call_id"], "type": "function", "function": function})
    for call, extra in zip(calls, fields.pop("extra_content", ()), strict=False):
        call |= {"extra_content": extra} if extra else {}
    return {"role": "assistant", "content": text, **fields} | ({"tool_calls": calls} if calls else {})


def read_reply(events: Iterable[Any], show: Show) -> Reply | None:
    text, refusal, finish = "", "", None
    usage: Item = {}
    reasoning: Item = {}
    calls: list[Item] = []
    for event in events:
        usage = event.get("usage") or usage
        for choice in event.get("choices") or ():
            finish, delta = choice.get("finish_reason") or finish, choice.get("delta") or {}
            if finish in _FAILED:
                raise ServerError(choice.get("error") or {"message": f"the reply ended with {finish}"})
            # A server may send the same text in both fields.
            if field := next(filter(delta.get, _REASONING_FIELDS), None):
                reasoning[field] = reasoning.get(field, "") + delta[field]
                show(ReasoningDelta(delta[field]))
            for piece in delta.get("reasoning_details") or ():
                _add_detail(reasoning.setdefault("reasoning_details", []), piece)
            if piece := text_of(delta):
                text += piece
                show(TextDelta(piece))
            refusal += delta.get("refusal") or ""
            for piece in delta.get("tool_calls") or ():
                _add_to_call(calls, piece)
    if not finish:
        return None
    if any(extras := [call["extra_content"] for call in calls]):  # Gemini's thought signatures.
        reasoning["extra_content"] = extras
    items: list[Item] = []
    if reasoning:
        packed = json.dumps(reasoning, ensure_ascii=False)
        items.append({"type": "reasoning", "summary": [], "encrypted_content": packed})
    items += [history.assistant_message(text)] if text.strip() else []
    items += [
        {"type": "function_call", "call_id": call["id"], "name": call["name"], "arguments": call["arguments"]}
        for call in calls
    ]
    details = usage.get("prompt_tokens_details") or {}
    cached = details.get("cached_tokens") or usage.get("prompt_cache_hit_tokens")  # The second is DeepSeek's.
    return Reply(
        items,
        Usage.of(usage.get("prompt_tokens"), cached, usage.get("completion_tokens")),
        finish if finish in _CUT_SHORT else None,
        refusal or (finish if finish.startswith("content_filter") else None),
    )


def _add_to_call(calls: list[Item], piece: Item) -> None:
    """Some servers number no call, or give all the same number, so a new id also starts a new call."""
    index, call_id, function = piece.get("index"), piece.get("id"), piece.get("function") or {}
    call = next((call for call in reversed(calls) if index in (None, call["index"])), None)
    if not call or (function.get("name") and call_id and call["id"] not in (None, call_id)):
        call = {"index": index, "id": None, "name": "", "arguments": "", "extra_content": None}
        calls.append(call)
    call["id"], call["name"] = call["id"] or call_id, function.get("name") or call["name"]
    call["extra_content"] = piece.get("extra_content") or call["extra_content"]
    arguments = function.get("arguments") or ""
    call["arguments"] += arguments if isinstance(arguments, str) else json.dumps(arguments)


def _add_detail(details: list[Item], piece: Item) -> None:
    """OpenRouter streams a block of reasoning in pieces, and its signature holds only for the whole."""
    field = {"reasoning.text": "text", "reasoning.summary": "summary"}.get(piece.get("type", ""))
    if field and details and all(details[-1].get(key) == piece.get(key) for key in ("type", "index")):
        text = (details[-1].get(field) or "") + (piece.get(field) or "")
        details[-1] |= {key: value for key, value in piece.items() if value} | {field: text}
    else:
        details.append(dict(piece))
