import json

import pytest
from sandbox_first_agent.core.conversation import call_output, message
from sandbox_first_agent.core.events import Notice, Retrying
from sandbox_first_agent.core.images import Image
from sandbox_first_agent.core.interrupt import Interrupt, Interrupted
from sandbox_first_agent.model import ContextFull, ModelError, PolicyBlock
from sandbox_first_agent.model import client as client_module
from support.env import put
from support.model_apis import SERVERS, ChatModel, MessagesModel, chunk, respond, stream, thought
from support.scripted import KEY, ScriptedModel, call, failure, said

every_api = pytest.mark.parametrize("api", SERVERS)


def picture(data, number=0):
    made = call("Glob") | {"call_id": f"call{number}"}
    return made, call_output(made["call_id"], "a picture", [Image("image/png", data)])


def failed(code, text="no"):
    return stream({"type": "response.failed", "response": {"error": {"code": code, "message": text}}})


def ended(**response):
    return stream({"type": "response.completed", "response": response})


def stopped(**delta):
    return stream({"type": "message_delta", "delta": delta})


class Waits(Interrupt):
    def __init__(self):
        super().__init__()
        self.seconds = []

    def sleep(self, seconds):
        self.seconds += [round(seconds)] if seconds else []


@every_api
def test_a_task_runs_alike_over_each_api(env, agent, api):
    put(env.work / "a", "first")
    put(env.work / "b", "second")
    model = SERVERS[api](
        env, [thought("a plan"), "Looking.", *(call("Read", file_path=name) for name in "ab")]
    )
    agent(model=model, flags=[*model.flags, "--in-place", "--json"])
    events = [json.loads(line) for line in model.stdout.splitlines()]
    streamed = {
        kind: "".join(event["text"] for event in events if event["type"] == f"{kind}_delta")
        for kind in ("text", "reasoning")
    }
    assert streamed == {"text": "Looking.done", "reasoning": "" if api == "responses" else "a plan"}
    tokens = sum(len(request["body"]) // 4 for request in model.origin.requests)
    wanted = {"answer": "done", "turns": 2, "input_tokens": tokens, "cached_tokens": 128, "output_tokens": 10}
    assert wanted.items() <= events[-1].items()
    assert all(
        text in json.dumps(model.requests[1]) for text in ("a plan", "Looking.", "\\tfirst", "\\tsecond")
    )
    assert len({request.get("prompt_cache_key") for request in model.requests}) == 1


def test_transient_failures_are_retried_and_others_explained(agent, monkeypatch):
    def drop(handler, _):
        handler.begin_chunks({"Content-Type": "text/event-stream"})
        handler.chunk(b'data: {"type": "response.output_text.delta", "delta": "void"}\n\n')
        handler.close_connection = True

    monkeypatch.setattr(client_module, "FIRST_DELAY", 0.01)
    model = agent(failure(429, **{"Retry-After": "0"}), failure(503), drop)
    assert (model.stdout, len(model.requests)) == ("done\n", 4)
    assert "no Responses API" in agent(failure(404, "page not found"), status=1).stderr
    model = agent(failure(401, f"bad key {KEY}"), status=1)
    assert "OPENAI_API_KEY" in model.stderr and KEY not in model.stderr and len(model.requests) == 1


@pytest.mark.parametrize(
    ("api", "step"),
    [
        ("responses", failed("misalignment_policy_violation")),
        ("responses", stream({"type": "error", "code": "bio_policy", "message": "no"})),
        (
            "responses",
            ended(output=[call("Glob"), said("") | {"content": [{"type": "refusal", "refusal": "no"}]}]),
        ),
        ("responses", ended(status="incomplete", incomplete_details={"reason": "content_filter"})),
        ("chat", stream(chunk(content="half"), chunk("content_filter"))),
        ("chat", stream(chunk(refusal="no"), chunk("stop"))),
        ("chat", failure(500, "blocked by the content management policy")),
        ("anthropic", stopped(stop_reason="refusal", stop_details={"category": "cyber"})),
    ],
)
def test_a_block_or_a_refusal_is_final(env, api, step):
    model = SERVERS[api](env, step)
    with pytest.raises(PolicyBlock):
        respond(model, *picture("AAAA"))
    assert len(model.requests) == 1


@pytest.mark.parametrize(
    ("api", "step", "seconds"),
    [
        ("responses", failed("rate_limit_exceeded", "Please try again in 1m25.2s."), 85),
        ("chat", stream({"error": {"code": 429, "message": "Retry after 7 seconds"}}), 7),
        ("anthropic", failure(429, **{"Retry-After": "120"}), 120),
        ("anthropic", stream({"type": "error", "error": {"type": "overloaded_error", "message": "no"}}), 0),
        *((api, stream(), 0) for api in SERVERS),
    ],
)
def test_the_wait_that_a_server_names_is_kept(env, api, step, seconds, monkeypatch):
    monkeypatch.setattr(client_module, "FIRST_DELAY", 0.01)
    assert respond(SERVERS[api](env, step), interrupt=(waits := Waits())).text() == "done"
    assert waits.seconds == [seconds]


@pytest.mark.parametrize(
    ("api", "step", "words"),
    [
        ("responses", failure(429, **{"Retry-After": "3600"}), "a wait of 3,600 s"),
        ("responses", failed("insufficient_quota"), "out of credit"),
        ("responses", failed("invalid_tool"), "invalid_tool"),
        ("responses", failure(404, "Not Found"), "--api chat"),
        ("responses", failure(404, "no such model"), "--model"),
        ("chat", failure(404, "This model is only supported in v1/responses"), "--api responses"),
        ("chat", lambda handler, _: handler.reply(b"<html>"), "--api responses"),
        ("chat", stream({"choices": [3]}), "does not answer as"),
        ("anthropic", failure(405), "--api chat"),
        ("anthropic", failure(500, **{"x-should-retry": "false"}), "500"),
        ("anthropic", stopped(stop_reason="model_context_window_exceeded"), "context_window"),
    ],
)
def test_an_error_that_will_not_pass_is_explained_at_once(env, api, step, words):
    model = SERVERS[api](env, step)
    with pytest.raises(ModelError, match=words):
        respond(model)
    assert len(model.requests) == 1


@every_api
def test_an_interrupt_does_not_wait_for_the_server(env, api):
    def hang(handler, _):
        handler.begin_chunks({"Content-Type": "text/event-stream"})
        interrupt.set()
        handler.rfile.read(1)

    interrupt = Interrupt()
    with pytest.raises(Interrupted):
        respond(SERVERS[api](env, hang), interrupt=interrupt)


@pytest.mark.parametrize(
    ("api", "error", "gone"),
    [
        ("responses", "Unknown parameter: 'prompt_cache_key'.", "prompt_cache_key"),
        ("responses", "Encrypted content is not supported with this model.", "include"),
        ("responses", "Your organization must be verified to generate reasoning summaries.", "summary"),
        ("chat", "property 'stream_options' is unsupported", "stream_options"),
        ("anthropic", "system.0.cache_control: Extra inputs are not permitted", "cache_control"),
        ("anthropic", "adaptive thinking is not supported on this model", "adaptive"),
        ("anthropic", "This model does not support the effort parameter.", "output_config"),
        ("anthropic", "max_tokens: 25600 > 8192, which is the maximum allowed", "25600"),
        (
            "anthropic",
            "'max_tokens' is too large: 25600. This model's maximum context length is 9000",
            "25600",
        ),
    ],
)
def test_what_a_server_rejects_is_left_out_once(env, api, error, gone):
    model = SERVERS[api](env, *[failure(400, error)] * 9)
    with pytest.raises(ModelError):
        respond(model, reasoning_effort="high")
    assert [gone in json.dumps(request) for request in model.requests] == [True, False]


@every_api
@pytest.mark.parametrize("error", [(500, "image input is not supported"), (400, "no"), (413, "too large")])
def test_a_rejected_image_is_replaced_by_a_note_and_earlier_ones_stay(env, api, error):
    model, shown = SERVERS[api](env, failure(*error)), []
    reply = respond(model, *picture("GOOD"), *picture("BAD0", 1), show=shown.append)
    assert "BAD0" in json.dumps(model.requests[0]) and len(model.requests) == 2
    for kept in map(json.dumps, (model.requests[1], reply.history)):
        assert "GOOD" in kept and "BAD0" not in kept and "An image is left out" in kept
    assert [type(event) for event in shown if isinstance(event, Notice | Retrying)] == [Retrying, Notice]


def test_an_image_is_kept_if_it_was_not_the_cause_and_dropped_if_it_was_blocked(env):
    with pytest.raises(ModelError) as other:
        respond(ChatModel(env, *[failure(400)] * 2), *picture("AAAA"))
    with pytest.raises(PolicyBlock) as block:
        respond(ScriptedModel(env, failed("image_content_policy_violation")), *picture("AAAA"))
    assert other.value.history is None and "An image is left out" in str(block.value.history)


def test_reasoning_that_the_server_no_longer_accepts_is_left_out(env):
    model = MessagesModel(
        env, [thought("a plan"), "first"], failure(400, "Invalid `signature` in `thinking` block")
    )
    reply = respond(model, *respond(model).items, message("user", "next"))
    assert ["a plan" in json.dumps(each) for each in (*model.requests[1:], reply.history)] == [
        True,
        False,
        False,
    ]


def test_a_prompt_that_is_too_long_is_left_to_compaction(env):
    model = MessagesModel(env, failure(400, "prompt is too long: 40000 tokens > 32768 maximum"))
    with pytest.raises(ContextFull):
        respond(model, *picture("AAAA"))
    assert len(model.requests) == 1


def test_with_too_many_images_the_earlier_ones_go(env):
    model = ChatModel(env, failure(400, "At most 1 image(s) may be provided in one request."))
    respond(model, *picture("SEEN"), *picture("NEW0", 1))
    assert [data in json.dumps(model.requests[1]) for data in ("SEEN", "NEW0")] == [False, True]
