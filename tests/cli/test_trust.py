import pytest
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


def test_any_file_or_symlink_can_be_trusted_as_it_is_now(env):
    program = put(env.home / "other/program", "one")
    (link := env.work / "link").symlink_to(program)

    def vouched():
        return [trust.is_vouched_for(str(path)) for path in (link, program)]

    assert vouched() == [False, False]
    assert f"{link} -> {program}" in ok(cli("trust", "link"))
    assert vouched() == [True, True]
    put(program, "two")
    assert vouched() == [True, False]
    env.host("ln -sfn ../other link")
    assert vouched() == [False, False]
    ok(cli("trust", "link", "~/other/program"))
    assert vouched() == [True, True]
    ok(cli("trust", "--revoke", "link", program))
    assert vouched() == [False, False]


@pytest.mark.parametrize(("name", "reason"), [("missing", "No such file"), (".", "directory")])
def test_only_a_file_can_be_trusted(env, name, reason):
    result = cli("trust", name)
    assert result.returncode == 125 and reason in result.stderr


def test_trusting_a_named_config_shows_what_it_asks_for(env):
    put(env.work / "ci.toml", 'filesystem.read = ["~/.ssh"]')
    assert "~/.ssh" in ok(cli("trust", "ci.toml"))


def test_a_trusted_file_is_shown_without_its_escape_sequences(env):
    put(env.work / ".mcp.json", "{}\x1b[2J")
    assert "{}\\x1b[2J" in ok(cli("trust"))
