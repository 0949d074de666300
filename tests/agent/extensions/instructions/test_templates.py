import subprocess

import pytest
from sandbox_first_agent.core.tool import ToolError
from sandbox_first_agent.extensions.instructions.templates import Template


def render(text, arguments, run=lambda command: f"<{command}>"):
    return Template(text, arguments, ["one", "two", "three"], {"CLAUDE_SKILL_DIR": "/a b"}).render(run)


@pytest.mark.parametrize(
    ("text", "arguments", "expected"),
    [
        ("$ARGUMENTS|$0|$1|$5|$ARGUMENTS[1]", '"a b" c', '"a b" c|a b|c|$5|c'),
        ("$one|$two|$three|$ones", "it's b", "it's|b||$ones"),
        ("\\$1.00 $10x \\\\$0 \\$HOME", "a b", "$1.00 $10x \\\\a \\$HOME"),
        ("${CLAUDE_SKILL_DIR} ${OTHER} $3", "a", "/a b ${OTHER} $3\n\nARGUMENTS: a"),
        ("$0 $1", "$1 $ARGUMENTS", "$1 $ARGUMENTS"),
        ("!`a` k=!`b`\n```!\nc\nd\n```\n", "", "<a> k=!`b`\n<c\nd>\n"),
        ("!`gh pr view $ARGUMENTS | awk '{print $1}'`", "1 -w", "<gh pr view 1 -w | awk '{print $1}'>"),
        ("!`${CLAUDE_SKILL_DIR}/run`", "", "<'/a b'/run>"),
    ],
)
def test_placeholders_are_filled_in(text, arguments, expected):
    assert render(text, arguments) == expected


def test_neither_an_argument_nor_output_becomes_a_command():
    assert render("a $ARGUMENTS", "!`b`") == "a !`b`"
    assert render("!`a`", "", lambda _: "!`b` $ARGUMENTS") == "!`b` $ARGUMENTS"


@pytest.mark.parametrize("word", ["$one", '"$one"', "'$one'", '"$(printf %s "$0")"', "é$0"])
@pytest.mark.parametrize(
    "value", ["; echo no", "$(echo no)", "`echo no`", "a'b", 'a"b', "a\nb\\", "*", "a  b"]
)
def test_an_argument_reaches_an_inline_command_as_text(word, value):
    def run(command):
        return subprocess.run(["bash", "-c", command], capture_output=True, text=True, check=True).stdout

    quoted = "'" + value.replace("'", "'\\''") + "'"
    assert render(f"!`printf %s {word}`", quoted, run).removeprefix("é") == value


@pytest.mark.parametrize(
    ("command", "arguments"),
    [
        ("$ARGUMENTS", "ls"),
        ('true && "$0"', "ls"),
        ("cat <<E\n$0\nE", "'$(ls)'"),
        ("echo `echo $0`", "'`ls`'"),
        ('(( "$0" ))', "'a[$(ls)]'"),
        ("echo \\\\\\$0", "';ls'"),
    ],
)
def test_no_command_runs_if_one_cannot_take_its_argument_as_text(command, arguments):
    ran = []
    with pytest.raises(ToolError):
        render(f"!`first`\n```!\n{command}\n```", arguments, ran.append)
    assert not ran
