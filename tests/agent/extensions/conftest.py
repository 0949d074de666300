from types import SimpleNamespace

import pytest
from sandbox_first_agent.agent import Agent
from sandbox_first_agent.core.conversation import text_of
from sandbox_first_agent.core.events import Notice
from support.scripted import ScriptedModel

from sandbox import Policy
from sandbox.runtime.run_config import RunConfig


@pytest.fixture
def start_agent(env, request):
    """Starts an agent for several turns. `turn` returns the outcome, and the text that the turn added."""

    def start(**tables):
        model, notices = ScriptedModel(env), []
        interface = SimpleNamespace(
            show=lambda event: isinstance(event, Notice) and notices.append(event.text), ask=lambda _: None
        )
        policy = Policy(agent={"base_url": model.url, "model": "scripted"}, **tables)
        agent = Agent(RunConfig(policy, env.work, environ=env.environ), interface)
        request.addfinalizer(agent.close)

        def turn(text, *steps):
            model.steps += steps
            before = len(agent.conversation.items)
            outcome = agent.send(text)
            items = agent.conversation.items[before:]
            return outcome, "\n".join(text_of(item) or str(item.get("output", "")) for item in items)

        return SimpleNamespace(agent=agent, model=model, notices=notices, turn=turn)

    return start
