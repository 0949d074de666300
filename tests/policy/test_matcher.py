"""The verdicts as pure functions. Nothing here connects to any of these addresses."""

import shlex

import pytest

from sandbox.policy import hostnames
from sandbox.policy.matcher import Rules


def rules(allow, deny="", tunnel=""):
    """Rules from lists that are separated by semicolons."""
    return Rules(*(text.split(";") if text else [] for text in (allow, deny, tunnel)))


@pytest.mark.parametrize(
    ("allow", "deny", "reached", "refused"),
    [
        ("a.test", "", "a.test:80 a.test:443", "a.test:22 b.a.test:443 xa.test:443 a.test.x:443"),
        ("*.a.test", "", "b.a.test:443 c.b.a.test:80", "a.test:443 ba.test:443"),
        ("*", "b.test", "a.test:443 8.8.8.8:443", "b.test:443 localhost:80 10.0.0.1:80 169.254.169.254:80"),
        ("*", "", "localhost.test:80", "a.localhost:80"),
        ("a.test:22;a.test;b.test:22", "a.test", "b.test:22", "a.test:22 a.test:443"),
        ("localhost:81", "", "localhost:81 127.0.0.1:81", "localhost:80 127.0.0.2:81"),
        ("localhost:81;localhost:82", "*:81", "localhost:82", "localhost:81"),
        ("localhost:81;localhost:82", "127.0.0.1:81", "localhost:82", "localhost:81"),
        ("10.0.0.0/8", "10.9.0.0/16", "10.1.2.3:443", "10.1.2.3:22 10.9.0.1:443 11.0.0.1:443 a.test:443"),
        ("0.0.0.0/0", "", "8.8.8.8:80 10.0.0.1:80", "127.0.0.2:80 localhost:80 169.254.169.254:80"),
        ("169.254.0.0/16;127.0.0.0/8", "", "127.0.0.2:80 localhost:80", "169.254.169.254:80"),
        ("a.test;b.test", "a.test/x;a.test;b.test/x", "b.test:443", "a.test:443"),
    ],
)
def test_a_connection_needs_a_rule_for_its_host_and_port(allow, deny, reached, refused):
    connection = rules(allow, deny).connection
    targets = reached.split() + refused.split()
    allowed = [target for target in targets if connection(*hostnames.split_authority(target)).allowed]
    assert allowed == reached.split()


def test_only_a_name_that_could_be_reached_may_be_looked_up():
    lookup = rules("*.a.test", "b.a.test;c.a.test:80;d.a.test/x").lookup
    names = ["other.test", "b.a.test", "c.a.test", "d.a.test"]
    assert [lookup(name).allowed for name in names] == [False, False, True, True]


@pytest.mark.parametrize(
    ("allow", "deny", "tunnel", "port", "expected"),
    [
        ("a.test:22", "", "", 22, "on the allowlist"),
        ("a.test", "", "a.test", 443, "on the allowlist"),
        ("b.test", "", "a.test", 443, "not on the allowlist"),
        ("a.test:22", "a.test/admin", "", 22, "the deny rule"),
        ("GET a.test:22", "", "", 22, "only some HTTP requests"),
        ("a.test/docs/**", "", "a.test", 443, "only some HTTP requests"),
        ("a.test", "", "", 443, "this is not HTTP"),
        ("a.test", "", "a.test:443", 80, "this is not HTTP"),
    ],
)
def test_uninspected_traffic_bypasses_no_method_or_path_rule(allow, deny, tunnel, port, expected):
    verdict = rules(allow, deny, tunnel).uninspected("a.test", port)
    assert verdict.reason.startswith(expected) and verdict.allowed == (expected == "on the allowlist")


