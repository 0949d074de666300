"""Strict servers of Chat Completions and Anthropic's Messages. They take the steps of a ScriptedModel."""

import json
import re
from contextlib import closing

from sandbox_first_agent.core.conversation import message
from sandbox_first_agent.core.interrupt import Interrupt
from sandbox_first_agent.model import ModelClient, ModelRequest
from support.scripted import ScriptedModel, failure, said

from sandbox import Policy

TOOL = {"name": "Glob", "description": "Find files.", "parameters": {"type": "object", "properties": {}}}


def thought(text):
    return {"type": "reasoning", "id": "rs_1", "summary": [], "encrypted_content": text}


def stream(*events):
    """A step that sends these events as they are."""
    text = "".join(
        f"event: {event.get('type')}\n" * ("type" in event) + f"data: {json.dumps(event)}\n\n"
        for event in events
    )
    return lambda handler, _: handler.reply(text.encode(), headers={"Content-Type": "text/event-stream"})


def chunk(finish=None, **delta):
    return {"choices": [{"index": 0, "delta": delta, "finish_reason": finish}]}


def client(model, **settings):
    agent = Policy(agent={"api": getattr(model, "api", "responses"), "base_url": model.url} | settings).agent
    return closing(ModelClient(agent, model.env.environ, lambda *_: lambda _: None))


def respond(model, *items, show=lambda _: None, interrupt=None, **settings):
    """One call to the server `model`, with no sandbox."""
    request = ModelRequest("the instructions", [message("user", "the task"), *items], [TOOL])
    with client(model, **settings) as caller:
        return caller.respond(request, interrupt or Interrupt(), show)


def _pieces(text):
    return [text[start : start + 5] for start in range(0, len(text), 5)]


