from support.env import ok, put
from support.records import cli

from sandbox.policy import trust


def is_trusted(path):
    return trust.is_trusted(path, path.read_bytes())


def test_trusting_sandbox_toml_does_not_trust_other_files_unseen(env):
    files = put(env.work / "sandbox.toml", 'network.allow = ["a.test"]'), put(env.work / ".mcp.json", "{}")
    assert "not trusted yet: .mcp.json" in ok(cli("trust"))
    assert list(map(is_trusted, files)) == [True, False]
    ok(cli("trust", ".mcp.json"))
    assert list(map(is_trusted, files)) == [True, True]
    ok(cli("trust", "--revoke"))
    assert list(map(is_trusted, files)) == [False, False]


def test_only_known_config_files_can_be_trusted(env):
    other = put(env.home / "other/sandbox.toml", "")
    assert cli("trust", other).returncode == 125 and not is_trusted(other)
    ok(cli("trust", "-C", other.parent, other))


def test_a_trusted_file_is_shown_without_its_escape_sequences(env):
    put(env.work / ".mcp.json", "{}\x1b[2J")
    assert "{}\\x1b[2J" in ok(cli("trust"))
