import pytest
from support.env import SECRET, ok, put
from support.scripted import ScriptedModel, call


def last_run(env):
    return env.events()[0]["run"]


def test_held_changes_can_be_tested_and_added_to_before_they_are_applied(backend_env):
    env = backend_env
    env.repo()
    env.host("git branch old; git branch packed; git pack-refs --all; git branch loose; git branch kept")
    ok(env.sh("echo two > a.txt; git commit -qam second; git branch -qD packed loose", ["--review"]))
    first, resume = last_run(env), ["--resume", "last"]
    script = "cat a.txt; git branch --format='%(refname:short)'; echo new > b"
    assert ok(env.sh(script, resume)).split() == ["two", "kept", "main", "old"]
    assert f"moved to run {last_run(env)}" in env.cli("apply", first).stderr
    result = env.sh("cat b", ["--resume", first])
    assert ok(result) == "new\n" and "had moved to run" in result.stderr
    assert env.host("git status -s; cat a.txt") == "one\n"
    ok(env.cli("apply"))
    assert env.host("git status -s; git log --format=%s; git branch | wc -l") == "?? b\nsecond\nfirst\n3\n"


def test_a_shell_resumes_too(env):
    ok(env.sh("echo held > a", ["--review"]))
    assert ok(env.cli("shell", "--resume", "last", input="cat a")) == "held\n"


def test_a_resumed_command_keeps_the_policy_and_gains_only_the_configs_denials(env):
    granted, other = (put(env.home / name / "a", name) for name in ("granted", "other"))
    for name in ("private", "later"):
        put(env.work / name, SECRET)
    ok(env.sh("touch a", ["--review", "--hide", "private", "--read", granted.parent, "-e", "X=1"]))
    put(
        env.home / ".config/sandbox/config.toml", f'[filesystem]\nhide = ["later"]\nread = ["{other.parent}"]'
    )
    result = env.sh(f"cat private later {granted} {other}", ["--resume", "last"])
    assert result.stdout == "granted" and "filesystem.hide gains" in result.stderr
    assert "pass -e X=VALUE" in result.stderr
    assert ok(env.sh(f"cat {other}", ["--resume", "last", "--read", other.parent])) == "other"


def test_an_agent_goes_on_with_its_changes_after_they_were_tested(env):
    model = ScriptedModel(env, [call("Bash", command="echo agent > a")])
    ok(model.run())
    run = last_run(env)
    assert ok(env.sh("cat a; echo tested >> a", ["--resume", run])) == "agent\n"
    model = ScriptedModel(env, [call("Bash", command="cat a")])
    ok(model.run("--resume", run))
    assert "agent\ntested" in model.outputs[-1]


@pytest.mark.parametrize("flag", ["--in-place", "--read-only"])
def test_nothing_runs_if_the_held_changes_would_not_be_seen(env, flag):
    ok(env.sh("touch a", ["--review"]))
    result = env.sh("echo ran", ["--resume", "last", flag])
    assert (result.returncode, result.stdout) == (125, "") and "leave that out" in result.stderr
    assert "resumes: run" in ok(env.sh("true", ["--resume", "last", "--dry-run"]))


def test_a_run_that_was_in_place_or_elsewhere_or_is_still_going_is_not_resumed(env):
    ok(env.sh("true", ["--review"]))
    empty = last_run(env)
    assert "holds no changes" in env.sh("true", ["--resume", empty]).stderr
    assert (
        "belongs to another workspace"
        in env.sh("true", ["--resume", empty, "-C", put(env.home / "b/a", "").parent]).stderr
    )
    ok(env.sh("touch a", ["--review"]))
    held = last_run(env)
    ok(env.sh("true"))
    assert f"--resume {held}" in env.sh("true", ["--resume", "last"]).stderr
    env.start("echo; read _", ["--review"])
    assert "still going on" in env.sh("true", ["--resume", "last"]).stderr


def test_a_variable_that_stood_in_for_the_hosts_does_not_give_way_to_it(env):
    assert (
        ok(env.sh("echo $SERVICE_TOKEN", ["--review", "-e", "SERVICE_*", "-e", "SERVICE_TOKEN=dummy"]))
        == "dummy\n"
    )
    assert ok(env.sh("echo $SERVICE_TOKEN", ["--resume", "last"])) == "\n"


@pytest.mark.parametrize("overlay", ["1", "0"])
def test_a_resumed_run_has_what_the_user_committed_and_stashed_since(env, overlay):
    env.environ["SANDBOX_OVERLAY"] = overlay
    env.repo()
    ok(env.sh("git tag v1; echo 1 > a.txt; git stash push -qm first; touch z; git add z", ["--review"]))
    env.host(
        "git switch -qc topic; touch n; git add n; git commit -qm mine; echo 2 > a.txt; git stash push -qm mine"
    )
    ok(env.sh("git commit -qm z; echo 3 > a.txt; git stash push -qm last", ["--resume", "last"]))
    ok(env.cli("apply"))
    state = (
        "git status -s; git ls-tree --name-only HEAD; git stash list | sed 's/.* //'; git show stash:a.txt"
    )
    assert env.host(state).split() == ["a.txt", "n", "z", "last", "mine", "first", "3"]


def test_a_run_is_not_resumed_over_what_the_user_has_staged_differently(env):
    env.repo()
    ok(env.sh("echo run > b; git add b; rm b", ["--review"]))
    held = last_run(env)
    env.host("echo mine > b; git add b")
    assert "have staged b" in env.sh("true", ["--resume", held]).stderr
    assert "+run" in ok(env.cli("diff", held))
