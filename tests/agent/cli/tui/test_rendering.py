import pytest
from sandbox_first_agent.cli.tui.rendering import readable


@pytest.mark.parametrize(
    ("output", "shown"),
    [
        ("\x1b[1;32mok\x1b[0m \x1b(B\x1b[mnext", "ok next"),
        ("one\r\ntwo\r\n", "one\ntwo\n"),
        ("start\n 10%\r 50%\r\x1b[K100%\r", "start\n100%"),
        ("10%\x1b[1G\x1b[0K20%", "20%"),
        ("wait |\b/\b-\bdone", "wait done"),
        ("\x1b]8;;https://example.com\x1b\\link\x1b]8;;\x1b\\", "link"),
        ("\x1b]52;c;eA==\aafter\a", "after"),
        ("\x1b]0;never ended\nnext line", "\nnext line"),
        ("half \x1b[3", "half "),
        ("[b] [1m stays", "[b] [1m stays"),
    ],
)
def test_a_commands_output_reads_as_it_would_on_a_terminal(output, shown):
    assert readable(output) == shown
