from sandbox.filesystem import environment
from sandbox.policy.models import Env

HOST = dict.fromkeys(("LANG", "PATH", "APP_MODE", "MY_APP_KEY", "APP", "LD_PRELOAD", "SSH_AUTH_SOCK"), "x")


def test_only_allowlisted_variables_are_passed_by_default():
    assert environment.tool_variables(HOST) == {"PATH": "x"}
    assert environment.default_variables(HOST, "/home/me").keys() - {"TAR_OPTIONS"} == {"LANG", "HOME"}
    assert environment.requested_variables(Env(), HOST) == {}


def test_a_kept_pattern_must_match_the_whole_name():
    assert list(environment.requested_variables(Env(keep=["APP"]), HOST)) == ["APP"]
    assert list(environment.requested_variables(Env(keep=["APP_*"]), HOST)) == ["APP_MODE"]
