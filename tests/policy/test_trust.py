import pytest
from support.env import ok, put

from sandbox.policy import trust
from sandbox.policy.files import parse_layer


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


def test_only_settings_known_to_narrow_need_no_trust(tmp_path):
    narrowing = [
        'filesystem = {hide = ["a"], protect = ["a"], read = [], read_only = true, review = true}',
        "filesystem.keep_home = false",
        'network.deny = ["a.test"]',
        'permissions = {deny = ["Bash"], ask = ["Bash"]}',
        "limits = {timeout = 60, pids = 1000, allow_weaker = false}",
    ]
    widening = [
        "limits.timeout = 61",
        "limits.allow_weaker = true",
        "filesystem.read_only = false",
        "filesystem.review = false",
        "filesystem.keep_home = true",
        'filesystem.write = ["a"]',
        'filesystem.sockets = ["a"]',
        'network.allow = ["a.test"]',
        'network.tunnel = ["a.test"]',
        'network.resolve."a.test" = "192.0.2.1"',
        'secrets.TOKEN = ["a.test"]',
        'permissions.allow = ["Bash"]',
        'hooks.Stop = [{command = "a"}]',
        'audit.forward = ["https://a.test"]',
        'image = "a"',
        "secrets.TOKEN = []",
        "mcp.notes.command = []",
        "mcp.notes = {}",
    ]
    below = {"limits": {"timeout": 60}}
    found = [
        text for text in narrowing + widening if trust.widenings(parse_layer(tmp_path, text.encode()), below)
    ]
    assert found == widening


def test_trust_is_for_one_content_at_one_path_until_it_is_revoked(env):
    path = env.work / "sandbox.toml"
    assert not trust.is_trusted(path, b"a")
    trust.trust(path, b"a")
    assert trust.is_trusted(path, b"a") and not trust.is_trusted(path, b"b")
    assert not trust.is_trusted(env.home / "other/sandbox.toml", b"a")
    trust.revoke(path)
    assert not trust.is_trusted(path, b"a")


@pytest.mark.parametrize("damage", ["", "[]", "{}"])
def test_a_damaged_trust_entry_trusts_nothing(env, damage):
    trust.trust(env.work, b"a")
    [entry] = (env.state / "trust").iterdir()
    put(entry, damage)
    assert not trust.is_trusted(env.work, b"a")
