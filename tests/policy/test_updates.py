from pathlib import Path

import pytest

from sandbox import Policy, PolicyError
from sandbox.policy.updates import Update

POLICY = Policy(
    network={
        "allow": ["a.test"],
        "deny": ["a.test", "b.test"],
        "publish": [80, "81:82"],
        "tunnel": ["t.test"],
    }
)


def network(fixed=(), **fields):
    return Update(**fields).applied_to(POLICY, Path("/"), fixed).network


def test_rules_and_ports_are_added_and_removed_as_people_type_them():
    after = network(
        allow=[" HTTPS://C.test "], publish=["90:90", " 91 : 92"], remove=["A.test", "80", "81:82"]
    )
    assert (after.deny, after.ports, after.allow[0], len(after.allow)) == (
        ("b.test",),
        {90: 90, 91: 92},
        "a.test",
        2,
    )


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({}, "name something"),
        ({"allow": "a.test"}, "list of rules"),
        ({"allow": ["a b c"]}, "a b c"),
        ({"publish": ["0"]}, "1 to 65535"),
        ({"publish": ["1:2:3"]}, "HOST_PORT:PORT"),
        ({"publish": ["80:83"]}, "only one"),
        ({"remove": ["c.test"]}, "no rule"),
        ({"remove": ["b.test"], "fixed": ["b.test"]}, "comes from the config"),
        ({"deny": ["t.test/path"]}, "cannot be checked in a tunnel"),
    ],
)
def test_a_wrong_update_is_refused(fields, message):
    with pytest.raises(PolicyError, match=message):
        network(**fields)


def test_the_system_policy_bounds_what_is_added_but_never_stops_a_denial(system_policy):
    system_policy('network = {allow = ["x.test"], deny = ["b.test"], publish = [90]}')
    assert "c.test" in network(deny=["c.test"], allow=["x.test"], publish=[90]).deny
    for fields in ({"allow": ["c.test"]}, {"publish": ["90:22"]}, {"remove": ["b.test"]}):
        with pytest.raises(PolicyError):
            network(**fields)


def test_allowing_what_stays_denied_gives_a_warning():
    assert [
        "--remove b.test" in text for text in Update(["b.test:8080", "c.test"]).warnings(POLICY, "dev")
    ] == [True]