class _StrictModel(ScriptedModel):
    def __init__(self, env, *steps):
        super().__init__(env, *steps)
        self.origin.routes = {self.path: self._serve}
        self.origin.folder = env.work  # Other paths get 404.
        self.url = self.url.removesuffix("/v1" if self.api == "anthropic" else "")
        self.flags = ["--api", self.api, "--base-url", self.url, "--model", "scripted"]

    def _serve(self, handler):
        self.requests.append(request := json.loads(handler.body))
        error = next((f"unknown field {name}" for name in request.keys() - self.fields), None)
        if error := error or next(self._errors(request), None):
            return failure(400, error)(handler, request)
        step = self.steps.pop(0) if self.steps else "done"
        if callable(step) and (step := step(handler, request)) is None:
            return None
        items = step if isinstance(step, list) else [step]
        items = [said(item) if isinstance(item, str) else item for item in items]
        items = [{"call_id": f"id_{len(self.requests)}_{number}"} | item for number, item in enumerate(items)]
        return stream(*self._events(items, len(handler.body) // 4))(handler, request)


class ChatModel(_StrictModel):
    api, path = "chat", "/v1/chat/completions"
    fields = frozenset(
        "model stream stream_options messages tools tool_choice prompt_cache_key reasoning_effort".split()
    )

    def _errors(self, request):
        if not re.fullmatch(
            r"s(ua(t+a|t+(?=u|$))*)*u?", "".join(each["role"][0] for each in request["messages"])
        ):
            yield "the messages are out of order"
        unanswered = []
        for each in request["messages"]:
            if each["role"] == "tool":
                if each["tool_call_id"] not in unanswered or not isinstance(each["content"], str):
                    yield "a tool message must be text, and answer a call"
                unanswered.remove(each["tool_call_id"])
            elif unanswered:
                yield "a call has no answer"
            unanswered += [call["id"] for call in each.get("tool_calls", ())]
        if unanswered or any(tool.keys() != {"type", "function"} for tool in request.get("tools", ())):
            yield "a call has no answer, or a tool is malformed"

    def _events(self, items, tokens):
        calls = [item for item in items if "name" in item]
        for item in items:
            yield from (
                chunk(reasoning_content=piece) for piece in _pieces(item.get("encrypted_content", ""))
            )
            yield from (
                chunk(content=piece) for part in item.get("content", ()) for piece in _pieces(part["text"])
            )
        for index, call in enumerate(calls):
            yield chunk(
                tool_calls=[{"index": index, "id": call["call_id"], "function": {"name": call["name"]}}]
            )
        for index, call in enumerate(calls):
            for piece in _pieces(call["arguments"]):
                yield chunk(tool_calls=[{"index": index, "function": {"arguments": piece}}])
        yield chunk("tool_calls" if calls else "stop")
        usage = {
            "prompt_tokens": tokens,
            "completion_tokens": 5,
            "prompt_tokens_details": {"cached_tokens": 64},
        }
        yield {"choices": [], "usage": usage}


class MessagesModel(_StrictModel):
    api, path = "anthropic", "/v1/messages"
    fields = frozenset(
        "model stream max_tokens system messages tools tool_choice thinking output_config".split()
    )

    def _errors(self, request):
        if not re.fullmatch("(ua)*u", "".join(turn["role"][0] for turn in request["messages"])):
            yield "the turns are out of order"
        if "max_tokens" not in request or json.dumps(request).count('"cache_control"') > 4:
            yield "a limit is missing, or there are too many breakpoints"
        for schema in (tool["input_schema"] for tool in request.get("tools", ())):
            if schema["type"] != "object" or schema.keys() & {"oneOf", "anyOf", "allOf"}:
                yield "a schema must be a plain object"
        calls = []
        for blocks in (turn["content"] for turn in request["messages"]):
            results = [block["tool_use_id"] for block in blocks if block["type"] == "tool_result"]
            if sorted(results) != sorted(calls) or any(
                "tool_use_id" not in each for each in blocks[: len(calls)]
            ):
                yield "the results must come first, right after their calls"
            calls = [block["id"] for block in blocks if block["type"] == "tool_use"]
            if not all(re.fullmatch(r"[a-zA-Z0-9_-]+", call) for call in calls):
                yield "an id is malformed"
            for block in blocks:
                if not block.get("text", "x").strip() or not isinstance(block.get("input", {}), dict):
                    yield "a block is malformed"
                if block["type"] == "thinking" and block["signature"] != f"signed {block['thinking']}":
                    yield "a block is forged"

    def _events(self, items, tokens):
        usage = {
            "input_tokens": tokens - 74,
            "cache_read_input_tokens": 64,
            "cache_creation_input_tokens": 10,
        }
        yield {"type": "message_start", "message": {"usage": usage | {"output_tokens": 1}}}
        for index, item in enumerate(items):
            if "name" in item:
                block = {"type": "tool_use", "id": item["call_id"], "name": item["name"], "input": {}}
                deltas = [
                    {"type": "input_json_delta", "partial_json": each} for each in _pieces(item["arguments"])
                ]
            elif text := item.get("encrypted_content"):
                block = {"type": "thinking", "thinking": "", "signature": ""}
                deltas = [{"type": "thinking_delta", "thinking": piece} for piece in _pieces(text)]
                deltas.append({"type": "signature_delta", "signature": f"signed {text}"})
            elif item["type"] == "message":
                block = {"type": "text", "text": ""}
                deltas = [
                    {"type": "text_delta", "text": piece} for piece in _pieces(item["content"][0]["text"])
                ]
            else:
                block, deltas = {key: value for key, value in item.items() if key != "call_id"}, []
            yield {"type": "content_block_start", "index": index, "content_block": block}
            yield from ({"type": "content_block_delta", "index": index, "delta": delta} for delta in deltas)
            yield {"type": "content_block_stop", "index": index}
        reason = "tool_use" if any("name" in item for item in items) else "end_turn"
        usage = {"output_tokens": 5, "input_tokens": None}
        yield {"type": "message_delta", "delta": {"stop_reason": reason}, "usage": usage}
        yield {"type": "message_stop"}


SERVERS = {"responses": ScriptedModel, "chat": ChatModel, "anthropic": MessagesModel}
