from support.env import ok, put

SECRETS = '[secrets]\nUNSET_KEY = ["example.com"]\n'


def test_an_unset_secret_of_the_users_config_stops_nothing_and_is_named_if_a_login_fails(env):
    put(env.home / ".config/sandbox/config.toml", SECRETS)
    quiet = env.sh('echo "${UNSET_KEY-none}"; exit 1')
    assert (quiet.stdout, quiet.stderr) == ("none\n", "")
    assert "UNSET_KEY was left out" in env.sh("echo 401 Unauthorized >&2; exit 1").stderr
    env.environ["UNSET_KEY"] = "fake-value-that-is-set"
    assert len(placeholder := ok(env.sh("printf $UNSET_KEY"))) == 22 and "fake" not in placeholder


def test_any_other_secret_is_required_unless_it_is_marked(env):
    put(env.home / ".config/sandbox/config.toml", SECRETS)
    for flags in (["--secret", "UNSET_KEY@example.com"], ["--config", put(env.root / "ci.toml", SECRETS)]):
        result = env.run("true", flags=flags)
        assert result.returncode == 125 and 'optional = ["UNSET_KEY"]' in result.stderr
    ok(env.run("true", flags=["--config", put(env.root / "ci.toml", f'optional = ["UNSET_KEY"]\n{SECRETS}')]))
