import tomllib

import pytest

from sandbox import Policy, PolicyError

TUNNEL = 'network.tunnel = ["*.a.test:443"]\n'
# Each case has a config with a gap, a value that is accepted there, and one that is refused.
CASES = {
    "unknown_key": ('network.%s = ["a.test"]', "deny", "denny"),
    "bad_rule": ('network.deny = ["%s"]', "*.a.test", "a*.test"),
    "secret_for_every_host": ('secrets.A = ["%s"]', "*.a.test", "*"),
    "secret_with_a_path": ('secrets.A = ["%s"]', "a.test", "a.test/x"),
    "tunnel_with_a_method": ('network.tunnel = ["%s"]', "a.test", "GET a.test"),
    "secret_in_a_tunnel": (TUNNEL + 'secrets.A = ["%s"]', "b.a.test:8443", "b.a.test"),
    "wider_secret_in_a_tunnel": (TUNNEL + 'secrets.A = ["%s"]', "*.b.test", "*.test"),
    "path_denied_in_a_tunnel": (TUNNEL + 'network.deny = ["%s"]', "b.a.test", "b.a.test/x"),
    "resolve_to_a_name": ('network.resolve.a = "%s"', "192.0.2.1", "b.test"),
    "nul": ('env.set.A = "%s"', "a", "a\\u0000b"),
    "empty_path": ('filesystem.write = ["%s"]', ".", " "),
    "variable_name": ('env.set."%s" = "a"', "A", "A=B"),
    "zero_timeout": ("limits.timeout = %s", "1", "0"),
    "unknown_unit": ('limits.timeout = "%s"', "1m", "1x"),
    "negative_size": ("limits.upload = %s", "1", "-1"),
    "model_url_with_a_password": ('agent.base_url = "http://%s"', "a.test", "me:fake@a.test"),
    "collector_with_a_password": ('audit.forward = ["https://%s"]', "a.test", "me:fake@a.test"),
    "collector_scheme": ('audit.forward = ["%s://a.test"]', "syslog+tls", "ftp"),
    "header_injection": ('audit.forward = [{url = "https://a.test", headers.A = "%s"}]', "a", "a\\r\\nB: b"),
    "relative_ca": ('audit.forward = [{url = "https://a.test", ca = "%s"}]', "/ca.pem", "ca.pem"),
    "ca_without_tls": ('audit.forward = [{url = "%s://a.test", ca = "/ca.pem"}]', "https", "http"),
    "permission_rule": ('permissions.deny = ["%s"]', "Bash(rm *)", "Bash(rm *"),
    "server_name": ('mcp."%s".command = ["a"]', "a", "../a"),
    "hook_matcher": ('hooks.PreToolUse = [{command = "a", matcher = "%s"}]', "(Edit)", "(Edit"),
}


@pytest.mark.parametrize("case", CASES)
def test_an_unsafe_or_ineffective_setting_is_refused(case):
    config, accepted, refused = CASES[case]
    Policy(**tomllib.loads(config % accepted))
    with pytest.raises(PolicyError):
        Policy(**tomllib.loads(config % refused))


def test_a_policy_cannot_be_changed_after_it_is_validated():
    with pytest.raises(ValueError, match="frozen"):
        Policy().network.allow = ("*",)
