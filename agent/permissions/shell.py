"""Splits a shell command into the simple commands that rules are matched against. Nothing is run.

A command with syntax that `shell_syntax` does not know is marked as unparseable. No allow pattern matches such a
command, and it needs approval if a deny or ask pattern exists.
"""

import re
from dataclasses import dataclass, field

import tree_sitter_bash
from tree_sitter import Language, Node, Parser

from .shell_syntax import (
    LOCAL_NAME,
    MISREAD,
    WRAPPERS,
    as_builtin,
    is_known_command,
    is_known_syntax,
    is_spaced,
)
from .shell_words import Word, node_text, read_word, walk

_BASH = Language(tree_sitter_bash.language())
_MAX_LENGTH, _MAX_DEPTH, _MAX_WORDS = 200_000, 5, 200

# An allow rule ignores these variables and wrappers, which do not change which program runs.
_HARMLESS_ASSIGNMENT = re.compile(
    r"(?:CI|DEBUG|TZ|TERM|LANG|LC_[A-Z]+|NO_COLOR|FORCE_COLOR|COLUMNS|NODE_ENV|RUST_LOG|RUST_BACKTRACE"
    r"|PYTHON(?:UNBUFFERED|DONTWRITEBYTECODE|HASHSEED|UTF8)|GOOS|GOARCH|CGO_ENABLED)=[\w.,:=+-]*"
)
_HARMLESS_PREFIX = re.compile(
    r"(?:timeout(?: -[sk] ?\w+| --[a-z-]+(?:=\w+)?)* [0-9.]+[smhd]?|nice(?: -n ?-?[0-9]+)?|time(?: -p)?|nohup"
    rf"|stdbuf(?: -[ioe] ?\w+)+|command|env|{_HARMLESS_ASSIGNMENT.pattern}) (?!-)"
)
_SHELLS = frozenset({"sh", "bash", "dash", "zsh", "ksh", "ash"})
_NOT_FILES = ("/dev/null", "/dev/stdout", "/dev/stderr")


@dataclass(frozen=True)
class SimpleCommand:
    # What an allow rule may match: first as written, then without needless quotes and harmless prefixes.
    allow_candidates: tuple[str, ...]


@dataclass
class Script:
    commands: list[SimpleCommand] = field(default_factory=list)
    # Every text that a deny or ask rule is tried on.
    deny_candidates: list[str] = field(default_factory=list)
    # The files that redirections write. None stands for a path that is only known at run time.
    writes: list[str | None] = field(default_factory=list)
    unparseable: bool = False  # It may run something that is not in `commands`.

    def add_statement(self, text: str) -> None:
        """Add something that is no simple command, but needs a rule as one does."""
        self.commands.append(SimpleCommand((text,)))
        self.deny_candidates.append(text)


def parse(command: str, depth: int = 0) -> Script:
    if len(command) > _MAX_LENGTH or depth > _MAX_DEPTH:
        return Script(unparseable=True)
    source = command.encode(errors="replace")
    root = Parser(_BASH).parse(source).root_node
    script = Script(unparseable=root.has_error or bool(MISREAD.search(command)))
    script.unparseable |= not is_known_syntax(root, source)
    found: dict[Node, list[Word]] = {}
    for node in walk(root):
        if node.type == "command":
            named = [*node.children_by_field_name("name"), *node.children_by_field_name("argument")]
            found[node] = [read_word(child) for child in named]
        elif node.type in ("file_redirect", "heredoc_redirect"):
            # The grammar drops the `-` of `python - <<END`.
            skipped = source[(node.prev_sibling or node).end_byte : node.start_byte]
            if arguments := [Word("-", "-", True)] * skipped.count(b"-") + _add_redirection(node, script):
                owner = _redirected_command(node)
                script.unparseable |= owner not in found
                found.get(owner, []).extend(arguments)
        elif _changes_shell_state(node):
            script.add_statement(node_text(node))
    for node, words in found.items():
        assignments = [node_text(child) for child in node.children if child.type == "variable_assignment"]
        script.commands.append(_simple_command(assignments, words))
        script.deny_candidates += script.commands[-1].allow_candidates
        script.unparseable |= not is_known_command(words)
        _add_deny_candidates(words, script, depth)
    # After a change of directory, a relative path could be anywhere.
    names = {word.value for words in found.values() for word in as_builtin(words)[:1]}
    if names & {"cd", "pushd", "popd", "eval", "source", "."}:
        script.writes = [path if path and path.startswith("/") else None for path in script.writes]
    return script


# What a command does besides running programs.


