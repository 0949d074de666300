"""A strict, stateless server of the Responses API, which replies from a script."""

import itertools
import json
import threading

from support.origins import Origin

KEY = "sk-fake-model-key-0123456789"
_numbers = itertools.count()


def call(tool, /, **arguments):
    return {"type": "function_call", "name": tool, "arguments": json.dumps(arguments)}


def said(text):
    return {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": text}]}


def failure(status, message="no", **headers):
    body = json.dumps({"error": {"message": message}}).encode()
    return lambda handler, _: handler.reply(body, status, {"Content-Type": "application/json", **headers})


def _validation_error(request):
    """Why the real API would reject this request, or None."""
    if request["store"] is not False or not request["stream"] or "previous_response_id" in request:
        return "this server keeps no state"
    if any(tool["type"] != "function" for tool in request.get("tools", ())):
        return "only function tools are known"
    unanswered = []
    for item in request["input"]:
        if item["type"] == "function_call":
            unanswered.append(item["call_id"])
            json.loads(item["arguments"])
        elif item["type"] == "function_call_output":
            if item["call_id"] not in unanswered:
                return "an output has no call"
            unanswered.remove(item["call_id"])
        elif item["type"] == "reasoning" and "encrypted_content" not in item:
            return "a reasoning item is not stored here"
    return "a call has no output" if unanswered else None


class ScriptedModel:
    """Each step is text, an item, a list of items, or a function of the handler and the request."""

    def __init__(self, env, *steps):
        self.env, self.steps, self.requests, self._lock = env, list(steps), [], threading.Lock()
        self.origin = Origin(env, tls=False)
        self.origin.routes["/v1/responses"] = self._serve
        self.url = f"http://127.0.0.1:{self.origin.port}/v1"
        self.flags = ["--base-url", self.url, "--model", "scripted"]
        env.environ["OPENAI_API_KEY"] = KEY

    def run(self, *flags, task="the task", **options):
        return self.env.cli("run", *self.env.flags, *self.flags, *flags, task, **options)

    @property
    def outputs(self):
        """The tools' outputs, as the last request has them."""
        return [
            item["output"] for item in self.requests[-1]["input"] if item["type"] == "function_call_output"
        ]

    def tools(self, number=0):
        return [tool["name"] for tool in self.requests[number].get("tools", ())]

    def _serve(self, handler):
        request = json.loads(handler.body)
        with self._lock:
            self.requests.append(request)
            if error := _validation_error(request):
                step = failure(400, error)
            else:
                step = self.steps.pop(0) if self.steps else "done"
        if callable(step) and (step := step(handler, request)) is None:
            return
        items = [
            said(item) if isinstance(item, str) else item
            for item in (step if isinstance(step, list) else [step])
        ]
        items = [{"call_id": f"call_{next(_numbers)}"} | item if "name" in item else item for item in items]
        usage = {
            "input_tokens": len(handler.body) // 4,
            "output_tokens": 5,
            "input_tokens_details": {"cached_tokens": 64},
        }
        texts = [part["text"] for item in items for part in item.get("content", ())]
        events = [
            {"type": "response.output_text.delta", "delta": text[start : start + 9]}
            for text in texts
            for start in range(0, len(text), 9)
        ]
        events.append(
            {
                "type": "response.completed",
                "response": {"status": "completed", "output": items, "usage": usage},
            }
        )
        stream = "".join(f"event: {event['type']}\ndata: {json.dumps(event)}\n\n" for event in events)
        handler.reply(stream.encode(), headers={"Content-Type": "text/event-stream"})
