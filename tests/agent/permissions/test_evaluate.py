import pytest
from sandbox_first_agent.core.tool import Intent
from sandbox_first_agent.permissions.evaluate import Permissions

from sandbox import Policy

LINKS = {"/w/src/link": "/w/keys/a", "/w/keys/link": "/w/src/a"}
TOUCH = Intent("execute", "", command="touch a")


def verdict(tool, intent, **permissions):
    rules = Permissions.of(Policy(permissions=permissions).permissions, "/w")
    return rules.evaluate(tool, intent, lambda path: LINKS.get(path, path))


def decision(tool, intent, **permissions):
    return verdict(tool, intent, **permissions).decision


def bash(command):
    return Intent("execute", "", command=command)


def fetch(host, port=443):
    return Intent("fetch", "", host=host, port=port)


@pytest.mark.parametrize("rule", ["Bash", "Bash(touch *)"])
@pytest.mark.parametrize("mode", ["auto", "ask"])
def test_deny_comes_before_ask_and_ask_before_allow(mode, rule):
    kinds = ["deny", "ask", "allow"]
    assert [
        decision("Bash", TOUCH, mode=mode, **{kind: [rule] for kind in kinds[start:]}) for start in range(3)
    ] == kinds


@pytest.mark.parametrize(
    ("mode", "expected"),
    [
        ("auto", "allow allow allow ask ask ask"),
        ("ask", "allow ask ask ask ask ask"),
        ("acceptEdits", "allow allow ask ask ask ask"),
        ("plan", "allow deny deny ask ask deny"),
    ],
)
def test_the_modes(mode, expected):
    calls = {
        "Read": Intent("read", "", ("/w/a",)),
        "Edit": Intent("edit", "", ("/w/a",)),
        "Bash": TOUCH,
        "WebFetch": fetch("a.test"),
        "WebSearch": Intent("search", ""),
        "mcp__s__a": Intent("external", ""),
    }
    assert [decision(tool, intent, mode=mode) for tool, intent in calls.items()] == expected.split()


def test_no_rule_overrides_plan_mode():
    assert [decision("Bash", TOUCH, mode="plan", **{kind: ["Bash"]}) for kind in ("ask", "allow")] == [
        "deny"
    ] * 2


@pytest.mark.parametrize("kind", ["deny", "ask"])
def test_an_unparseable_command_needs_approval_if_a_pattern_restricts_bash(kind):
    assert decision("Bash", bash("$X a"), allow=["Bash"], **{kind: ["Bash(rm *)"]}) == "ask"
    assert decision("Bash", bash("$X a"), allow=["Bash"], **{kind: ["Read(keys)"]}) == "allow"


def test_an_exact_rule_allows_a_whole_command_unless_it_has_a_wildcard():
    for command, expected in (("ls a; wc", "allow"), ("ls *; wc", "ask")):
        assert decision("Bash", bash(command), mode="ask", allow=[f"Bash({command})"]) == expected


def test_a_command_with_a_star_is_not_offered_as_a_rule():
    suggested = [verdict("Bash", bash(command), mode="ask").suggested_rules for command in ("rm a", "rm *")]
    assert suggested == [("Bash(rm a)",), ()]


def test_the_rule_offered_for_a_file_allows_only_that_file():
    rules = verdict("Edit", Intent("edit", "", ("/w/*",)), mode="ask").suggested_rules
    found = [
        decision("Edit", Intent("edit", "", (path,)), mode="ask", allow=rules)
        for path in ("/w/*", "/w/a", "/w/b/*")
    ]
    assert found == ["allow", "ask", "ask"]


def test_an_edit_rule_covers_every_editor_and_only_its_paths():
    for tool in ("Edit", "Write", "ApplyPatch"):
        found = [
            decision(tool, Intent("edit", "", (path,)), mode="ask", allow=["Edit(src/**)"])
            for path in ("/w/src/a", "/w/b")
        ]
        assert found == ["allow", "ask"]


