import json
import tomllib

import jsonschema
import pytest
from support.env import ok, put
from support.origins import Origin

from sandbox import Policy, PolicyError, Sandbox, load_policy
from sandbox.util import paths


def user_config(env, text):
    return put(env.home / ".config/sandbox/config.toml", text)


def test_later_layers_win_and_lists_add_up(env):
    user_config(env, 'network = {allow = ["a.test"], deny = ["x.test"]}\nlimits.timeout = "5m"')
    put(env.work / "sandbox.toml", 'network.deny = ["y.test"]\nlimits.timeout = 60')
    policy = load_policy(config=put(env.root / "more.toml", 'network.allow = ["b.test"]\nlimits.timeout = 7'))
    assert (policy.network.allow, policy.network.deny) == (("a.test", "b.test"), ("x.test", "y.test"))
    assert policy.limits.timeout == 7


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b'[network]\nalow = ["a.test"]', ["c.toml", "network.alow", "allow"]),
        (b'allow = ["a.test"]', ["network.allow"]),
        (b"[network\n", ["c.toml", "TOML"]),
        (b'limits.memory = "lots"', ["limits.memory"]),
        ("version = 1".encode("utf-16"), ["UTF-8"]),
        (b"version = 2", ["version"]),
        (b"#" * 2_000_000, ["limit"]),
        (None, ["c.toml", "No such file"]),
    ],
    ids=range(8),
)
def test_a_bad_config_file_is_explained_and_nothing_runs(env, content, words):
    if content:
        (env.root / "c.toml").write_bytes(content)
    result = env.run("touch", "ran", flags=["--config", env.root / "c.toml"])
    assert result.returncode == 125 and all(word in result.stderr for word in words), result.stderr
    assert "Traceback" not in result.stderr and not (env.work / "ran").exists()


def test_a_file_as_people_save_it_means_the_same(env):
    messy = put(
        env.root / "c.toml",
        '\ufeff\r\nbackend = " Auto"\r\n\r\n[network]\r\n allow = [" Example.com "] # é\r\n',
    )
    assert load_policy(config=messy) == Policy(network={"allow": ["example.com"]})


@pytest.mark.parametrize(
    "widening", ['filesystem.read = ["~"]', 'agent.base_url = "http://a.test"', 'env.keep = ["*"]']
)
def test_a_workspaces_file_widens_nothing_until_that_content_is_trusted(env, widening):
    config = put(env.work / "sandbox.toml", widening)
    result = env.run("true")
    assert result.returncode == 125 and widening.split()[0] in result.stderr
    ok(env.run("true", flags=["--no-config"]))
    ok(env.cli("trust"))
    ok(env.run("true"))
    put(config, widening + "\n# changed")
    assert env.run("true").returncode == 125


def test_the_starter_config_needs_no_trust_and_fits_the_schema(env):
    ok(env.cli("init"))
    ok(env.run("true"))
    assert env.cli("init").returncode == 125
    schema = json.loads(ok(env.cli("init", "--schema")))
    jsonschema.validate(tomllib.loads((env.work / "sandbox.toml").read_text()), schema)
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate({"network": {"alow": []}}, schema)


@pytest.fixture
def ceiling(env, monkeypatch):
    monkeypatch.setattr(paths, "SYSTEM_POLICY", env.root / "etc/policy.toml")
    return lambda text: put(paths.SYSTEM_POLICY, text)


@pytest.mark.parametrize(
    "tables",
    [
        {"network": {"allow": ["*"]}},
        {"network": {"allow": ["a.example.com:22"]}},
        {"filesystem": {"write": ["~"]}},
        {"limits": {"timeout": 61}},
    ],
)
def test_nothing_exceeds_the_ceiling(ceiling, tables):
    ceiling('network.allow = ["*.example.com"]\nfilesystem.write = []\nlimits.timeout = 60')
    Sandbox(Policy(network={"allow": ["GET a.example.com/x"]}, limits={"timeout": 5})).close()
    with pytest.raises(PolicyError, match="exceeds the system policy"):
        Sandbox(Policy(**tables))


def test_the_ceiling_imposes_its_denials_and_bounds_answers(env, ceiling):
    origin, asked = Origin(env), []
    put(env.work / "key.pem", "hidden")
    ceiling('network.allow = ["example.com"]\nfilesystem.hide = ["*.pem"]')
    with Sandbox(
        Policy(network=origin.network | {"allow": []}), ask=lambda *p: asked.append(p) or "run"
    ) as box:
        assert box.run(["cat", "key.pem"]).stdout == b""
        assert "system's policy" in box.run(["curl", "-s", origin.url]).blocked[0].reason
    assert (asked, origin.connections) == ([], 0)
