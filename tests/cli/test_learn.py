import tomllib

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


def test_learn_prints_the_fewest_rules_and_none_that_a_denial_refused(env):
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
    assert tomllib.loads(ok(env.cli("learn", "last"))) == {"network": {"allow": ["b.test", origin.authority]}}
