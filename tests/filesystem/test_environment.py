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


def test_a_choice_of_version_is_passed_and_a_managers_token_is_not():
    chosen = dict.fromkeys(("PATH", "ASDF_NODEJS_VERSION", "MISE_GO_VERSION", "GOTOOLCHAIN"), "x")
    others = dict.fromkeys(("MISE_GITHUB_TOKEN", "__MISE_DIFF", "ASDF_A_VERSION_TOKEN"), "x")
    assert environment.tool_variables(chosen | others) == chosen


def test_a_folder_that_its_tool_writes_is_named_only_if_it_is_in_home():
    assert "GOPATH" in environment.tool_variables({"HOME": "/home/me", "GOPATH": "/home/me/code"})
    assert "GOPATH" not in environment.tool_variables({"HOME": "/home/me", "GOPATH": "/srv/go"})
