import json

from sandbox_first_agent.agent import Agent
from sandbox_first_agent.core.conversation import Conversation, message, text_of
from sandbox_first_agent.core.events import Retrying, TextDelta, Unattended
from sandbox_first_agent.core.images import Image
from sandbox_first_agent.core.interrupt import Interrupted
from support.env import put
from support.scripted import ScriptedModel, call, failure

from sandbox import Policy
from sandbox.runtime.run_config import RunConfig


def test_a_block_ends_the_task_and_is_on_record_also_in_a_subagent(env, agent):
    put(env.home / ".claude/agents/helper.md", "---\nname: helper\ndescription: Helps.\n---\nHelp.")
    delegate = call("Agent", subagent_type="helper", prompt="help")
    model = agent(delegate, failure(400, "bio_policy"), status=1)
    last = [event for event in env.events() if event["type"] == "model"][-1]
    assert len(model.requests) == 2 and "bio_policy" in model.stderr
    assert (last["blocked"], last["agent"]) == (True, "helper") and "bio_policy" in last["error"]


def test_a_rejected_image_is_not_sent_again(env, agent):
    model = agent()
    conversation = Conversation.load(run := env.events()[0]["run"])
    conversation.add([message("user", "a picture", [Image("image/png", "BAD0")])])
    conversation.save_as(run)
    agent(failure(400, "invalid image"), call("Glob", pattern="*"), model=model, flags=["--resume", run])
    assert ["BAD0" in json.dumps(request) for request in model.requests[1:]] == [True, False, False]
    assert "going on without an image" in model.stderr


def test_what_the_user_has_seen_of_an_interrupted_reply_stays_in_the_history(env, monkeypatch):
    def respond(request, interrupt, show):
        for event in (TextDelta("lost"), Retrying("", 1, 0), TextDelta("first, "), TextDelta("second")):
            show(event)
        raise Interrupted

    policy = Policy(agent={"base_url": ScriptedModel(env).url, "model": "scripted"})
    agent = env.cleanup.enter_context(Agent(RunConfig(policy, env.work), Unattended()))
    monkeypatch.setattr(agent.model, "respond", respond)
    assert agent.send("list them").status == "interrupted"
    assert text_of(agent.conversation.items[-1]) == "first, second\n[interrupted]"
