import pytest
from sandbox_first_agent.agent import Agent
from sandbox_first_agent.cli.tui.completion import candidates, word_before_cursor, workspace_paths
from sandbox_first_agent.core.events import Unattended
from support.env import put

from sandbox import Policy
from sandbox.runtime.run_config import RunConfig

PATHS = [".ci", "app.py", "my docs/", "my docs/a b.md", "src/", "src/App.py", "src/[id].ts", "src/wrapper.py"]


@pytest.mark.parametrize(
    ("typed", "offered"),
    [
        ("/C", ["/clear ", "/git:commit "]),
        ("/clear now", []),
        ("/etc/c", []),
        ("see /c", []),
        ("me@app", []),
        ("see @app", ["@app.py ", "@src/App.py ", "@src/wrapper.py "]),
        ("one\n@./src/", ["@src/[id].ts ", "@src/App.py ", "@src/wrapper.py "]),
        ("@swp", ["@src/wrapper.py "]),
        ("@[i", ["@src/[id].ts "]),
        ("@my", ['@"my docs/', '@"my docs/a b.md" ']),
        ('@"my docs/a', ['@"my docs/a b.md" ']),
    ],
)
def test_the_word_before_the_cursor_is_completed(typed, offered):
    found = candidates(word_before_cursor(typed), {"git:commit": "", "clear": "", "help": ""}, PATHS)
    assert [candidate.text for candidate in found] == offered


def test_paths_are_the_sandboxs_own_without_hidden_denied_or_ignored_ones(env):
    for name in ("src/a.py", "gone", ".env", "hidden.txt", "build/out", "line\nbreak"):
        put(env.work / name, "x")
    put(env.work / ".gitignore", "build\n")
    policy = Policy(
        agent={"base_url": "http://127.0.0.1:1/v1"},
        filesystem={"review": True, "hide": ["hidden.txt"]},
        permissions={"deny": ["Read(*.key)"]},
    )
    with Agent(RunConfig(policy, env.work), Unattended()) as agent:
        assert agent.run_for_user("rm gone && touch empty && mkdir keys && cp src/a.py keys/late.key")
        assert sorted(workspace_paths(agent)) == [".gitignore", "empty", "src/", "src/a.py"]
