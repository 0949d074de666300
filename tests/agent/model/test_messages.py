import pytest
from sandbox_first_agent.core.conversation import call_output, message
from sandbox_first_agent.core.images import Image
from sandbox_first_agent.model import ModelRequest, messages
from sandbox_first_agent.model.protocol import ModelOptions
from support.model_apis import TOOL, MessagesModel, respond, stream, thought
from support.scripted import call, failure, said

CACHED = {"cache_control": {"type": "ephemeral"}}


def test_thinking_goes_back_whole_and_in_order_and_the_ends_are_cached(env):
    redacted = {"type": "redacted_thinking", "data": "opaque"}
    model = MessagesModel(env, [thought("a plan"), redacted, " ", call("Glob") | {"call_id": "a"}])
    respond(model, *respond(model).items, call_output("a", "", [Image("image/png", "AAAA")]))
    task, reply, result = (turn["content"] for turn in model.requests[1]["messages"])
    assert reply == [
        {"type": "thinking", "thinking": "a plan", "signature": "signed a plan"},
        redacted,
        {"type": "tool_use", "id": "a", "name": "Glob", "input": {}},
    ]
    source = {"type": "base64", "media_type": "image/png", "data": "AAAA"}
    assert result[0]["content"] == [{"type": "image", "source": source}]
    assert all(CACHED.items() <= blocks[-1].items() for blocks in (model.requests[1]["system"], task, result))


def test_blank_messages_and_odd_arguments_do_not_spoil_the_history(env):
    odd = call("Glob") | {"call_id": "a", "arguments": '{"n": NaN, "text": "\\ud83d"}'}
    reply = respond(MessagesModel(env), said(""), message("user", " "), odd, call_output("a", ""))
    assert reply.text() == "done"


@pytest.mark.parametrize(
    ("effort", "thinking", "sent"),
    [
        (None, None, None),
        ("none", "disabled", None),
        ("minimal", "adaptive", "low"),
        ("max", "adaptive", "max"),
    ],
)
def test_the_effort_is_mapped(env, effort, thinking, sent):
    respond(model := MessagesModel(env), reasoning_effort=effort)
    [request] = model.requests
    assert request.get("thinking", {}).get("type") == thinking
    assert request.get("output_config", {}).get("effort") == sent


def test_an_older_model_gets_a_budget(env):
    model = MessagesModel(env, failure(400, "adaptive thinking is not supported on this model"))
    respond(model, reasoning_effort="high")
    assert 1024 <= model.requests[1]["thinking"]["budget_tokens"] < model.requests[1]["max_tokens"]


def test_alternatives_at_the_top_of_a_schema_become_properties():
    tool = TOOL | {"parameters": {"anyOf": [{"properties": {name: {}}, "required": [name]} for name in "ab"]}}
    request = ModelRequest("text", [message("user", "text")], [tool], may_call_tools=False)
    body = messages.body(request, ModelOptions("m", None, False, 100, frozenset()))
    assert body["tools"][0]["input_schema"] == {"type": "object", "properties": {"a": {}, "b": {}}}
    assert body["tool_choice"] == {"type": "none"}


def test_an_answer_that_is_cut_short_says_so(env):
    model = MessagesModel(env, stream({"type": "message_delta", "delta": {"stop_reason": "max_tokens"}}))
    assert respond(model).cut_short == "max_tokens"
