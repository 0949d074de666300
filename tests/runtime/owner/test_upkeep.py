import socket
import time

import pytest
from support.env import SECRET, ok, put, wait_for
from support.named import Named, patch_owners
from support.origins import Origin, free_port

from sandbox import Policy, Sandbox


def test_what_the_user_adds_between_commands_is_guarded_and_left_as_it_is(env):
    box = Named(env).up("--hide", "**/*.pem")
    env.host("git init -q deep/mine; echo mine > deep/mine/.git/hooks/pre-commit")
    put(env.work / "a/b/c/d/e/key.pem", SECRET), put(env.work / ".env", SECRET)
    script = "echo evil > deep/mine/.git/hooks/pre-commit; mv deep moved; cat .env a/b/c/d/e/*; echo ok > deep/mine/a"
    result = box.sh(script)
    assert ok(result) == "" and "quarantined" not in result.stderr + box.cli("stop").stderr
    assert (env.work / "deep/mine/.git/hooks/pre-commit").read_text() == "mine\n"


def test_a_new_dotenv_file_is_hidden_under_review_too_but_not_the_sandboxs_own(env):
    box, in_place = Named(env).up("--review"), Named(env, "other").up()
    ok(in_place.sh("echo own > .env.local"))
    put(env.work / ".env", SECRET)
    assert SECRET not in box.sh("cat .env").stdout and ok(in_place.sh("cat .env .env.local")) == "own\n"


def test_a_file_that_was_replaced_while_it_slept_is_guarded_before_the_next_command(env):
    put(env.work / ".env", "old")
    box = Named(env).up()
    env.host(f"echo {SECRET} > draft; mv draft .env")
    result = box.sh("cat .env")
    assert (ok(result), "unguarded" in result.stderr) == ("", False)


def test_with_a_background_process_it_stays_alert_and_scans_once_that_has_gone(env):
    put(env.work / ".env", "old")
    box, hook = Named(env).up(), env.work / "new/.git/hooks/pre-commit"
    watch = "(until [ -e done ]; do sleep 0.05; done) >/dev/null 2>&1 &"
    result = box.sh(f"git init -q new; echo evil > {hook}; {watch}")
    assert "be wary of git" in result.stderr and hook.exists()
    env.host("touch draft; mv draft .env")
    wait_for(lambda: box.events("guard"))
    put(env.work / "done", "")
    wait_for(lambda: not hook.exists())
    ok(box.sh(f"echo again > {hook}"))
    assert sorted(path.read_text() for path in env.state.glob("quarantine/*/*")) == ["again\n", "evil\n"]


def test_an_idle_sandbox_lets_its_proxy_go_unless_only_that_has_a_port(env, monkeypatch):
    patch_owners(monkeypatch, "from sandbox.runtime.owner import upkeep; upkeep._PROXY_IDLE_SECONDS = 0.1")
    origin, named = Origin(env), Named(env)
    with Sandbox(Policy(network=origin.network), name="dev") as box:
        for _ in range(2):
            assert box.run(["curl", "--noproxy", "*", origin.url]).stdout == b"hello"
            wait_for(lambda: not env.confined())
        ids = [event["id"] for event in named.events("network")]
        assert len(set(ids)) == len(ids) and not named.events("proxy")
        box.update(publish=[port := free_port()])
        box.run(["sleep", "0"])
        time.sleep(0.5)
        socket.create_connection(("127.0.0.1", port)).close()


HOOK = "git init -q {0}; echo {1} > {0}/.git/hooks/pre-commit"


@pytest.mark.parametrize("ending", ["stop", "kill", "command and kill", "command"])
def test_the_users_own_hooks_are_never_quarantined(env, ending):
    box = Named(env).up()
    ok(box.sh("git init -q made"))
    env.host(f"{HOOK.format('mine', 'mine')}; {HOOK.format('made', 'mine')}")
    if ending == "command":
        assert "quarantined" not in box.sh("echo evil > made/.git/hooks/pre-commit").stderr
    elif ending == "command and kill":
        box.start(f"{HOOK.format('planted', 'evil')}; echo; sleep 60")
    if "kill" in ending:
        box.kill_owner()
    ok(box.cli("stop"))
    assert [path.read_text() for path in env.work.glob("*/.git/hooks/pre-commit")] == ["mine\n"] * 2
    assert {path.suffix for path in (env.state / "marks").iterdir()} <= {".open", ".sealed"}


def test_what_a_command_plants_is_reported_each_time_and_only_then(env):
    box = Named(env).up()
    assert all("quarantined" in box.sh(HOOK.format("new", "evil")).stderr for _ in range(2))
    scripts = ("mkdir .vscode; echo a > .vscode/tasks.json", "true", "echo b > .vscode/tasks.json")
    assert [".vscode" in box.sh(script).stderr for script in scripts] == [True, False, True]


def test_a_dotenv_file_of_unknown_origin_is_named_and_hidden_once_the_user_edits_it(env):
    box = Named(env).up()
    assert "the sandbox can read it" in box.sh("echo KEY= > .env").stderr
    assert (box.sh("cat .env").stdout, box.sh("true").stderr) == ("KEY=\n", "")
    env.host(f"echo KEY={SECRET} >> .env")
    assert ok(box.sh("cat .env")) == ""


def test_no_command_runs_once_the_workspace_has_been_replaced(env):
    box = Named(env).up()
    env.work.rename(old := env.home / "old")
    assert "has been moved or removed" in box.cli("up", cwd=env.root).stderr
    env.work.mkdir()
    assert "moved or replaced" in box.sh("touch out").stderr and not (old / "out").exists()


def test_a_change_to_gits_config_on_the_host_reaches_the_sandbox_which_can_still_make_its_own(env):
    env.repo()
    box = Named(env).up()
    ok(box.sh("git config pull.rebase true"))
    env.host("git remote add origin https://example.com/a.git")
    assert (
        ok(box.sh("git config branch.main.remote origin; git remote; git config pull.rebase"))
        == "origin\ntrue\n"
    )
    assert box.sh("git config core.pager evil").returncode == 0
    ok(box.cli("stop"))
    assert env.host("git config branch.main.remote; git config core.pager || :") == "origin\n"
