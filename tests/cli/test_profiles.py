import json

from support.env import ok, put
from support.records import cli


def test_profiles_are_listed_and_a_faulty_one_hides_no_other(env):
    put(env.home / ".config/sandbox/profiles/own.toml", 'description = "mine \\u001b[2J"\nextends = "git"\n')
    put(env.home / ".config/sandbox/profiles/broken.toml", "= x")
    rows = {row["name"]: row for row in map(json.loads, ok(cli("profiles", "--json")).splitlines())}
    assert {"claude", "codex", "aider", "mini-swe-agent", "packages", "git", "own"} < rows.keys()
    assert [name for name, row in rows.items() if "cannot be used" in row["description"]] == ["broken"]
    assert "mine" in (listed := ok(cli("profiles"))) and "\x1b" not in listed


def test_a_printed_profile_is_a_profile(env):
    printed = cli("profiles", "Aider")
    assert "litellm" in printed.stderr
    put(env.home / ".config/sandbox/profiles/copy.toml", ok(printed))
    assert "programs/aider" in ok(cli("exec", "-p", "copy", "--dry-run", "--", "true"))
    assert "did you mean codex" in cli("profiles", "codx").stderr


def test_profiles_and_backends_are_completed(env):
    put(env.home / ".config/sandbox/profiles/cloud.toml", "")
    for words, expected in {
        "exec -p cl": ["claude", "cloud"],
        "profiles mi": ["mini-swe-agent"],
        "up --backend d": ["docker"],
    }.items():
        asking = {"COMP_WORDS": f"sandbox {words}", "COMP_CWORD": str(words.count(" ") + 1)}
        assert (
            ok(env.cli(env=env.environ | asking | {"_SANDBOX_COMPLETE": "complete_bash"})).split() == expected
        )
