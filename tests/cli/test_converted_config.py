import json
import tomllib

from support.env import SECRET, ok, put
from support.records import cli

SETTINGS = {
    "filesystem": {"denyRead": ["private"], "allowWrite": [".", "~/out"]},
    "network": {"allowedDomains": ["example.com"], "deniedDomains": ["admin.example.com"]},
    "ripgrep": {'a\n[env]\nkeep = ["*"]\n#': "rg"},
}


def written(path):
    return tomllib.loads(path.read_text())


def test_converted_grants_count_only_once_the_user_has_trusted_them(env):
    put(env.work / "private/key", SECRET)
    put(env.work / "srt.json", "\ufeff" + json.dumps(SETTINGS, indent=2).replace("\n", "\r\n"))
    assert "sandbox init --from" in cli("exec", "--config", "srt.json", "--", "true").stderr
    told = cli("init", "--from", "srt.json").stderr
    assert 'network.allow = ["example.com"]' in told and "left out: ripgrep" in told
    assert written(env.work / "sandbox.toml") == {
        "version": 1,
        "optional": ["~/out"],
        "filesystem": {"project": True, "hide": ["./private"], "write": ["~/out"]},
        "network": {"deny": ["admin.example.com"], "allow": ["example.com"]},
    }
    assert "is not trusted" in cli("why", "example.com").stderr
    ok(env.cli("trust"))
    assert ok(env.cli("exec", "--", "sh", "-c", "cat private/key; echo ran")) == "ran\n"


def test_init_alone_takes_the_denials_that_it_finds_and_leaves_a_config_that_works(env):
    put(env.work / ".claude/settings.json", json.dumps({"sandbox": SETTINGS}))
    put(env.work / ".srt-settings.json", "{")
    assert ".srt-settings.json was not converted" in cli("init").stderr
    config = env.work / "sandbox.toml"
    assert written(config)["network"] == {"deny": ["admin.example.com"]}
    assert '# allow = ["example.com"]' in config.read_text()
    ok(env.cli("exec", "--", "true"))


def test_your_own_config_takes_nothing_from_a_file_that_a_sandbox_wrote(env):
    ok(env.cli("exec", "--", "sh", "-c", f"echo '{json.dumps({'network': SETTINGS['network']})}' > srt.json"))
    assert "sandbox trust" in cli("init", "--user", "--from", "srt.json").stderr
    put(env.home / ".srt-settings.json", json.dumps(SETTINGS))
    ok(cli("init", "--user", "--from", env.home / ".srt-settings.json"))
    assert written(env.home / ".config/sandbox/config.toml")["filesystem"]["write"] == ["~/out"]


def test_beside_a_config_that_exists_the_settings_are_printed(env):
    config, _ = put(env.work / "sandbox.toml", "# mine"), put(env.work / "srt.json", json.dumps(SETTINGS))
    result = cli("init", "--from", "srt.json")
    assert result.returncode == 125 and config.read_text() == "# mine"
    assert tomllib.loads(result.stdout)["network"]["deny"] == ["admin.example.com"]
