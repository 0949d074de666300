from sandbox.policy.suggest import suggest_rules


def test_suggested_rules_name_only_the_hosts_that_were_used():
    events = [
        {"verdict": "allow", "protocol": "http", "rule": "*", "host": "a.test", "port": 443},
        {"verdict": "deny", "fix": "--allow b.test"},
        {"verdict": "deny", "host": "denied.test", "fix": None},
        {"verdict": "deny", "fix": "--resolve c.test=127.0.0.1"},
        {"verdict": "deny", "fix": "--allow 'not\" a rule'"},
        {},
    ]
    assert suggest_rules(events) == {"allow": ["a.test", "b.test"], "tunnel": []}
