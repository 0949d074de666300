"""A config file is protected wherever it lies, and needs trust if a sandbox could have changed it."""

import pytest
from support.env import SECRET, ok, put, sandbox_writing

from sandbox import PolicyError, load_policy
from sandbox.policy import editing, layers

WIDE = 'filesystem.read = ["~/.ssh"]\n'
READ_KEY = "cat ~/.ssh/id_ed25519"


def test_a_named_config_that_a_run_wrote_needs_trust_and_the_users_own_does_not(env):
    ok(env.sh(f"echo '{WIDE}' > planted.toml"))
    put(env.work / "mine.toml", WIDE)
    assert SECRET in env.attempt(READ_KEY, ["--config", "mine.toml"])
    result = env.sh(READ_KEY, ["--config", "planted.toml"])
    assert result.returncode == 125 and f"sandbox trust {env.work}/planted.toml" in result.stderr
    ok(env.cli("trust", "planted.toml"))
    assert SECRET in env.attempt(READ_KEY, ["--config", "planted.toml"])


def test_a_named_config_that_a_run_made_a_symlink_needs_trust(env):
    put(env.home / "wide.toml", WIDE)
    ok(env.sh("ln -s ~/wide.toml ci.toml"))
    for _ in range(2):
        assert env.sh(READ_KEY, ["--config", "ci.toml"]).returncode == 125
        ok(
            env.sh("rm ci.toml; ln -s ~/wide.toml ci.toml")
        )  # It must not be put back as if it were the user's.


@pytest.mark.parametrize("name", ["ci.toml", "a/b/c/d/e/sandbox.toml"])
def test_a_config_that_was_in_force_once_is_read_only_in_every_later_run(env, name):
    path = put(env.work / name, 'filesystem.hide = ["key"]\n')
    load_policy(path.parent, path if name == "ci.toml" else None)
    assert "free" in env.attempt(
        f"true > {name}; rm {name}; mv a b; echo free > other; cat other", ["--no-config"]
    )
    assert "key" in path.read_text()
    ok(env.sh(f": > {name}", ["--write", name]))


def test_the_target_of_a_linked_workspace_config_needs_trust_once_a_run_has_changed_it(env):
    env.host(
        "mkdir conf; echo 'filesystem.hide = [\"key\"]' > conf/shared.toml; ln -s conf/shared.toml sandbox.toml"
    )
    ok(env.sh(": > shared.toml", ["-C", "conf", "--no-config"]))
    assert "changed while a sandbox could write it" in env.run("true").stderr
    ok(env.cli("trust"))
    ok(env.run("true"))


def test_a_change_to_a_config_under_review_is_held_back(env):
    put(env.work / "ci.toml", "")
    ok(env.sh(f"echo '{WIDE}' | tee ci.toml other", ["--review", "--config", "ci.toml"]))
    assert "ci.toml: it decides the policy" in env.cli("apply", "last").stderr
    assert (env.work / "ci.toml").read_text() == "" and (env.work / "other").exists()
    ok(env.cli("apply", "last", "ci.toml"))
    assert env.run("true", flags=["--config", "ci.toml"]).returncode == 125


def test_a_saved_answer_keeps_a_linked_config_usable_and_does_not_bless_a_planted_one(env):
    target = put(env.work / "mine.toml", "")
    layers.user_file().parent.mkdir(parents=True)
    layers.user_file().symlink_to(target)
    with sandbox_writing(env.work):
        editing.append(layers.user_file(), "network", "allow", "a.test")
        assert load_policy().network.allow == ("a.test",) and layers.user_file().is_symlink()
        put(target, WIDE)
        with pytest.raises(PolicyError, match="changed while a sandbox could write it"):
            editing.append(layers.user_file(), "network", "allow", "b.test")


def test_a_config_that_a_run_moved_into_place_needs_trust(env):
    put(env.work / "ci/p.toml", "")
    put(env.work / "examples/p.toml", WIDE)
    ok(env.sh("mv ci old; mv examples ci"))
    assert [env.run("true", flags=["--config", "ci/p.toml"]).returncode for _ in range(2)] == [125, 125]


def test_a_run_may_write_beside_a_config_that_is_in_use(env):
    put(env.work / "ci/p.toml", WIDE)
    for name in "ab":
        ok(env.run("touch", f"ci/{name}", flags=["--config", "ci/p.toml"]))


def test_git_that_cannot_replace_a_config_gets_a_hint_and_the_guard_can_be_ended(env):
    env.repo()
    env.host(
        "echo '# a' > ci.toml; git add .; git commit -qm a; git switch -qc b; echo '# b' > ci.toml; git commit -qam b"
    )
    ok(env.run("true", flags=["--config", "ci.toml"]))
    assert f"to allow it: --write {env.work}/ci.toml" in env.run("git", "checkout", "main").stderr
    ok(env.cli("trust", "--revoke", "ci.toml"))
    ok(env.run("git", "checkout", "ci.toml"))
    assert (env.work / "ci.toml").read_text() == "# a\n"


def test_without_discovery_only_the_named_file_is_read(env):
    put(layers.user_file(), 'network.allow = ["user.test"]')
    named = put(env.root / "named.toml", 'network.allow = ["named.test"]')
    assert load_policy(config=named).network.allow == ("user.test", "named.test")
    assert load_policy(config=named, discover=False).network.allow == ("named.test",)