@pytest.mark.parametrize(
    ("allow", "deny", "allowed", "refused"),
    [
        ("GET a.test", "", "GET /", "POST /"),
        ("a.test", "DELETE a.test", "GET /", "DELETE /;delete /"),
        (
            "a.test/docs/*",
            "",
            "GET /docs/a;GET /docs/a%20b",
            "GET /docs/a/b;GET /DOCS/a;GET /docs/..%2fadmin",
        ),
        ("a.test/docs;a.test:8443/admin", "", "GET /docs", "GET /admin;GET /docs/"),
        (
            "a.test",
            "a.test/Admin/x",
            "GET /admin/xy",
            "GET /admin/x;GET /ADMIN/X;GET /admin/x/;GET //admin/x",
        ),
    ],
)
def test_a_request_must_be_allowed_and_not_denied_in_every_interpretation(allow, deny, allowed, refused):
    check = rules(allow, deny).request
    requests = f"{allowed};{refused}".split(";")
    assert [line for line in requests if check("a.test", 443, *line.split()).allowed] == allowed.split(";")


def test_a_suggested_flag_is_one_shell_word_that_allows_only_that_path():
    option, rule = shlex.split(rules("a.test/x").request("a.test", 443, "GET", "/**/'$(b)").fix)
    assert (option, rule) == ("--allow", "GET a.test/%2A%2A/'$(b)")


PUBLIC, PRIVATE, LOOPBACK, METADATA = "8.8.8.8", "10.0.0.1", "127.0.0.1", "169.254.169.254"


@pytest.mark.parametrize(
    ("allow", "deny", "host", "expected"),
    [
        ("*", "", "a.test", [PUBLIC]),
        ("*.test", "", "a.test", [PUBLIC]),
        ("a.test", "", "a.test", [PUBLIC, PRIVATE]),
        ("*;a.test:22", "", "a.test", [PUBLIC]),
        ("localhost", "", "localhost", [PUBLIC, PRIVATE, LOOPBACK]),
        (f"*;{METADATA}", "", "a.test", [PUBLIC, METADATA]),
        (f"*;GET {METADATA}/x;{LOOPBACK}:22", "", "a.test", [PUBLIC]),
        ("a.test", PUBLIC, "a.test", [PRIVATE]),
    ],
)
def test_ssrf_a_name_reaches_an_internal_address_only_by_an_explicit_rule(allow, deny, host, expected):
    check = rules(allow, deny).address
    addresses = [PUBLIC, PRIVATE, LOOPBACK, METADATA]
    assert [address for address in addresses if check(host, 443, address).allowed] == expected


def test_an_address_fixed_by_the_user_is_allowed_unless_it_is_denied():
    assert rules("*").address("a.test", 443, LOOPBACK, fixed=True).allowed
    assert not rules("*", "localhost").address("a.test", 443, LOOPBACK, fixed=True).allowed


def test_the_machines_own_public_address_is_closed_to_a_wildcard():
    assert rules("*").address("a.test", 443, PUBLIC).allowed
    assert not rules("*").address("a.test", 443, PUBLIC, own=True).allowed
    assert rules("a.test").address("a.test", 443, PUBLIC, own=True).allowed


def test_ranges_bind_the_addresses_that_a_name_resolves_to():
    ranges = rules("*.a.test;10.1.0.0/16;fd00::/8", "8.8.0.0/16;10.1.9.0/24;1.1.1.1")
    allowed = "10.1.0.1 9.9.9.9 fd00::1".split()
    refused = "10.2.0.1 10.1.9.1 8.8.8.8 64:ff9b::808:808 64:ff9b::101:101 fd00:ec2::254".split()
    assert [ip for ip in allowed + refused if ranges.address("b.a.test", 443, ip).allowed] == allowed


def test_a_path_with_too_many_readings_is_refused_only_where_a_rule_has_a_path():
    path = "/docs/" + "/".join(
        f"%{'25' * depth}2e{sign}a" for depth in range(12) for sign in ("%3b", "\\", "//")
    )
    assert "too many ways" in rules("a.test", "a.test/admin").request("a.test", 443, "GET", path).reason
    assert rules("a.test", "b.test/admin").request("a.test", 443, "GET", path).allowed
