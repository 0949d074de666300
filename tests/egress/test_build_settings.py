import pytest
from support.env import SECRET, put

from sandbox import Policy
from sandbox.egress import build_settings
from sandbox.util import paths
from sandbox.util.errors import PolicyError


def settings_with(value):
    policy = Policy(network={"allow": ["a.test"]}, secrets={"TOKEN": ["a.test"]})
    return build_settings.from_policy(policy, "/", {"TOKEN": value}, may_ask=False)


def test_a_secret_must_have_a_value_that_fits_in_a_header():
    assert settings_with(f" {SECRET}\n").secrets[0].value == SECRET
    for value, message in (
        (" ", "no value"),
        ("fake\r\nHost: b.test", "line break"),
        ("fake\x1b", "control"),
    ):
        with pytest.raises(PolicyError, match=message):
            settings_with(value)


def test_a_placeholder_is_random_and_too_long_to_occur_by_chance():
    first, second = (settings_with("short").secrets[0].placeholder for _ in range(2))
    assert first != second and len(first) == 16


def test_printing_the_proxys_settings_shows_no_secret():
    assert SECRET not in repr(settings_with(SECRET))


def test_the_proxy_is_given_the_system_policys_allowlist(tmp_path, monkeypatch):
    monkeypatch.setattr(paths, "SYSTEM_POLICY", tmp_path / "policy.toml")
    assert settings_with(SECRET).system_allow is None
    put(paths.SYSTEM_POLICY, '[network]\nallow = ["*.test"]\n')
    assert list(settings_with(SECRET).system_allow) == ["*.test"]
