import pytest
from sandbox_first_agent import model as model_module
from support.scripted import KEY, failure

from sandbox import Policy, SandboxError


def test_transient_failures_are_retried_and_others_explained(agent, monkeypatch):
    def drop(handler, _):
        handler.begin_chunks({"Content-Type": "text/event-stream"})
        handler.chunk(b'data: {"type": "response.output_text.delta", "delta": "void"}\n\n')
        handler.close_connection = True

    monkeypatch.setattr(model_module, "FIRST_DELAY", 0.01)
    model = agent(failure(429, **{"Retry-After": "0"}), failure(503), drop)
    assert (model.stdout, len(model.requests)) == ("done\n", 4)
    assert "no Responses API" in agent(failure(404, "page not found"), status=1).stderr
    model = agent(failure(401, f"bad key {KEY}"), status=1)
    assert "OPENAI_API_KEY" in model.stderr and KEY not in model.stderr and len(model.requests) == 1


def test_a_key_with_a_line_break_is_refused_without_being_shown():
    agent_settings = Policy().agent
    assert model_module.endpoint(agent_settings, {"OPENAI_API_KEY": f"{KEY}\n"}) == model_module.OPENAI_URL
    with pytest.raises(SandboxError, match="line break") as refusal:
        model_module.endpoint(agent_settings, {"OPENAI_API_KEY": f"{KEY}\nX-Header: 1"})
    assert KEY not in str(refusal.value)
