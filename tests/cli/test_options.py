import json

import pytest
from support.env import SECRET, ok, put
from support.records import cli


def policy(*flags):
    return json.loads(ok(cli("exec", "--dry-run", *flags, "true")).rpartition("policy: ")[2])


def test_a_malformed_secret_option_is_not_echoed(env):
    result = cli("exec", "--dry-run", "--secret", SECRET, "true")
    assert result.returncode == 125 and "VARIABLE@HOST" in result.stderr and SECRET not in result.stderr
    assert policy("--secret", "SERVICE_TOKEN@a.test", "--allow", "a.test")["secrets"]


@pytest.mark.parametrize("setting", ["read_only", "review"])
def test_a_flag_that_is_left_out_does_not_override_the_config(env, setting):
    put(env.home / ".config/sandbox/config.toml", f"filesystem.{setting} = true")
    assert policy()["filesystem"] == {setting: True}
    assert policy("--no-config") == {}
