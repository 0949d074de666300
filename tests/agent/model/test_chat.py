import pytest
from sandbox_first_agent.core.conversation import call_output, message
from sandbox_first_agent.core.images import Image
from support.model_apis import ChatModel, chunk, respond, stream
from support.scripted import call, failure


def piece(arguments, name=None, **fields):
    return chunk(tool_calls=[{"function": {"name": name, "arguments": arguments}, **fields}])


@pytest.mark.parametrize(
    "pieces",
    [
        [piece('{"n"', "A", index=0, id="a"), piece("{}", "B", index=1, id="b"), piece(": 1}", index=0)],
        [piece('{"n"', "A", id="a"), piece(": 1}"), piece("{}", "B", id="b")],
        [piece({"n": 1}, "A", index=0, id="a"), piece("{}", "B", index=0, id="b")],
        [
            piece('{"n"', "A", index=0, id="a"),
            piece(": 1}", "A", index=0, id="a"),
            piece("{}", "B", index=1, id="b"),
        ],
    ],
    ids=["interleaved", "not numbered", "all numbered 0", "id and name repeated"],
)
def test_parallel_calls_are_put_together(env, pieces):
    reply = respond(ChatModel(env, stream(*pieces, chunk("stop"))))
    assert reply.items == [call("A", n=1) | {"call_id": "a"}, call("B") | {"call_id": "b"}]


def test_reasoning_goes_back_in_the_fields_that_it_came_in(env):
    detail, extra = {"type": "reasoning.text", "index": 0}, {"google": {"thought_signature": "signed"}}
    thinking = [chunk(reasoning=text, reasoning_details=[detail | {"text": text}]) for text in "ab"]
    signature = chunk(reasoning_details=[detail | {"signature": "signed"}])
    model = ChatModel(
        env, stream(*thinking, signature, piece("{}", "A", id="a", extra_content=extra), chunk("stop"))
    )
    respond(model, *respond(model).items, call_output("a", ""))
    sent = model.requests[1]["messages"][2]
    assert sent["reasoning"] == "ab" and "reasoning_content" not in sent
    assert sent["reasoning_details"] == [detail | {"text": "ab", "signature": "signed"}]
    assert sent["tool_calls"][0]["extra_content"] == extra


def test_images_follow_the_last_tool_message_and_roles_can_alternate(env):
    model = ChatModel(env, failure(500, "conversation roles must alternate"))
    outputs = call_output("a", "text", [Image("image/png", "AAAA")]), call_output("b", "text")
    respond(model, *(call("Glob") | {"call_id": name} for name in "ab"), *outputs, message("user", "next"))
    first, second = (request["messages"] for request in model.requests)
    assert ["".join(each["role"][0] for each in sent) for sent in (first, second)] == ["suattu", "suattau"]
    assert {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}} in first[-1]["content"]


def test_an_answer_that_is_cut_short_says_so(env):
    reply = respond(ChatModel(env, stream(chunk(content="half"), chunk("length"))))
    assert (reply.text(), reply.cut_short) == ("half", "length")


def test_a_reply_that_ends_in_an_error_is_tried_again(env):
    model = ChatModel(env, stream(chunk(content="half"), chunk("insufficient_system_resource")))
    assert respond(model).text() == "done" and len(model.requests) == 2
