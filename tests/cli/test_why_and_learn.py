import tomllib

import pytest
from support.env import ok, put
from support.origins import Origin


def test_the_messages_lead_from_a_blocked_request_to_a_working_config(env):
    origin = Origin(env)
    command = ("curl", "-fsS", origin.url)
    assert env.run(*command, flags=origin.unlisted).returncode
    learnt = env.cli("learn")
    assert "sandbox.toml" in learnt.stderr and not list(env.work.iterdir())
    put(env.work / "sandbox.toml", learnt.stdout)
    assert "sandbox trust" in env.run(*command, flags=origin.unlisted).stderr
    ok(env.cli("trust"))
    assert ok(env.run(*command, flags=origin.unlisted)) == "hello"


def test_learn_gives_the_fewest_rules_and_none_that_a_denial_refused(env):
    origin = Origin(env)
    script = f"curl -s {origin.url}/a {origin.url}/b http://b.test/1 https://b.test/2 http://denied.test"
    env.sh(
        script,
        [
            *origin.unlisted,
            "--allow",
            f"*.test:{origin.port}",
            "--allow",
            "unused.test",
            "--deny",
            "denied.test",
        ],
    )
    assert tomllib.loads(ok(env.cli("learn", "last"))) == {"network": {"allow": ["b.test", origin.place]}}


@pytest.mark.parametrize(
    ("target", "status", "words"),
    [
        ("https://example.com/a?b", 0, ["allowed", "allow example.com", "config.toml"]),
        ("EXAMPLE.com", 0, ["allowed"]),
        ("POST https://example.com/admin/x", 1, ["deny example.com/admin/**", "the command line"]),
        ("https://example.com/a/..%2fadmin/x", 1, ["refused"]),
        ("example.com:22", 1, ["not on the allowlist", "--allow example.com:22"]),
        ("a.txt", 0, ["writable", "the workspace"]),
        (".git/config", 0, ["read-only", "--write", "built in"]),
        ("~/.ssh/id_ed25519", 1, ["hidden", "--read"]),
        ("key.pem", 1, ["hide *.pem", "config.toml"]),
    ],
)
def test_why_gives_the_verdict_the_rule_and_its_layer(env, target, status, words):
    env.repo()
    put(env.work / "key.pem", "")
    put(
        env.home / ".config/sandbox/config.toml",
        'network.allow = ["example.com"]\nfilesystem.hide = ["*.pem"]',
    )
    result = env.cli("why", "--deny", "example.com/admin/**", target)
    assert result.returncode == status and all(word in result.stdout for word in words), result


def test_no_hint_opens_all_of_home_for_a_path_that_is_missing(env):
    assert "--read" not in env.cli("why", "~/.aws/credentials").stdout


def test_a_failed_dial_to_the_hosts_port_is_explained(env):
    port = Origin(env, tls=False).port
    assert f"--allow localhost:{port}" in env.run("curl", "-s", f"localhost:{port}").stderr


def test_doctor_leaves_no_records(env):
    assert "bubblewrap: works" in ok(env.cli("doctor", "--backend", "bubblewrap"))
    assert not list(env.state.glob("runs/*"))
