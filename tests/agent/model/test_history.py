import json

import pytest
from sandbox_first_agent.core.conversation import Conversation, call_output, message
from sandbox_first_agent.model import history
from support.env import put
from support.model_apis import SERVERS, ChatModel, MessagesModel, client, thought
from support.records import ROOT
from support.scripted import ScriptedModel, call


@pytest.mark.parametrize("api", ["chat", "anthropic"])
@pytest.mark.parametrize("sample", ["conversation-v1.jsonl", "conversation-v2.jsonl"])
def test_a_stored_conversation_resumes_under_the_other_apis(env, agent, api, sample):
    text = (ROOT / "tests/samples" / sample).read_text()
    header = json.loads(text.splitlines()[0])
    text += json.dumps({"add": [thought("a plan"), history.assistant_message("the end")]}) + "\n"
    run = header["run"]
    put(
        env.state / f"conversations/{run}/conversation.jsonl",
        text.replace(header["workspace"], str(env.work)),
    )
    put(env.state / f"runs/{run}.jsonl", "")
    model = SERVERS[api](env)
    [request] = agent(model=model, flags=["--resume", run, *model.flags]).requests
    assert "the end" in json.dumps(request) and "a plan" not in json.dumps(request)


def test_reasoning_goes_back_only_to_the_model_that_made_it(env, agent):
    first = ChatModel(
        env, [thought("first plan"), call("Glob", pattern="*") | {"call_id": "functions.Glob:0"}]
    )
    second, third = MessagesModel(env, [thought("second plan"), "done"]), ScriptedModel(env)
    agent(model=first, flags=first.flags)
    agent(model=second, flags=["--resume", "last", *second.flags])
    agent(model=second, flags=["--resume", "last"])
    agent(model=third, flags=["--resume", "last", "--api", "responses", *third.flags])
    assert "first plan" in str(first.requests) and "second plan" in str(second.requests)
    assert "first plan" not in str(second.requests) and " plan" not in str(third.requests[0]["input"])


def test_a_change_of_model_between_tasks_drops_the_reasoning_and_the_ids_bound_to_it(env):
    made = call("Glob") | {"call_id": "a"}
    conversation = Conversation("")
    conversation.add(
        [message("user", "text"), thought("a plan"), made | {"id": "fc_1"}, call_output("a", "")]
    )
    with client(ScriptedModel(env)) as model:
        history.hand_over(conversation, model)
        assert len(conversation.items) == 4
        model.name = "other"
        history.hand_over(conversation, model)
    assert conversation.items == [message("user", "text"), made, call_output("a", "")]
