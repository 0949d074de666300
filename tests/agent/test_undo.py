import os
import time

import pytest
from sandbox_first_agent import snapshots
from sandbox_first_agent.core.interrupt import Interrupt
from sandbox_first_agent.environment import SandboxEnvironment
from sandbox_first_agent.undo import Checkpoints
from support.env import ok, put

from sandbox import Policy
from sandbox.review.changes import Changes
from sandbox.runtime.run_config import RunConfig
from sandbox.util.errors import SandboxError

TREE = "find . -name .git -prune -o -printf '%p %M %l\\n' -type f -exec cksum {} + | sort"
FILES = r"""mkdir -p d/e empty gone; echo 1 > d/e/f; echo 2 > gone/g; echo 3 > b; echo 4 > c; ln -s b link
echo 5 > 'odd [*\n'; echo 6 > "$(printf 'line\nfeed\377')"; echo 7 > ./-n; chmod 640 b"""
CHANGES = """echo more >> a.txt; mv d moved; rm -r gone odd* line* ./-n; rmdir empty; chmod 755 b; ln -sf c link
rm c; mkdir -p c new/deep; echo 8 > c/in; ln -s /tmp gone; echo 9 > new/deep/n; chmod 500 new/deep"""


class Chat:
    def __init__(self, env, name=None, resume=None, **filesystem):
        policy = Policy(filesystem=filesystem, **env.settings)
        self.env = SandboxEnvironment(
            RunConfig(policy, env.work, ("chat",), environ=env.environ, name=name, resume=resume)
        )
        env.cleanup.callback(self.env.close)
        self.checkpoints = Checkpoints(self.env)
        self.undo = self.checkpoints.undo

    def sh(self, script):
        result = self.env.run(["sh", "-ec", script], Interrupt())
        assert result.exit_code == 0, result.stderr
        return os.fsdecode(result.stdout)

    def turn(self, *steps):
        """A step is a script for the sandbox, or a function that stands for the user."""
        self.checkpoints.mark()
        for step in steps:
            if callable(step):
                time.sleep(0.03)  # File times are coarse.
                step()
                time.sleep(0.03)
            else:
                self.sh(step)
        self.checkpoints.finish()


@pytest.mark.parametrize("changes", ["in place", "held", "held in a copy"])
@pytest.mark.slow_on("docker")
def test_turns_are_taken_back_one_by_one_whatever_they_did(backend_env, changes, monkeypatch):
    env = backend_env
    if changes == "held in a copy":
        monkeypatch.setenv("SANDBOX_OVERLAY", "0")
        env.environ["SANDBOX_OVERLAY"] = "0"
    env.repo()
    env.host(FILES)
    git_files = env.host("find .git -type f -exec cksum {} + | sort")
    chat, states = Chat(env, review=changes != "in place"), []
    for script in (CHANGES, "echo again >> a.txt; rm -r moved", "echo third >> a.txt; mv b b2"):
        states.append(chat.sh(TREE))
        chat.turn(script)
    chat.turn("true")
    chat.turn()
    latest = chat.sh(TREE)
    assert chat.undo().endswith("Another /undo takes back the turn before it.") and chat.sh(TREE) == latest
    for state in reversed(states):
        assert "Not restored" not in (report := chat.undo()) and chat.sh(TREE) == state, report
    with pytest.raises(SandboxError, match="nothing to undo"):
        chat.undo()
    chat.env.close()
    assert (
        env.host("find .git -type f -exec cksum {} + | sort") == git_files and not chat.env.sandbox.warnings
    )
    if changes != "in place":
        with pytest.raises(SandboxError, match="no "):
            Changes(chat.env.run_id).summary()


def test_what_the_user_changed_during_or_since_the_turn_stays(env):
    env.host("for n in during since both deleted plain; do echo old > $n; done; mkdir d; echo old > d/f")
    chat = Chat(env)
    chat.turn(
        lambda: env.host("echo user > both; echo user > created"),
        "echo agent | tee since plain; mkdir new; rm -r d",
        lambda: env.host("echo user > during"),
        lambda: chat.env.write_file(f"{env.work}/both", b"user and agent\n"),
    )
    env.host("echo user | tee since new/mine; mkdir elsewhere; ln -s elsewhere d")
    assert chat.undo().split("\n")[:-1] == [
        "Took back the changes of the last turn, in part.",
        "Restored: plain",
        "Not restored, changed during the turn, but not only by its tools: both, created, during",
        "Not restored, changed since the turn: d, since",
        "Not restored, its folder is gone: d/f",
        "Not restored, not empty, or not writable: new",
    ]
    assert (
        env.host("cat plain both created during since new/mine; ls elsewhere")
        == "old\nuser and agent\n" + "user\n" * 4
    )
    chat.turn(lambda: env.host("rm deleted"), "true")
    assert "No file of the last turn" in chat.undo() and not (env.work / "deleted").exists()


def test_what_is_removed_or_overwritten_is_kept_until_the_run_is_pruned(env):
    env.host("mkdir data; echo only | tee data/x data/y; echo old > a; echo data > .gitignore")
    chat = Chat(env)
    chat.turn("cp data/x copy; rm data/x; echo new > a; chmod 000 a")
    archive = chat.undo().rpartition(" is kept in ")[2]
    chat.env.close()
    assert (
        env.host(f"cat a; test ! -e copy; tar -xOf {archive} ./copy; tar -xOf {archive} ./a")
        == "old\nonly\nnew\n"
    )
    ok(env.cli("prune", "--older-than", "0s"))
    assert not os.path.exists(archive)