@pytest.mark.parametrize(
    ("kind", "rule", "effect", "paths", "expected"),
    [
        ("deny", "Read(keys/**)", "read", "src/a", "allow"),
        ("deny", "Read(keys/**)", "read", "src/link", "deny"),
        ("deny", "Read(keys/**)", "read", "keys/link", "deny"),
        ("deny", "Read(keys/**)", "edit", "src/a keys/a", "deny"),
        ("deny", "Edit(keys/**)", "read", "keys/a", "allow"),
        ("deny", "Edit", "edit", "src/a", "deny"),
        ("allow", "Edit(src/**)", "edit", "src/a", "allow"),
        ("allow", "Edit(src/**)", "edit", "src/link", "ask"),
        ("allow", "Edit(src/**)", "edit", "src/a keys/a", "ask"),
        ("allow", "Read(src/**)", "edit", "src/a", "ask"),
        ("allow", "Read", "edit", "src/a", "ask"),
    ],
)
def test_path_rules_see_through_symlinks(kind, rule, effect, paths, expected):
    intent = Intent(effect, "", tuple(f"/w/{path}" for path in paths.split()))
    assert (
        decision("Read" if effect == "read" else "ApplyPatch", intent, mode="ask", **{kind: [rule]})
        == expected
    )


def test_a_bare_edit_restriction_covers_write():
    found = [decision("Write", Intent("edit", "", ("/w/a",)), ask=[rule]) for rule in ("Edit", "Read")]
    assert found == ["ask", "allow"]


def test_an_edit_denial_covers_redirections():
    found = [
        decision("Bash", bash(f"ls > {path}"), deny=["Edit(keys/**)"])
        for path in ("keys/a", "src/link", "src/a")
    ]
    assert found == ["deny", "deny", "allow"]


def test_dot_dot_in_a_redirection_leads_up_from_a_symlinks_target():
    commands = [bash(f"ls > src/{path}/../b") for path in ("link", "new/../link", "folder")]
    allow = ["Bash(ls)", "Edit(src/**)"]
    assert [decision("Bash", each, mode="ask", allow=allow) for each in commands] == ["ask", "ask", "allow"]
    assert [decision("Bash", each, deny=["Edit(keys/**)"]) for each in commands] == ["deny", "deny", "allow"]


def test_only_a_bare_tilde_in_a_redirection_is_home():
    allow = ["Bash(ls)", "Edit(~/**)"]
    found = [decision("Bash", bash(f"ls > {path}"), mode="ask", allow=allow) for path in ("'~/a'", "~/a")]
    assert found == ["ask", "allow"]


def test_a_denial_whose_specifier_the_tool_cannot_use_denies_the_tool():
    assert decision("Custom", Intent("execute", ""), deny=["Custom(a)"]) == "deny"
    found = [decision("Agent", Intent("internal", "", subject=name), deny=["Agent(a)"]) for name in "ab"]
    assert found == ["deny", "allow"]


def test_domain_rules_match_by_host_and_port():
    places = [("a.test", 8443), ("a.test", 443), ("b.test", 8443)]
    rules = ["WebFetch(domain:a.test:8443)"]
    assert [decision("WebFetch", fetch(*place), allow=rules) for place in places] == ["allow", "ask", "ask"]
    found = [decision("WebFetch", fetch(*place), allow=["WebFetch"], deny=rules) for place in places]
    assert found == ["deny", "allow", "allow"]


def test_a_star_denies_addresses_but_does_not_allow_them():
    rules = ["WebFetch(domain:*)"]
    assert decision("WebFetch", fetch("192.0.2.1"), deny=rules) == "deny"
    assert [decision("WebFetch", fetch(host), allow=rules) for host in ("192.0.2.1", "a.test")] == [
        "ask",
        "allow",
    ]


def test_a_wildcard_rule_reaches_the_proxy_as_a_wildcard():
    """The proxy lets an exact name resolve to a private address, and not a wildcard (SSRF)."""
    for domain in ("*.a.test", "docs.a.test"):
        allowed = verdict("WebFetch", fetch("docs.a.test"), allow=[f"WebFetch(domain:{domain})"])
        assert allowed.network_rules == (f"{domain}:443",)


def test_only_a_restriction_matches_an_mcp_tool_without_its_hash():
    tool, rules, intent = "mcp__notes__a_b_0a1b2c", ["mcp__notes__a_b"], Intent("execute", "")
    assert [decision(tool, intent, **{kind: rules}) for kind in ("deny", "ask")] == ["deny", "ask"]
    assert decision(tool, intent, mode="ask", allow=rules) == "ask"
