from sandbox.egress.blocked import Blocked, summary


def test_a_refusal_cannot_inject_terminal_escapes():
    [message] = summary([Blocked("a.test", 443, "why\x1b[2J", "--allow 'a.test/\x1b]52;c;eA==\a'")])
    assert "why" in message and "--allow" in message and not {"\x1b", "\a"} & set(message)
