"""A model server that speaks to other people's agents. It has each run one command, and then quotes the output."""

import json
import re
import ssl

from support.env import put
from support.origins import Origin, credentials
from support.records import ROOT

TASK_COMMAND = "echo made > made.txt; echo result-$((6*7))"
DONE = "All done"


class _Routes:
    def __init__(self, serve):
        self.serve = serve

    def __contains__(self, _):
        return True

    def __getitem__(self, _):
        return self.serve


class AgentModel(Origin):
    def __init__(self, env, *, command=TASK_COMMAND, **options):
        super().__init__(env, **options)
        self.command, self.more = command, {}
        self.routes = _Routes(self._serve)

    def stand_in_for(self, *names):
        """Answer to these names, as the user's config. It must listen on port 443, in a network of its own."""
        contexts = {name: ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER) for name in names}
        for name, context in contexts.items():
            context.load_cert_chain(*credentials(self.env, name))
        self.context.sni_callback = lambda socket, name, _: setattr(socket, "context", contexts[name])
        lines = "".join(f'resolve."{name}" = "127.0.0.1"\n' for name in names)
        put(
            self.env.home / ".config/sandbox/config.toml",
            f'[network]\nupstream_ca = "{self.network["upstream_ca"]}"\n{lines}',
        )

    @property
    def calls(self):
        return [each for each in self.requests if each["method"] == "POST" and _api(each["path"])]

    @property
    def keys(self):
        """What the calls were authorised with."""
        found = set()
        for call in self.calls:
            found |= {call["headers"].get(name) for name in ("authorization", "x-api-key", "x-goog-api-key")}
            found |= set(re.findall(r"[?&]key=([^&]+)", call["path"]))
        return {key.removeprefix("Bearer ") for key in found if key}

    def _serve(self, handler):
        if route := self.more.get(handler.path.partition("?")[0]):
            return _json(handler, route(handler))
        if handler.command != "POST" or not (api := _api(handler.path)):
            return handler.reply(b"{}", 426 if handler.headers.get("Upgrade") else 404)
        body = handler.body
        if handler.headers.get("Content-Encoding") == "zstd":
            import zstandard

            body = zstandard.ZstdDecompressor().decompressobj().decompress(body)
        request = json.loads(body)
        tools = [tool.get("function", tool).get("name") for tool in request.get("tools", ())]
        output = re.search(rb"result-\d+|bwrap: [\w ]+", body)
        return api(handler, request, self._step(tools, output and output[0].decode(), body))

    def _step(self, tools, output, body):
        """Text, or a tool's name and arguments."""
        if "bash" in tools:  # mini-swe-agent
            return "bash", {
                "command": "echo COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT" if output else self.command
            }
        if output:
            return f"{DONE}: {output}"
        if "Bash" in tools:
            return "Bash", {"command": self.command}
        if b"tools.exec_command(" in body:  # Codex, whose newer models call tools from JavaScript.
            return "exec", f"text(await tools.exec_command({json.dumps({'cmd': self.command})}))"
        if "exec_command" in tools:
            return "exec_command", {"cmd": self.command, "login": False}
        if b"*file listing*" in body:  # Aider, which takes whole files.
            return f"{DONE}\n\nmade.txt\n```\nmade\n```\n"
        return "a title"


def _api(path):
    names = {
        "/messages": _messages,
        "/responses": _responses,
        "/chat/completions": _chat,
        "enerateContent": _gemini,
    }
    return next((api for end, api in names.items() if path.partition("?")[0].endswith(end)), None)


def _json(handler, value):
    handler.reply(json.dumps(value).encode(), headers={"Content-Type": "application/json"})


def _stream(handler, events, end=""):
    lines = (f"event: {e.get('type')}\n" * ("type" in e) + f"data: {json.dumps(e)}\n\n" for e in events)
    handler.reply(("".join(lines) + end).encode(), headers={"Content-Type": "text/event-stream"})


def _call_id(handler):
    return f"call_{len(handler.server.requests)}"


def _messages(handler, request, step):
    message = {"id": _call_id(handler), "type": "message", "role": "assistant", "model": request["model"]}
    message |= {"usage": {"input_tokens": 5, "output_tokens": 5}, "content": [], "stop_sequence": None}
    if isinstance(step, str):
        block, delta = {"type": "text", "text": step}, {"type": "text_delta", "text": step}
        empty, stop = block | {"text": ""}, {"stop_reason": "end_turn"}
    else:
        block = {"type": "tool_use", "id": _call_id(handler), "name": step[0], "input": step[1]}
        delta = {"type": "input_json_delta", "partial_json": json.dumps(step[1])}
        empty, stop = block | {"input": {}}, {"stop_reason": "tool_use"}
    if not request.get("stream"):
        return _json(handler, message | stop | {"content": [block]})
    events = [
        {"type": "message_start", "message": message},
        {"type": "content_block_start", "index": 0, "content_block": empty},
        {"type": "content_block_delta", "index": 0, "delta": delta},
        {"type": "content_block_stop", "index": 0},
        {"type": "message_delta", "delta": stop, "usage": {"output_tokens": 5}},
        {"type": "message_stop"},
    ]
    return _stream(handler, events)


def _responses(handler, _, step):
    if isinstance(step, str):
        item = {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": step}]}
    elif isinstance(step[1], str):
        item = {"type": "custom_tool_call", "call_id": _call_id(handler), "name": step[0], "input": step[1]}
    else:
        item = {"type": "function_call", "call_id": _call_id(handler), "name": step[0]}
        item["arguments"] = json.dumps(step[1])
    events = [
        {"type": "response.created", "response": {"id": "r"}},
        {"type": "response.output_item.done", "item": item},
        {"type": "response.completed", "response": {"id": "r"}},
    ]
    _stream(handler, events)


def _chat(handler, request, step):
    message, reason = {"role": "assistant", "content": step}, "stop"
    if not isinstance(step, str):
        function = {"name": step[0], "arguments": json.dumps(step[1])}
        calls = [{"id": _call_id(handler), "type": "function", "function": function}]
        message, reason = {"role": "assistant", "content": "", "tool_calls": calls}, "tool_calls"
    reply = {"id": "r", "created": 1, "model": request["model"]}
    reply["usage"] = {"prompt_tokens": 5, "completion_tokens": 5, "total_tokens": 10}
    choice = {"index": 0, "finish_reason": reason}
    if request.get("stream"):
        return _stream(handler, [reply | {"choices": [choice | {"delta": message}]}], "data: [DONE]\n\n")
    return _json(handler, reply | {"object": "chat.completion", "choices": [choice | {"message": message}]})


def _gemini(handler, _, step):
    candidate = {"content": {"role": "model", "parts": [{"text": step}]}, "finishReason": "STOP"}
    usage = {"promptTokenCount": 5, "candidatesTokenCount": 5, "totalTokenCount": 10}
    reply = {"candidates": [candidate], "usageMetadata": usage}
    return _stream(handler, [reply]) if "alt=sse" in handler.path else _json(handler, reply)


def install_agents(env):
    """Put them on the PATH as their installers do."""
    (folder := env.home / ".local/bin").mkdir(parents=True, exist_ok=True)
    for name in ("claude", "codex", "aider", "mini"):
        (folder / name).symlink_to((ROOT / ".tools/agents/bin" / name).resolve(strict=True))
