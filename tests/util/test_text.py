import pytest

from sandbox.util.text import printable, say


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("plain é 日本 \\", "plain é 日本 \\"),
        ("é\x1b[2J", "é\\x1b[2J"),
        ("a\rb\nc\x07\x7f", "a\\rb\\nc\\x07\\x7f"),
        ("\x9b2J", "\\x9b2J"),
        ("\u202etxt.sh", "\\u202etxt.sh"),
        ("\udc80", "\\udc80"),
    ],
)
def test_printable_escapes_what_a_terminal_would_obey(text, shown):
    assert printable(text) == shown


def test_a_message_is_escaped_and_its_later_lines_cannot_pose_as_new_messages(capsys):
    say("one\x1b[2J\nsandbox: two")
    assert capsys.readouterr().err == "sandbox: one\\x1b[2J\n         sandbox: two\n"
