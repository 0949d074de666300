"""LangChain's own suite for a sandbox backend, and a real deep agent with a scripted model."""

import asyncio
import tempfile
from pathlib import Path

import pytest
from deepagents import create_deep_agent
from langchain_core.language_models.fake_chat_models import GenericFakeChatModel
from langchain_core.messages import AIMessage
from langchain_tests.integration_tests import SandboxIntegrationTests
from support.env import SECRET, alive, put, wait_for
from support.origins import Origin

from sandbox import Policy, PolicyError
from sandbox.integrations.deepagents import SandboxBackend

_ABSOLUTE = "it expects relative paths, and deepagents needs absolute ones to apply its deny rules"
# These describe an older deepagents. `BaseSandbox` fails them whatever runs its commands.
OUTDATED = {
    "test_glob": _ABSOLUTE,
    "test_glob_basic_pattern": _ABSOLUTE,
    "test_glob_hidden_files_explicitly": _ABSOLUTE,
    "test_glob_with_character_class": _ABSOLUTE,
    "test_glob_with_question_mark": _ABSOLUTE,
    "test_glob_with_directories": "deepagents' glob finds only files",
    "test_write_existing_file_fails": "deepagents tells the model that write_file overwrites",
}


@pytest.fixture(scope="module")
def anyio_backend():
    return "asyncio"


@pytest.mark.anyio
@pytest.mark.filterwarnings("ignore:Class-scoped fixtures defined as instance methods")
class TestLangChainsOwnSuite(SandboxIntegrationTests):
    @pytest.fixture(scope="class")
    def sandbox(self):
        with SandboxBackend(Policy(env={"set": {"PATH": "/tmp/bin:/usr/bin:/bin"}})) as backend:
            backend.execute(
                "mkdir /tmp/bin && ln -s /usr/bin/python3 /tmp/bin/python"
            )  # Two tests call it that.
            yield backend

    @pytest.fixture(autouse=True)
    def outdated_tests_must_fail(self, request):
        if reason := OUTDATED.get(request.node.name):
            request.applymarker(pytest.mark.xfail(reason=reason, raises=AssertionError, strict=True))


class Model(GenericFakeChatModel):
    def bind_tools(self, *_, **__):
        return self


def outputs(backend, *calls, is_async=False):
    """What a deep agent's model is told after each call."""
    steps = [
        AIMessage("", tool_calls=[{"name": n, "args": a, "id": str(i)}]) for i, (n, a) in enumerate(calls)
    ]
    agent = create_deep_agent(Model(messages=iter([*steps, AIMessage("done")])), backend=backend)
    task = {"messages": "the task"}
    state = asyncio.run(agent.ainvoke(task)) if is_async else agent.invoke(task)
    return [message.text for message in state["messages"] if message.type == "tool"]


@pytest.mark.parametrize("is_async", [False, True])
def test_a_deep_agent_works_under_the_policy(env, is_async):
    origin = Origin(env)
    host = f"origin.test:{origin.port}"
    policy = Policy(network=origin.network, secrets={"SERVICE_TOKEN": [host]})
    with SandboxBackend(policy, env.work) as backend:
        told = outputs(
            backend,
            ("write_file", {"file_path": f"{env.work}/a.py", "content": "print('old')"}),
            ("write_file", {"file_path": f"{env.work}/a.py", "content": "print('one')"}),
            ("edit_file", {"file_path": f"{env.work}/a.py", "old_string": "one", "new_string": "two"}),
            ("glob", {"pattern": "*.p[xy]", "path": str(env.work)}),
            ("execute", {"command": "[[ -f a.py ]] && python3 a.py >&2; echo $SERVICE_TOKEN; cat ~/.ssh/*"}),
            ("execute", {"command": f'curl -s -H "Authorization: $SERVICE_TOKEN" https://{host}'}),
            ("execute", {"command": "curl -s https://other.test"}),
            ("execute", {"command": "sleep 600", "timeout": 1}),
            ("execute", {"command": "echo \0"}),
            is_async=is_async,
        )
    *_, found, ran, _, blocked, slow, malformed = told
    assert f"{env.work}/a.py" in found and ran.startswith("two\n") and SECRET not in str(told)
    assert [request["headers"]["authorization"] for request in origin.requests] == [SECRET]
    assert "sandbox: blocked other.test:443" in blocked and "--allow other.test" in blocked
    assert "timed out" in slow and "124" in slow and "NUL" in malformed
    assert (env.work / "a.py").read_text() == "print('two')"


def test_the_callers_folder_is_out_of_reach_and_the_empty_workspace_is_removed(env, monkeypatch):
    env.repo()
    (temporary := env.work / "tmp").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(temporary))
    with SandboxBackend(
        put(env.root / "p.toml", "filesystem.project = true\nenv.set.SET = 'yes'")
    ) as backend:
        workspace = Path(backend.execute("pwd").output.strip())
        assert backend.execute("ls -A; echo $SET; mkdir -m 0 closed").output == "yes\n"
        assert backend.download_files([f"{env.work}/a.txt"])[0].error == "file_not_found"
        assert (workspace / "closed").exists()
    with pytest.raises(PolicyError):
        SandboxBackend(Policy(secrets={"UNSET_TOKEN": ["example.com"]}))
    assert list(temporary.iterdir()) == []


def test_a_background_jobs_blocked_requests_do_not_break_the_file_tools(env):
    with SandboxBackend() as backend:
        backend.write("/tmp/a", "text")
        backend.execute("for i in $(seq 2000); do curl -s http://other.test; done >/dev/null 2>&1 &")
        wait_for(lambda: "blocked other.test" in backend.execute("sleep 0.1").output)
        assert [backend.read("/tmp/a").error for _ in range(8)] == [None] * 8


def test_cancelling_a_command_kills_it(env):
    async def cancel(backend):
        task = asyncio.create_task(backend.aexecute("sleep 600.25"))
        await asyncio.to_thread(wait_for, lambda: alive("600.25"))
        task.cancel()
        await asyncio.wait([task])

    with SandboxBackend() as backend:
        asyncio.run(cancel(backend))
        wait_for(lambda: not alive("600.25"))
