"""Reads the words of a parsed shell command: their text, and their value where that is known without running it."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

from tree_sitter import Node

_QUOTING = re.compile(r"""'([^']*)'|"((?:[^"\\]|\\[\s\S])*)"|\\(.)""")
_EXPANSIONS = frozenset(
    {"simple_expansion", "expansion", "command_substitution", "process_substitution", "arithmetic_expansion"}
)


@dataclass(frozen=True)
class Word:
    source: str
    value: str  # With quotes removed.
    literal: bool  # It has no expansion or glob, so `value` is what the shell will use.

    @property
    def is_single(self) -> bool:
        """Whether it stays one word when it is expanded."""
        return self.literal or bool(re.fullmatch(r'"[^"@]*"|\$[?#]|\$HOME/[\w./-]*', self.source))


def walk(root: Node) -> Iterator[Node]:
    pending = [root]
    while pending:
        node = pending.pop()
        yield node
        pending += reversed(node.named_children)


def node_text(node: Node) -> str:
    return (node.text or b"").decode(errors="replace")


def read_word(node: Node) -> Word:
    source = node_text(node)
    if any(child.type in _EXPANSIONS or child.type == "ansi_c_string" for child in walk(node)):
        return Word(source, source, False)
    unquoted = "".join(node_text(child) for child in walk(node) if child.type in ("word", "brace_expression"))
    has_glob = re.search(r"[*?\[]|\{(?!\})", unquoted) or re.match(r"~[-+0-9]", source)
    return Word(source, _QUOTING.sub(_unquote, source), not has_glob)


def _unquote(quoted: re.Match[str]) -> str:
    return quoted[1] or quoted[3] or re.sub(r'\\\n|\\([$`"\\])', r"\1", quoted[2] or "")
