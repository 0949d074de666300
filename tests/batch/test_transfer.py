import json
import os

import pytest
from support.env import SECRET, put
from support.records import Run, objects

from sandbox.batch import transfer
from sandbox.policy.models import Policy
from sandbox.util.errors import PolicyError, SandboxError


def test_what_is_hidden_here_is_not_sent(env):
    for name in (".env", "vault/key"):
        put(env.work / name, SECRET)
    put(env.work / "plain", "to be sent")
    archive = transfer.pack_workspace(env.work, Policy(filesystem={"hide": ["vault"]}))
    assert b"to be sent" in archive and SECRET.encode() not in archive


def test_a_symlink_is_sent_as_a_link_and_a_fifo_not_at_all(env):
    (env.work / "link").symlink_to(env.home / ".ssh/id_ed25519")
    os.mkfifo("fifo")
    archive = transfer.pack_workspace(env.work, Policy())
    assert SECRET.encode() not in archive
    transfer.unpack_workspace(archive, env.root / "node")
    assert [(path.name, path.is_symlink()) for path in (env.root / "node").iterdir()] == [("link", True)]


def test_a_workspace_over_the_limit_is_not_sent(env, monkeypatch):
    monkeypatch.setattr(transfer, "MAX_WORKSPACE_BYTES", 100_000)
    put(env.work / "a", "x" * 60_000)
    transfer.pack_workspace(env.work, Policy())
    put(env.work / "b", "x" * 60_000)
    with pytest.raises(PolicyError, match="over the limit"):
        transfer.pack_workspace(env.work, Policy())


def test_a_linked_worktree_is_not_sent(env):
    env.repo()
    env.host("git worktree add -q ../linked")
    transfer.pack_workspace(env.work, Policy())
    with pytest.raises(PolicyError, match="linked worktree"):
        transfer.pack_workspace(env.home / "linked", Policy())


@pytest.fixture
def node_run(env, monkeypatch):
    """A finished run from another state folder, and so signed with another key."""
    with monkeypatch.context() as patch:
        patch.setenv("XDG_STATE_HOME", str(env.root / "node"))
        return Run().refuse("a.test").end()


def store_log(env, run, content):
    transfer.store_artifacts(run, transfer.Artifacts(content, None), env.work)


def test_a_nodes_log_is_signed_again_with_the_users_key(env, node_run):
    store_log(env, node_run.id, node_run.path.read_bytes())
    assert [row["status"] for row in objects("verify", "last")] == ["sound"]
    end = env.events()[-1]
    assert end["node_key"] == json.loads(node_run.lines()[-1])["key"] != end["key"]


def test_a_node_cannot_name_a_path_or_an_existing_run(env, node_run):
    existing = Run().end()
    before = existing.lines()
    for run in ("../outside", existing.id):
        with pytest.raises(SandboxError, match="unusable run id"):
            store_log(env, run, node_run.path.read_bytes())
    assert existing.lines() == before and not (env.state / "outside.jsonl").exists()


def test_a_nodes_log_that_does_not_verify_is_not_signed_again(env, node_run):
    start, refusal, end = node_run.lines()
    for lines in (
        [start, refusal.replace(b"deny", b"allow"), end],
        [start, end],
        [start, refusal, end.replace(b'"exit_code":0', b'"exit_code":1')],
        [start, refusal],
        [],
    ):
        with pytest.raises(SandboxError, match="does not verify"):
            store_log(env, node_run.id, b"".join(lines))
        assert not list(env.state.glob("runs/*"))
