"""OpenAI's Responses API, whose items are the ones that a conversation stores."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from ..core.budget import Usage
from ..core.conversation import Item, parts_of
from ..core.events import ReasoningDelta, TextDelta
from . import history
from .errors import ServerError
from .protocol import ModelOptions, ModelRequest, Reply, Show

TITLE, PATH = "the Responses API", "/responses"


def body(request: ModelRequest, options: ModelOptions) -> dict[str, Any]:
    key = history.cache_key(request)
    if "images_in_outputs" in options.lacking:
        request = replace(request, items=history.images_after_outputs(request.items))
    if "any_order_of_roles" in options.lacking:
        request = history.one_system_message(replace(request, items=history.alternating(request.items)))
    reasoning = {"effort": options.effort} if options.effort else {}
    if options.wants_summary and "reasoning_summary" not in options.lacking:
        reasoning["summary"] = "auto"
    optional = {
        # Nothing is stored on the server, so reasoning must come back in a form that can be sent again.
        "include": ["reasoning.encrypted_content"],
        "prompt_cache_key": key,
        "reasoning": reasoning,
        # Left out, `strict` defaults to true at OpenAI, which makes every optional argument required.
        "tools": [{"type": "function", **tool, "strict": False} for tool in request.tools],
        "tool_choice": "none" if request.tools and not request.may_call_tools else None,
    }
    required = {"store": False, "instructions": request.instructions, "input": request.items}
    return required | {name: value for name, value in optional.items() if value}


def read_reply(events: Iterable[Any], show: Show) -> Reply | None:
    done: list[Item] = []
    final = None
    for event in events:
        match event.get("type"):
            case "response.output_text.delta":
                show(TextDelta(str(event["delta"])))
            case "response.reasoning_summary_text.delta" | "response.reasoning_text.delta":
                show(ReasoningDelta(str(event["delta"])))
            case "response.reasoning_summary_part.added" if event.get("summary_index"):
                show(ReasoningDelta("\n\n"))
            case "response.output_item.done":
                done.append(event["item"])
            case "error":
                raise ServerError(event | {"type": None})
            case "response.failed":
                raise ServerError(event["response"].get("error"))
            case "response.completed" | "response.incomplete":
                final = event["response"]
    if final is None:
        return None
    if final.get("error"):
        raise ServerError(final["error"])
    items = [
        {key: value for key, value in item.items() if value is not None}
        for item in final.get("output") or done
        if item["type"] in ("message", "reasoning", "function_call")
    ]
    usage = final.get("usage") or {}
    cached = (usage.get("input_tokens_details") or {}).get("cached_tokens")
    reason = (final.get("incomplete_details") or {}).get("reason") or "unknown"
    refusals = (
        str(part.get("refusal") or "refusal")
        for item in items
        for part in parts_of(item)
        if part.get("type") == "refusal"
    )
    return Reply(
        items,
        Usage.of(usage.get("input_tokens"), cached, usage.get("output_tokens")),
        reason if final.get("status") == "incomplete" else None,
        next(refusals, reason if reason == "content_filter" else None),
    )
