"""A second, read-only sandbox sees the changes that a live one holds, as an MCP server does."""

import pytest
from support.env import SECRET, put

from sandbox import Policy
from sandbox.runtime.internal_api import InternalSandbox
from sandbox.runtime.run_config import RunConfig


def sh(sandbox, script):
    return sandbox.run(["sh", "-c", script], text=True).stdout.split()


@pytest.mark.parametrize("overlay", ["1", "0"])
@pytest.mark.slow_on("docker")
def test_a_view_follows_the_held_changes_and_can_write_only_its_own_grants(backend_env, monkeypatch, overlay):
    env = backend_env
    monkeypatch.setenv("SANDBOX_OVERLAY", overlay)
    for name in ("edited", "removed", "fixed/file", "out/file"):
        put(env.work / name, f"{name}\n")
    for name in ("hidden", ".env", "only-ours"):
        put(env.work / name, f"KEY={SECRET}\n")
    guards = {"hide": ["hidden"], "protect": ["fixed"]}
    first = Policy(**env.settings, filesystem=guards | {"review": True, "read": [".env"]})
    second = Policy(
        **env.settings,
        filesystem=guards | {"read_only": True, "write": ["out"], "hide": ["hidden", "only-ours"]},
    )
    with (
        InternalSandbox(RunConfig(first, env.work)) as owner,
        InternalSandbox(RunConfig(second, env.work, view_of=owner.held_view)) as view,
    ):
        look = "cat edited removed added fixed/file hidden .env only-ours"
        assert sh(view, look) == ["edited", "removed", "fixed/file"]
        sh(owner, "echo new > edited; rm removed; echo added > added")
        assert sh(view, look) == ["new", "added", "fixed/file"]
        assert sh(view, "for name in edited made out/file; do echo x > $name && echo $name; done") == [
            "out/file"
        ]
        assert sh(owner, "cat edited made") == ["new"]
    assert [(env.work / name).read_text() for name in ("edited", "out/file")] == ["edited\n", "x\n"]
