import pytest
from hypothesis import given
from hypothesis import strategies as st

from sandbox.policy import addresses, hostnames, urlpaths
from sandbox.policy.matcher import Rules
from sandbox.policy.rules import parse_rule


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        (" Example.COM. ", "example.com"),
        ("post, get example.com:8080/a/./%62/**", "GET,POST example.com:8080/a/b/**"),
        ("https://example.com/", "example.com:443"),
        ("http://example.com/a?b=c", "example.com:80/a"),
        ("*.Bücher.example", "*.xn--bcher-kva.example"),
        ("[0:0::1]:22", "[::1]:22"),
    ],
)
def test_a_rule_has_one_spelling(typed, meant):
    assert str(parse_rule(typed)) == meant


@pytest.mark.parametrize(
    "typed", "a*.com .a.com a.com:0 a.com,b.com ::1 10.0.0.0/8 127.1 a@b.com a.com/a?b x://a".split()
)
def test_a_doubtful_rule_is_refused(typed):
    with pytest.raises(ValueError, match="bad rule"):
        parse_rule(typed)


@pytest.mark.parametrize(
    ("allow", "deny", "reached", "refused"),
    [
        ("a.test", "", "a.test:80 a.test:443", "a.test:22 b.a.test:443 xa.test:443 a.test.x:443"),
        ("*.a.test", "", "b.a.test:443 c.b.a.test:80", "a.test:443 ba.test:443"),
        ("*", "b.test", "a.test:443 8.8.8.8:443", "b.test:443 localhost:80 10.0.0.1:80 169.254.169.254:80"),
        ("a.test:22 a.test", "a.test", "", "a.test:22 a.test:443"),
        ("localhost:81", "", "localhost:81 127.0.0.1:81", "localhost:80 127.0.0.2:81"),
    ],
)
def test_hosts_and_ports(allow, deny, reached, refused):
    rules = Rules(allow.split(), deny.split())
    places = reached.split() + refused.split()
    assert [
        each for each in places if rules.connection(*hostnames.split_authority(each)).allowed
    ] == reached.split()


@pytest.mark.parametrize(
    ("reach", "examples"),
    [
        (
            "local",
            "127.0.0.2 0.0.0.0 ::1 :: 169.254.169.254 fe80::1 fd00:ec2::254 100.100.100.200 64:ff9b::7f00:1",
        ),
        ("private", "10.1.2.3 172.16.0.1 192.168.0.1 100.64.0.1 fd12::1 2002:a00:1::"),
        ("public", "8.8.8.8 2606:4700::1 64:ff9b::808:808"),
    ],
)
def test_how_far_inside_an_address_lies(reach, examples):
    assert {addresses.classify(each) for each in examples.split()} == {reach}


def test_the_machines_own_public_address_is_closed_to_a_wildcard():
    rules = Rules(["*"])
    assert rules.address("a.test", 443, "8.8.8.8").allowed
    assert not rules.address("a.test", 443, "8.8.8.8", own=True).allowed


def pieces(*words):
    return st.lists(st.sampled_from(words) | st.characters(), max_size=9).map("".join)


@given(
    pieces("GET ", "https://", "*.", "a", ".", "É", ":", "80", "/", "**", "%2e", "[", "::1", "]", "\0", "?")
)
def test_any_text_is_refused_or_becomes_a_rule_that_reads_back_the_same(text):
    try:
        rule = parse_rule(text)
    except ValueError:
        return
    assert parse_rule(str(rule)) == rule


@given(pieces("a", ".", "A", "。", "ß", "xn--", "0x7f", "1", ":", "::ffff:", "@", "\0", "%"))
def test_a_normalised_host_is_plain_and_stays_as_it_is(text):
    try:
        host = hostnames.normalise(text)
    except ValueError:
        return
    assert hostnames.normalise(host) == host and set(host) <= set("abcdefghijklmnopqrstuvwxyz0123456789._-:")


@given(pieces("/", "..", ".", "%2e", "%2f", "%25", "\\", ";", "docs", "admin"))
def test_an_allowed_path_is_inside_however_it_is_read(tail):
    if Rules(["a.test/docs/**"]).request("a.test", 443, "GET", f"/docs/{tail}").allowed:
        readings = urlpaths.interpretations(f"/docs/{tail}")
        assert all(f"{each}/".startswith("/docs/") and "/../" not in each for each in readings)
