from sandbox_first_agent.core.conversation import call_output, message
from sandbox_first_agent.core.events import ReasoningDelta
from sandbox_first_agent.core.images import Image
from support.model_apis import respond, stream
from support.scripted import ScriptedModel, call, failure, said


def test_commentary_is_sent_back_but_is_not_the_answer(agent):
    comment = said("Looking.") | {"phase": "commentary"}
    model = agent(comment, [comment, said("42") | {"phase": "final_answer"}])
    assert model.stdout == "42\n" and comment in model.requests[1]["input"]


def test_reasoning_is_streamed(env):
    kinds = ("reasoning_summary_text", "reasoning_text")
    deltas = [{"type": f"response.{kind}.delta", "delta": kind} for kind in kinds]
    model, shown = ScriptedModel(env, stream(*deltas, {"type": "response.completed", "response": {}})), []
    respond(model, show=shown.append, reasoning_effort="low")
    assert shown == list(map(ReasoningDelta, kinds))
    assert model.requests[0]["reasoning"] == {"effort": "low", "summary": "auto"}


def test_a_template_that_takes_one_system_message_gets_one_from_then_on(agent):
    model = agent(failure(500, "System message must be at the beginning."), call("Glob", pattern="*"))
    _, *later = model.requests
    assert [[item["role"] for item in each["input"] if "role" in item] for each in later] == [["user"]] * 2
    assert all("<permissions>" in each["instructions"] for each in later)


def test_an_image_moves_to_a_user_message_if_an_output_cannot_hold_it(env):
    model = ScriptedModel(env, failure(400, "Output of tool call should be 'Input text'"))
    image = [Image("image/png", "AAAA")]
    assert respond(model, call("Glob") | {"call_id": "a"}, call_output("a", "text", image)).history is None
    output, moved = model.requests[1]["input"][-2:]
    assert output["output"] == "text" and moved["content"][1:] == message("user", "", image)["content"][1:]
