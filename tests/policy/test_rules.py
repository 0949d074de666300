import itertools

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sandbox.policy.matcher import Rules
from sandbox.policy.rules import Rule, parse_rule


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
    "typed",
    [
        *"a*.com .a.com a.com:0 a.com,b.com ::1 10.0.0.1/8 127.1 a@b.com a.com/a?b x://a *.192.0.2.1".split(),
        pytest.param("a.com/" + "x" * 2048, id="too_long"),
    ],
)
def test_an_ambiguous_rule_is_refused(typed):
    with pytest.raises(ValueError, match="bad rule"):
        parse_rule(typed)


def test_any_text_is_refused_or_becomes_a_rule_that_reads_back_the_same():
    parts = st.tuples(
        st.sampled_from(["", "GET ", "post, get ", "https://"]),
        st.sampled_from(["a", "*.É.a.", "*", "[0::1]", "192.0.2.1"]),
        st.sampled_from(["", ":80", ":08080"]),
        st.sampled_from(["", "/", "/a/**", "/%2e/é", "/a/../%2f*"]),
    )
    noise = st.just("") | st.sampled_from([*".:/*%[]?\0 "]) | st.characters()
    accepted = set()

    @given(parts.map("".join), noise, st.integers(0, 30))
    def check(text, insertion, offset):
        try:
            rule = parse_rule(text[:offset] + insertion + text[offset:])
        except ValueError:
            return
        accepted.add(rule)
        assert parse_rule(str(rule)) == rule

    check()
    assert len(accepted) >= 25 and sum(bool(rule.path) for rule in accepted) >= 10


def test_a_rule_covers_another_exactly_when_it_allows_all_of_its_requests():
    rules = [
        *(
            "a.test",
            "a.test:443",
            "a.test:22",
            "b.a.test",
            "ba.test",
            "*.a.test",
            "*",
            "localhost",
            "10.0.0.1",
        ),
        *(
            "GET a.test",
            "GET,PUT a.test",
            "a.test/x",
            "a.test/x/*",
            "a.test/x/**",
            "a.test/x/y",
            "a.test/z/*",
        ),
    ]
    hosts = ["a.test", "b.a.test", "c.a.test", "ba.test", "other.test", "localhost", "10.0.0.1"]
    paths = ["/", "/x", "/x/y", "/x/z", "/x/y/z", "/z/y"]
    requests = list(itertools.product(hosts, [22, 80, 443], ["GET", "PUT", "POST"], paths))
    allowed = {
        rule: {request for request in requests if Rules([rule]).request(*request).allowed} for rule in rules
    }
    pairs = list(itertools.permutations(rules, 2))
    covering = [(outer, inner) for outer, inner in pairs if parse_rule(outer).covers(parse_rule(inner))]
    assert covering == [(outer, inner) for outer, inner in pairs if allowed[outer] >= allowed[inner]]
    assert 0 < len(covering) < len(pairs)


def test_a_range_has_one_spelling_and_is_never_confused_with_a_path():
    spellings = {
        "10.0.0.0/8": "10.0.0.0/8",
        "get 10.0.0.0/8:8080/a/**": "GET 10.0.0.0/8:8080/a/**",
        "FD00::/8": "[fd00::/8]",
        "[fd00::]/8:22": "[fd00::/8]:22",
        "192.0.2.1/32": "192.0.2.1",
    }
    assert {typed: str(parse_rule(typed)) for typed in spellings} == spellings
    assert all(parse_rule(text) == parse_rule(typed) for typed, text in spellings.items())
    assert [parse_rule(text).path for text in ("10.0.0.1:80/8", "10.0.0.1/8/a", "http://10.0.0.1/8")] == [
        "/8",
        "/8/a",
        "/8",
    ]
    chosen_by_the_sandbox = [
        Rule("8.0.0.0", port, ("GET",), path) for port in (None, 81) for path in ("/8", "/8/a")
    ]
    assert [parse_rule(str(rule)) for rule in chosen_by_the_sandbox] == chosen_by_the_sandbox
    for typed in "10.0.0.0/8/a/** 10.0.0.0:22/8 10.0.0.0/8:* 10.0.0.0/255.0.0.0 https://10.0.0.0/8".split():
        with pytest.raises(ValueError, match="for a range write"):
            parse_rule(typed)
    for typed, problem in (("10.1.2.3/8", "10.0.0.0/8"), ("10.0.0.0/33", "not an address range")):
        with pytest.raises(ValueError, match=problem):
            parse_rule(typed)


def test_a_range_covers_what_it_allows():
    def covered(outer, inners):
        return [inner for inner in inners.split() if parse_rule(outer).covers(parse_rule(inner))]

    assert covered("10.0.0.0/8", "10.1.0.0/16 10.0.0.1 0.0.0.0/0 11.0.0.1 a.test *") == [
        "10.1.0.0/16",
        "10.0.0.1",
    ]
    assert covered("0.0.0.0/0", "10.0.0.0/8 127.0.0.0/8 localhost 169.254.169.254 fd00::/8") == ["10.0.0.0/8"]
    assert covered("*", "10.0.0.0/8 8.0.0.0/8") == []
