"""Anthropic's Messages API.

A thinking block is stored as a reasoning item, with its signature as `encrypted_content`. A redacted one has no text.
"""

import json
from collections.abc import Iterable, Iterator, Mapping
from itertools import groupby
from typing import Any

from ..core.budget import Usage
from ..core.conversation import Item, is_image, json_line, parts_of, text_of
from ..core.events import ReasoningDelta, TextDelta
from . import history
from .errors import ServerError
from .protocol import ModelOptions, ModelRequest, Reply, Show

TITLE, PATH = "the Messages API", "/v1/messages"
# For the models that take a budget and no effort: the share of max_tokens that thinking may use.
_BUDGET_SHARES = {"low": 0.1, "medium": 0.3, "high": 0.6, "xhigh": 0.7, "max": 0.8}
_MIN_BUDGET = 1024
_COMBINERS = ("allOf", "anyOf", "oneOf")
_DELTA_FIELDS = ("text", "thinking", "signature", "partial_json")


def body(request: ModelRequest, options: ModelOptions) -> dict[str, Any]:
    request = history.one_system_message(request)
    system: list[Item] = [{"type": "text", "text": request.instructions}]
    # A turn without content is an error, so the items that have none are left out first.
    blocks = [(history.is_from_model(item), block) for item in request.items for block in _blocks(item)]
    turns: list[Item] = [
        {"role": "assistant" if from_model else "user", "content": [block for _, block in run]}
        for from_model, run in groupby(blocks, lambda pair: pair[0])
    ]
    if "cache_control" not in options.lacking:
        # The cache is searched only 20 blocks back from a breakpoint, so the previous request's end gets one too.
        for content in (system, *[turn["content"] for turn in turns if turn["role"] == "user"][-2:]):
            content[-1]["cache_control"] = {"type": "ephemeral"}
    effort = "low" if options.effort == "minimal" else options.effort
    optional = {
        "thinking": _thinking(effort, options),
        "output_config": {"effort": effort} if effort not in (None, "none") else None,
        "tools": [
            {"name": tool["name"], "description": tool["description"], "input_schema": _schema(tool)}
            for tool in request.tools
        ],
        "tool_choice": {"type": "none"} if request.tools and not request.may_call_tools else None,
    }
    required = {"max_tokens": options.max_tokens, "system": system, "messages": turns}
    return required | {name: value for name, value in optional.items() if value}


def _thinking(effort: str | None, options: ModelOptions) -> Item | None:
    if effort == "none":
        return {"type": "disabled"}
    if "adaptive_thinking" not in options.lacking:
        return {"type": "adaptive", "display": "summarized"} if options.wants_summary else None
    if effort not in _BUDGET_SHARES or options.max_tokens <= _MIN_BUDGET:
        return None
    budget = max(_MIN_BUDGET, int(options.max_tokens * _BUDGET_SHARES[effort]))
    return {"type": "enabled", "budget_tokens": budget}


def _schema(tool: Mapping[str, Any]) -> Item:
    """The top must be a plain object, so alternatives there become optional properties."""
    schema, properties = tool["parameters"], Item()
    for branch in (*(branch for key in _COMBINERS for branch in schema.get(key, ())), schema):
        properties |= branch.get("properties") or {} if isinstance(branch, Mapping) else {}
    plain = {key: value for key, value in schema.items() if key not in _COMBINERS}
    return plain | {"type": "object", "properties": properties}


def _blocks(item: Item) -> list[Item]:
    match item["type"]:
        case "reasoning" if "content" in item:
            return [{"type": "thinking", "thinking": text_of(item), "signature": item["encrypted_content"]}]
        case "reasoning":
            return [{"type": "redacted_thinking", "data": item["encrypted_content"]}]
        case "function_call":
            # Escapes in the text may stand for what no request can carry: NaN, or half of a surrogate pair.
            arguments = json.loads(json_line(json.loads(item["arguments"])), parse_constant=str)
            return [{"type": "tool_use", "id": item["call_id"], "name": item["name"], "input": arguments}]
        case "function_call_output":
            content = item["output"] if isinstance(item["output"], str) else list(_content(item))
            return [{"type": "tool_result", "tool_use_id": item["call_id"], "content": content}]
    return list(_content(item))


def _content(item: Item) -> Iterator[Item]:
    for part in parts_of(item):
        if is_image(part):
            media_type, _, data = part["image_url"].removeprefix("data:").partition(";base64,")
            yield {"type": "image", "source": {"type": "base64", "media_type": media_type, "data": data}}
        elif (text := part.get("text") or part.get("refusal") or "").strip():  # A blank one is an error.
            yield {"type": "text", "text": text}


def read_reply(events: Iterable[Any], show: Show) -> Reply | None:
    blocks: dict[int, Item] = {}
    usage: Item = {}
    stop: Item = {}
    for event in events:
        match event.get("type"):
            case "message_start":
                usage |= event["message"].get("usage") or {}
            case "content_block_start":
                blocks[event["index"]] = dict(event["content_block"])
            case "content_block_delta":
                block, delta = blocks[event["index"]], event["delta"]
                for field in filter(delta.get, _DELTA_FIELDS):
                    block[field] = (block.get(field) or "") + delta[field]
                    if field in ("text", "thinking"):
                        show(TextDelta(delta[field]) if field == "text" else ReasoningDelta(delta[field]))
            case "message_delta":
                stop |= event["delta"]
                usage |= {name: count for name, count in (event.get("usage") or {}).items() if count}
    if not (reason := stop.get("stop_reason")):
        return None
    if reason == "model_context_window_exceeded":
        raise ServerError({"code": reason, "message": "the reply has filled the context window"})
    # Here `input_tokens` leaves out those that were read from the cache or written to it.
    fresh, written, read = (
        usage.get(f"{kind}input_tokens") or 0 for kind in ("", "cache_creation_", "cache_read_")
    )
    details = stop.get("stop_details") or {}
    why = ": ".join(filter(None, (reason, details.get("category"), details.get("explanation"))))
    return Reply(
        [item for block in blocks.values() if (item := _item(block))],
        Usage.of(fresh + written + read, read, usage.get("output_tokens")),
        None if reason in ("end_turn", "tool_use", "stop_sequence") else reason,
        why if reason == "refusal" else None,
    )


def _item(block: Item) -> Item | None:
    match block["type"]:
        case "text" if (block.get("text") or "").strip():
            return history.assistant_message(block["text"])
        case "thinking":
            content = [{"type": "reasoning_text", "text": block.get("thinking") or ""}]
            signature = block.get("signature") or ""
            return {"type": "reasoning", "summary": [], "content": content, "encrypted_content": signature}
        case "redacted_thinking":
            return {"type": "reasoning", "summary": [], "encrypted_content": block["data"]}
        case "tool_use":
            call = {"type": "function_call", "call_id": block.get("id"), "name": block["name"]}
            return call | {"arguments": block.get("partial_json") or json.dumps(block.get("input") or {})}
    return None
