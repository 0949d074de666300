import pytest
from hypothesis import given
from hypothesis import strategies as st
from sandbox_first_agent.permissions.rules import PermissionRule

from sandbox import PolicyError


def rule(text):
    return PermissionRule.parse(text, "/w")


@given(
    st.sampled_from(["Bash", "Read", "WebFetch"]),
    st.lists(st.sampled_from(["(", ")", "domain:", "*", "/", "~", "[", "{a,", "\\", " ", "é"])),
)
def test_any_rule_is_refused_or_can_be_used(tool, pieces):
    try:
        parsed = rule(f"{tool}({''.join(pieces)})")
    except PolicyError:
        assert tool == "WebFetch"
    else:
        assert {parsed.matches_path("/w/a"), parsed.matches_text("a")} <= {True, False}


@pytest.mark.parametrize(
    ("pattern", "matched", "unmatched"),
    [
        ("keys", "/w/deep/keys/a", "/w/keys2"),
        ("keys/*", "/w/keys/.hidden", "/w/deep/keys/a"),
        ("/keys", "/w/keys", "/keys"),
        ("//keys", "/keys", "/w/keys"),
        ("app/[id]", "/w/app/[id]/page", "/w/app/x/page"),
        ("*.{pem,key}", "/w/a.key", "/w/a.txt"),
    ],
)
def test_path_patterns(pattern, matched, unmatched):
    assert rule(f"Read({pattern})").matches_path(matched) and not rule(f"Read({pattern})").matches_path(
        unmatched
    )


def test_a_path_pattern_in_a_linked_home_matches_the_real_path(env, monkeypatch):
    (env.root / "link").symlink_to(env.home)
    monkeypatch.setattr("sandbox.util.paths.home", lambda: env.root / "link")
    assert rule("Read(~/notes)").matches_path(f"{env.home}/notes") and not rule("Read(~/notes)").matches_path(
        "/w/notes"
    )


def test_only_a_star_is_a_wildcard_in_a_command_pattern():
    assert rule("Bash(ls [ab]? *)").matches_text("ls [ab]? c") and not rule("Bash(ls [ab]? *)").matches_text(
        "ls ax c"
    )


def test_tool_names_match_in_any_case_by_alias_and_by_server():
    pairs = [("MCP__S__a", "mcp__s__A"), ("MultiEdit", "Edit"), ("Task", "Agent"), ("mcp__s", "mcp__s__a")]
    assert [pair for pair in pairs if not rule(pair[0]).matches_tool(pair[1])] == []
    assert not rule("mcp__s").matches_tool("mcp__s2__a")


@pytest.mark.parametrize("text", ["WebFetch(a.test)", "WebFetch(domain:a.test/docs/*)", "WebSearch(cats)"])
def test_a_specifier_that_would_be_ignored_is_an_error(text):
    assert rule("WebFetch(domain:a.test)").specifier
    with pytest.raises(PolicyError, match="bad rule"):
        rule(text)
