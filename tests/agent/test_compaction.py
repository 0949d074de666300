import json
from types import SimpleNamespace

import pytest
from sandbox_first_agent import compaction
from sandbox_first_agent.core.budget import Usage
from sandbox_first_agent.core.conversation import Conversation, call_output
from sandbox_first_agent.core.images import Image
from sandbox_first_agent.model import ContextFull, Reply
from support.model_apis import SERVERS
from support.scripted import call, failure, said


def test_a_long_conversation_is_compacted(agent):
    def step(_, request):
        if request.get("tool_choice") == "none":
            return "the summary"
        return (
            "done"
            if "the summary" in json.dumps(request)
            else call("Bash", command=f"seq 900 -{len(request['input'])} 1; seq 900")
        )

    model = agent(*[step] * 20, config="agent.context_window = 6000")
    last = json.dumps(model.requests[-1]["input"])
    assert "the task" in last and "<permissions>" in last and model.outputs == []


@pytest.mark.parametrize("api", SERVERS)
def test_an_overflow_leads_to_a_summary(env, agent, api):
    full = failure(400, "The engine prompt length 40000 exceeds the max_model_len 32768.")
    model = SERVERS[api](env, call("Glob", pattern="*"), full, "the summary")
    agent(model=model, flags=[*model.flags, "--in-place"])
    assert "none" in str(model.requests[2]["tool_choice"]) and "the summary" in json.dumps(model.requests[3])


def test_an_image_counts_the_same_whatever_its_size_and_stays_out_of_a_summary():
    def summarise(items):
        asked.append(json.dumps(items))
        if len(asked) == 1:
            raise ContextFull
        return Reply([], Usage())

    conversation, asked = Conversation(""), []
    conversation.add([call_output("a", "a picture", [Image("image/png", "A" * 3_000_000)])])
    assert 1000 < compaction.estimate_tokens(conversation) < 3000
    compaction.compact(conversation, SimpleNamespace(context_window=8000), summarise)
    assert "a picture" in asked[1] and "AAAA" not in asked[1] + json.dumps(conversation.items)


def test_a_summary_that_was_cut_short_is_followed_by_the_end_of_the_history():
    conversation = Conversation("")
    conversation.add([call_output("a", "the latest result")])
    reply = Reply([said("The task is to")], Usage(), cut_short="max_output_tokens")
    compaction.compact(conversation, SimpleNamespace(context_window=8000), lambda _: reply)
    assert "The task is to\\nresult: the latest result" in json.dumps(conversation.items)
