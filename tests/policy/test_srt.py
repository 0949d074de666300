import pytest
from support.env import put

from sandbox import PolicyError
from sandbox.policy import srt


def convert(env, block, name="project/.claude/settings.json"):
    return srt.convert(env.home / name, {"sandbox": block}, env.work)


@pytest.mark.parametrize(
    ("given", "hidden"),
    [
        ("private", "./private"),
        (" ./private/ ", "./private"),
        ("secrets/**", "./secrets"),
        ("*.pem", "./*.pem"),
        ("**/*.pem", "**/*.pem"),
        ("/srv/data", "/srv/data"),
        ("//srv/data", "/srv/data"),
        ("~/.aws/", "~/.aws"),
        ("~/", "~"),
    ],
)
def test_a_denied_path_is_spelt_as_hide_spells_it(env, given, hidden):
    converted = convert(env, {"enabled": True, "filesystem": {"denyRead": [given, ""], "allowRead": ["."]}})
    assert converted == srt.Converted({"filesystem": {"hide": [hidden]}})


def test_a_relative_path_of_the_users_starts_at_claudes_folder_and_else_at_the_workspace_too(env):
    put(env.home / ".claude/hooks/a", "")
    converted = convert(env, {"filesystem": {"denyWrite": ["./hooks", ".env"]}}, ".claude/settings.json")
    assert converted.denials["filesystem"]["protect"] == ["~/.claude/hooks", "~/.claude/.env", "./.env"]


@pytest.mark.parametrize(
    ("denied", "allowed", "hidden", "named"),
    [
        ("/", ".", ["~"], "denyRead /,"),
        ("~", "~/.cargo", [], "denyRead ~,"),
        ("secrets", "secrets/README", ["./secrets"], "allowRead ./secrets/README"),
    ],
)
def test_an_exception_to_a_denial_is_named(env, denied, allowed, hidden, named):
    converted = convert(env, {"filesystem": {"denyRead": [denied], "allowRead": [allowed]}})
    assert converted.denials.get("filesystem", {}).get("hide", []) == hidden
    assert [named in name for name in converted.left_out] == [True]


def test_every_setting_is_converted_or_named(env):
    converted = convert(
        env,
        {
            "autoAllowBashIfSandboxed": False,
            "allowUnsandboxedCommands": False,
            "excludedCommands": ["docker"],
            "filesystem": {"allowWrite": [".", "/tmp", "~/out", "~", "/srv/*.ts"], "denyread": ["a"]},
            "network": {"allowedDomains": ["*.example.com", "a b c"], "deniedDomains": ["*:22"]},
            "credentials": {
                "files": [{"path": "~/.netrc", "mode": "mask"}],
                "envVars": [
                    {"name": "A", "mode": "deny"},
                    {"name": "B", "mode": "mask", "injectHosts": ["b.example.com"]},
                    {"name": "C", "mode": "mask"},
                ],
            },
        },
    )
    assert converted.denials == {"filesystem": {"hide": ["~/.netrc"]}, "network": {"deny": ["*:22"]}}
    assert converted.grants == {
        "filesystem": {"write": ["~/out"]},
        "network": {"allow": ["*.example.com"]},
        "secrets": {"B": ["b.example.com"]},
        "optional": ["~/out", "B"],
    }
    assert converted.left_out == [
        "filesystem.allowWrite ~",
        "filesystem.allowWrite /srv/*.ts",
        "network.allowedDomains a b c",
        "credentials.envVars C",
        "autoAllowBashIfSandboxed",
        "excludedCommands",
        "filesystem.denyread",
    ]


def test_an_srt_file_makes_only_what_it_lists_writable(env):
    def files(writable):
        given = {"filesystem": {"allowWrite": writable}}
        return srt.convert(env.work / srt.SRT_FILE, given, env.work).grants.get("filesystem")

    assert files(["src/"]) == {"read_only": True, "write": ["./src"]}
    assert files([".", "src/"]) is None


@pytest.mark.parametrize(
    "block",
    [
        ["a"],
        {"filesystem": ["a"]},
        {"filesystem": {"denyRead": "a"}},
        {"filesystem": {"denyRead": {"a": True}}},
        {"filesystem": {"denyWrite": [1]}},
        {"network": {"deniedDomains": ["a b c"]}},
        {"credentials": {"files": ["~/.netrc"]}},
    ],
)
def test_a_denial_that_cannot_be_read_is_an_error(env, block):
    with pytest.raises(PolicyError, match=r"settings\.json"):
        convert(env, block)
