"""Fills in the text of a command or skill: its arguments, its variables and the output of its inline commands."""

import re
import shlex
from collections.abc import Callable, Mapping, Sequence

import tree_sitter_bash
from tree_sitter import Language, Node, Parser

from ...core.tool import ToolError

INLINE_COMMAND = re.compile(
    r"^[ \t]*```![ \t]*\n((?:(?!```).)*)```|(?<!\S)!`([^`\n]+)`", re.DOTALL | re.MULTILINE
)
_PLAIN = re.compile(r"[\w@%+=:,./ -]*")
# Inside these, and no others, the shell reads quotes in the ordinary way.
_ORDINARY = frozenset(
    {
        "program",
        "list",
        "pipeline",
        "command",
        "command_name",
        "concatenation",
        "subshell",
        "compound_statement",
    }
    | {
        "redirected_statement",
        "file_redirect",
        "herestring_redirect",
        "variable_assignment",
        "negated_command",
    }
    | {"if_statement", "elif_clause", "else_clause", "for_statement", "while_statement", "do_group"}
    | {"case_statement", "case_item", "command_substitution", "string", "test_command", "unary_expression"}
    | {"binary_expression"}
)
_QUOTES = {"word": "", "string_content": '"', "raw_string": "'"}


class Template:
    """One use of a text. Each part is scanned once, so nothing in an argument or in output is ever expanded."""

    def __init__(self, text: str, arguments: str, names: Sequence[str], variables: Mapping[str, str]) -> None:
        self._text, self._arguments, self._names, self._variables = text, arguments.strip(), names, variables
        try:
            self._words = shlex.split(self._arguments)
        except ValueError:  # Such as an apostrophe.
            self._words = self._arguments.split()
        named = "".join(f"|{re.escape(name)}" for name in names)
        self._placeholder = re.compile(
            r"(?P<escape>(?<!\\)\\)?\$(?:(?:ARGUMENTS\[(?P<index>\d{1,4})\])|"
            rf"(?P<name>ARGUMENTS|\d{{1,4}}{named})(?!\w)|\{{(?P<variable>\w+)\}})"
        )
        self._took_arguments = False

    @property
    def skips_first_argument(self) -> bool:
        """As does a text that was written for counting from 1."""
        used = {
            match["index"] or match["name"]
            for match in self._placeholder.finditer(self._text)
            if not match["escape"]
        }
        return bool(self._words) and "1" in used and used.isdisjoint(("0", "ARGUMENTS", *self._names))

    def prose(self) -> str:
        """The text with its arguments, and without its inline commands."""
        return self._placeholder.sub(self._as_text, INLINE_COMMAND.sub("", self._text))

    def render(self, run: Callable[[str], str]) -> str:
        """`run` returns a command's output. Raises ToolError, before any runs, if one cannot take its arguments."""
        first, *rest = INLINE_COMMAND.split(self._text)
        commands = [
            self._command(block or inline or "") for block, inline in zip(rest[::3], rest[1::3], strict=True)
        ]
        text = self._placeholder.sub(self._as_text, first)
        for command, after in zip(commands, rest[2::3], strict=True):
            text += (command and run(command)) + self._placeholder.sub(self._as_text, after)
        return (
            text if self._took_arguments or not self._arguments else f"{text}\n\nARGUMENTS: {self._arguments}"
        )

    def _value(self, match: re.Match[str]) -> str | None:
        """None leaves the placeholder as it is."""
        name = match["index"] or match["name"] or match["variable"]
        if match["variable"] and name != "ARGUMENTS":
            return self._variables.get(name)
        if name == "ARGUMENTS":
            value = self._arguments
        elif name in self._names:
            value = "".join(self._words[self._names.index(name) :][:1])
        elif int(name) < len(self._words):
            value = self._words[int(name)]
        else:
            return None
        self._took_arguments = True
        return value

    def _as_text(self, match: re.Match[str]) -> str:
        if match["escape"] and not match["variable"]:
            return match[0][1:]
        value = self._value(match)
        return match[0] if value is None else (match["escape"] or "") + value

    def _command(self, source: str) -> str:
        """Values go in as quoted text, against command injection by an argument."""
        source = source.strip()
        masked = self._placeholder.sub(lambda match: "x" * len(match[0].encode()), source).encode()
        root = Parser(Language(tree_sitter_bash.language())).parse(masked).root_node

        def quoted(match: re.Match[str]) -> str:
            start = len(source[: match.start()].encode())
            node = root.descendant_for_byte_range(start, start + 1) or root
            is_awk_field = node.type == "raw_string" and (match["name"] or "").isdigit()
            if match["escape"] or is_awk_field or (value := self._value(match)) is None:
                return match[0]
            is_variable = match["variable"] in self._variables
            if not is_variable and _starts_a_command(node, masked[:start]):
                raise ToolError(f"{match[0]} would be run as a command, in: {source}")
            if _PLAIN.fullmatch(value) and (node.type != "word" or " " not in value):
                return value
            if root.has_error or not _is_ordinary(node) or source[: match.start()].endswith("\\"):
                raise ToolError(f"the value of {match[0]} cannot be quoted safely, in: {source}")
            is_whole = "ARGUMENTS" in (match["name"], match["variable"])
            in_command = node.parent and node.parent.type in ("command", "for_statement")
            words = self._words if is_whole and node.type == "word" and in_command else [value]
            return _QUOTES[node.type] + shlex.join(words) + _QUOTES[node.type]

        return self._placeholder.sub(quoted, source)


def _lineage(node: Node) -> list[Node]:
    nodes = [node]
    while parent := nodes[-1].parent:
        nodes.append(parent)
    return nodes


def _is_ordinary(node: Node) -> bool:
    return node.type in _QUOTES and all(
        above.type in _ORDINARY and not (above.text or b"").startswith((b"`", b"[[", b"(("))
        for above in _lineage(node)[1:]
    )


def _starts_a_command(node: Node, before: bytes) -> bool:
    return any(
        above.type == "command_name" and not before[above.start_byte :].strip(b"\"'")
        for above in _lineage(node)
    )
