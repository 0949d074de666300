import json
import tomllib

import jsonschema
import pytest
from support.env import ok, put

from sandbox import load_policy
from sandbox.policy.layers import merge


def user_config(env, text):
    return put(env.home / ".config/sandbox/config.toml", text)


def test_later_layers_win_and_lists_are_joined(env):
    user_config(env, 'network = {allow = ["a.test"], deny = ["x.test"]}\nlimits.timeout = "5m"')
    put(env.work / "sandbox.toml", 'network.deny = ["y.test"]\nlimits.timeout = 60')
    policy = load_policy(config=put(env.root / "more.toml", 'network.allow = ["b.test"]\nlimits.timeout = 7'))
    assert (policy.network.allow, policy.network.deny) == (("a.test", "b.test"), ("x.test", "y.test"))
    assert policy.limits.timeout == 7


def test_the_starter_config_needs_no_trust_and_fits_the_schema(env):
    ok(env.cli("init"))
    ok(env.run("true"))
    assert env.cli("init").returncode == 125
    schema = json.loads(ok(env.cli("init", "--schema")))
    jsonschema.validate(tomllib.loads((env.work / "sandbox.toml").read_text()), schema)
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate({"network": {"alow": []}}, schema)


def test_an_argv_is_replaced_whole_while_other_lists_are_joined():
    earlier, later = ({"mcp": {"a": {"command": (word,), "allow": (word,)}}} for word in "xy")
    assert merge(earlier, later) == {"mcp": {"a": {"command": ("y",), "allow": ("x", "y")}}}