def test_nothing_is_undone_if_no_copy_can_be_kept(env, monkeypatch):
    monkeypatch.setattr(snapshots, "_MAX_RESCUE_BYTES", 20_000)
    chat = Chat(env)
    chat.turn("seq 9999 > large; touch small")
    with pytest.raises(SandboxError, match=r"(?s)nothing was undone.*'large'"):
        chat.undo()
    assert env.host("ls; rm large") == "large\nsmall\n" and "Removed: small" in chat.undo()


def test_a_background_job_does_not_make_the_users_edits_the_turns(env):
    chat = Chat(env)
    chat.turn(
        "true", lambda: chat.env.spawn(["sleep", "60"], max_output=1), lambda: env.host("echo user > mine")
    )
    assert "its tools: mine" in chat.undo() and env.host("cat mine") == "user\n"


def test_a_file_that_was_held_before_a_resume_is_restored(env):
    first = Chat(env, review=True)
    first.sh("echo held > a")
    first.env.close()
    chat = Chat(env, resume=first.env.run_id, review=True)
    chat.turn("echo again >> a")
    assert "Restored: a" in chat.undo() and chat.sh("cat a") == "held\n"


def test_the_users_edits_that_show_through_an_overlay_do_not_become_held_changes(env):
    env.host("mkdir d; echo old | tee d/edited d/deleted")
    chat = Chat(env, review=True)
    chat.turn("echo agent > made", lambda: env.host("echo user | tee d/edited d/created; rm d/deleted"))
    assert "Removed: made\n" in chat.undo() + "\n"
    with pytest.raises(SandboxError, match="no "):
        Changes(chat.env.run_id).summary()


def test_what_has_no_copy_is_named_and_never_removed(env, monkeypatch):
    monkeypatch.setattr(snapshots, "MAX_FILE_BYTES", 100)
    env.host(
        "mkdir build cache; echo 1 > build/x; echo 2 > cache/y; seq 99 > big; echo 3 > .local; echo 4 > h; ln h h2"
    )
    put(env.work / ".gitignore", "build\ncache\n.local\n")
    chat = Chat(env)
    chat.turn("mv cache/y y; rm .gitignore .local; echo 5 >> h2; echo new > build/x")
    report = chat.undo()
    assert "Restored: .gitignore, .local\n" in report and "file): h, h2\n" in report
    assert "not restored: y\n" in report and "ignored folders remain: build, cache" in report
    assert env.host("cat build/x y .local") == "new\n2\n3\n"
    chat.turn("gzip big")
    assert "file): big\n" in chat.undo() and env.host("zcat big.gz | tail -1") == "99\n"
    chat.turn("tar -cf cache.tar cache; rm -r cache")
    assert "not restored: cache.tar" in chat.undo() and (env.work / "cache.tar").exists()


def test_a_commit_stays_and_is_named_and_a_nested_repository_is_covered(env):
    env.repo()
    env.host("git init -q sub; mkdir sub/out; echo out > sub/.gitignore; echo 1 | tee sub/f sub/out/o secret")
    first, chat = env.host("git rev-parse --short=12 HEAD").strip(), Chat(env, hide=["secret"])
    chat.turn("echo two | tee a.txt sub/f; git commit -qm second a.txt")
    report = chat.undo()
    assert f"HEAD moved from {first} to " in report and "remain: sub/out" in report and "secret" not in report
    assert env.host("cat a.txt sub/f secret; git log -1 --format=%s") == "one\n1\n1\nsecond\n"


def test_nothing_is_removed_if_the_copies_are_gone_and_the_next_turn_makes_new_ones(env):
    put(env.work / "a", "old")
    chat = Chat(env)
    chat.turn("mv a b; rm -r /tmp/.undo-*")
    with pytest.raises(SandboxError, match="nothing was undone"):
        chat.undo()
    chat.turn("rm b")
    assert "Restored: b" in chat.undo() and (env.work / "b").read_text() == "old"


def test_in_a_named_sandbox_another_clients_change_stays_and_no_copies_are_left(env):
    put(env.work / "a", "old")
    ok(env.cli("up", "dev", "--review"))
    env.cleanup.callback(env.cli, "rm", "--force", "dev")

    def other(script):
        return ok(env.cli("exec", "--in", "dev", "--", "sh", "-c", script))

    chat = Chat(env, name="dev")
    chat.turn("echo agent > a", lambda: other("echo other > b"))
    chat.undo()
    chat.env.close()
    assert other("cat a b; ls -A /tmp | grep undo; true") == "oldother\n"


def test_a_workspace_that_is_too_large_is_given_up_on_once(env, monkeypatch):
    monkeypatch.setattr(snapshots, "_MAX_LISTING_BYTES", 10)
    chat = Chat(env)
    with pytest.raises(SandboxError, match="too many files"):
        chat.checkpoints.mark()
    chat.turn("touch a")
    with pytest.raises(SandboxError, match="is off"):
        chat.undo()


def test_a_tool_calls_span_includes_what_its_hooks_on_the_host_write(env):
    put(env.work / "a", "old")
    chat = Chat(env)
    chat.turn(
        lambda: chat.env.log("permission", call="call_1", tool="Edit", verdict="allow", rule=None, reason=""),
        lambda: env.host("echo formatted > a"),
        lambda: chat.env.log("tool_result", call="call_1", ok=True, duration=0, changed=()),
        lambda: env.host("echo user > b"),
    )
    chat.undo()
    assert env.host("cat a b") == "olduser\n"