def _changes_shell_state(node: Node) -> bool:
    """Whether the grammar does not call this a command, but it can change what later ones do, as PATH=x does."""
    if node.type in ("declaration_command", "unset_command", "test_command"):
        return True
    parent = node.parent.type if node.type in ("variable_assignment", "variable_name") and node.parent else ""
    if node.type == "variable_assignment" and parent not in ("command", "declaration_command"):
        return not re.match(rf"{LOCAL_NAME}\+?=", node_text(node)) and not _HARMLESS_ASSIGNMENT.fullmatch(
            node_text(node)
        )
    return parent == "for_statement" and not re.fullmatch(LOCAL_NAME, node_text(node))


def _add_redirection(redirect: Node, script: Script) -> list[Word]:
    """Returns the words after it, which the grammar takes for more targets. They are a command's arguments."""
    operator = next((child.type for child in redirect.children if not child.is_named), "")
    named = [*redirect.children_by_field_name("destination"), *redirect.children_by_field_name("argument")]
    words = [read_word(child) for child in named]
    # A file that is open for reading as descriptor 1 or 2 can be written through /dev/stdout or /dev/stderr.
    script.unparseable |= "<" in operator and bool(re.match("[1-9]", node_text(redirect)))
    script.unparseable |= not is_spaced(named)
    if not words or operator in ("<<", "<<-", ">&-", "<&-"):
        return words
    target = words[0]
    if operator in (">&", "<&"):
        # Bash expands what follows `>&` twice.
        script.unparseable |= not re.fullmatch(r"[1-9]|[A-Za-z_./][\w./-]*", target.source)
    # Bash opens a connection for these names.
    script.unparseable |= target.value.startswith(("/dev/tcp/", "/dev/udp/"))
    if "<" in operator:
        if not target.literal and not re.match(r'<\(|"?(?:[\w.]|\$HOME/)', target.source):
            script.add_statement(f"{operator} {target.source}")
    elif target.value not in _NOT_FILES and not (operator == ">&" and target.value.isdigit()):
        is_quoted_tilde = target.value.startswith("~") and not target.source.startswith("~/")
        script.writes.append(target.value if target.literal and not is_quoted_tilde else None)
    return words[1:]


def _redirected_command(redirect: Node) -> Node:
    """The last command of the statement that a redirection follows."""
    node = redirect
    while node.parent and node.type.endswith("_redirect"):
        node = node.parent
    if node.type != "redirected_statement":
        return redirect
    node = node.child_by_field_name("body") or redirect
    while node.type in ("list", "pipeline", "negated_command"):
        node = node.named_children[-1]
    return node


# What rules are matched against.


def _simple_command(assignments: list[str], words: list[Word]) -> SimpleCommand:
    allow_candidates = [" ".join([*assignments, *(word.source for word in words)])]
    # Only quotes that change nothing are dropped, so that one word cannot pass for two.
    plain = (
        word.value if word.literal and re.fullmatch(r"[^\s=]+", word.value) else word.source for word in words
    )
    allow_candidates.append(" ".join([*assignments, *plain]))
    while len(allow_candidates) < _MAX_WORDS and (wrapper := _HARMLESS_PREFIX.match(allow_candidates[-1])):
        allow_candidates.append(allow_candidates[-1][wrapper.end() :])
    return SimpleCommand(tuple(dict.fromkeys(allow_candidates)))


def _add_deny_candidates(words: list[Word], script: Script, depth: int) -> None:
    """Add each command that these words may run: behind a path, a wrapper, `sh -c` or `eval`."""
    if not words:
        return
    names = [word.value.rpartition("/")[2].removesuffix('"') for word in words]
    wrapped = names[0] in WRAPPERS
    script.unparseable |= wrapped and len(words) > _MAX_WORDS
    for start in range(min(len(words), _MAX_WORDS) if wrapped else 1):
        name, rest = names[start], words[start + 1 :]
        script.deny_candidates.append(" ".join([name, *(word.value for word in rest)]))
        if name == "eval":
            code = rest
        elif name in _SHELLS:
            flag = next(
                (i for i, word in enumerate(rest) if re.fullmatch(r"-[a-z]*c[a-z]*", word.value)), None
            )
            code = (
                [] if flag is None else [word for word in rest[flag:] if not word.value.startswith("-")][:1]
            )
            # With neither a file nor -c, a shell runs whatever is piped to it.
            script.unparseable |= start == 0 and all(re.fullmatch(r"-[a-z]*", word.value) for word in rest)
        else:
            continue
        inner = parse(" ".join(word.value for word in code), depth + 1)
        script.deny_candidates += inner.deny_candidates
        script.unparseable |= inner.unparseable or not all(word.literal for word in code)
