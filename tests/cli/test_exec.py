import pytest
from support.env import SECRET, ok, put
from support.origins import Origin
from support.records import cli


def test_a_failed_connection_to_a_port_of_the_host_is_explained(env):
    port = Origin(env, tls=False).port
    assert f"--allow localhost:{port}" in env.run("curl", "-s", f"localhost:{port}").stderr


def test_the_hint_about_a_host_port_is_left_out_only_if_that_port_is_allowed(env):
    port, other = Origin(env, tls=False).port, Origin(env, tls=False).port
    fail = ("curl", "-s", f"localhost:{port}", f"localhost:{other}")
    errors = env.run(*fail, flags=["--allow", f"127.0.0.1:{other}", "--allow", "localhost"]).stderr
    assert f"--allow localhost:{port}" in errors and f"--allow localhost:{other}" not in errors


@pytest.mark.parametrize("folder", ["--workspace=.", "-C."], ids=["plain", "typer"])
def test_options_after_the_commands_name_do_not_change_the_policy(env, folder):
    def policy(*words):
        return ok(cli("exec", "--dry-run", folder, *words)).splitlines()[-1]

    assert "a.test" in policy("--allow", "a.test", "echo")
    assert "a.test" not in policy("echo", "--allow", "a.test")


def test_a_dry_run_shows_no_variables_value_and_no_escape_sequence(env):
    folder = put(env.root / "a\x1b[2J\x9b/file", "").parent
    output = ok(cli("exec", "--dry-run", "-e", f"TOKEN={SECRET}", "--read", folder, "true"))
    assert "TOKEN" in output and SECRET not in output
    output += ok(cli("batch", put(env.root / "tasks.jsonl", ""), "--dry-run", "--read", folder))
    assert "[2J" in output and output.replace("\n", "").isprintable()


def test_quiet_does_not_hide_a_warning(env):
    assert ".envrc" in env.sh("touch .envrc", ["--quiet"]).stderr
