"""Splits a shell command into the simple commands that rules are matched against. Nothing is run.

Where the tree-sitter grammar and the shell may disagree, the command is marked as unparseable. No allow
pattern matches such a command, and it needs approval if a deny or ask pattern exists.
"""

import re
import shlex
from collections.abc import Iterator
from dataclasses import dataclass, field

import tree_sitter_bash
from tree_sitter import Language, Node, Parser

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
# Programs that run other programs. A deny or ask rule is tried at every word after one of these.
_WRAPPERS = frozenset(
    "timeout nice time nohup stdbuf command env builtin exec sudo doas xargs find setsid ionice chrt taskset "
    "flock watch busybox strace coproc".split()
)
_SHELLS = frozenset({"sh", "bash", "dash", "zsh", "ksh", "ash"})
_EXPANSIONS = frozenset(
    {"simple_expansion", "expansion", "command_substitution", "process_substitution", "arithmetic_expansion"}
)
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


@dataclass(frozen=True)
class _Word:
    source: str
    value: str  # With quotes removed.
    literal: bool  # It has no expansion or glob, so `value` is what the shell will use.


def parse(command: str, depth: int = 0) -> Script:
    if len(command) > _MAX_LENGTH or depth > _MAX_DEPTH:
        return Script(unparseable=True)
    root = Parser(_BASH).parse(command.encode(errors="replace")).root_node
    # The grammar reads a carriage return, or a continuation inside a word, as a space. The shell does not.
    script = Script(unparseable=root.has_error or bool(re.search(r"[\r\v\f\0]|\S\\\n\S", command)))
    found: list[tuple[list[str], list[_Word]]] = []
    for node in _walk(root):
        if node.type == "command":
            assignments = [_text(child) for child in node.children if child.type == "variable_assignment"]
            named = [*node.children_by_field_name("name"), *node.children_by_field_name("argument")]
            found.append((assignments, [_word(child) for child in named]))
        elif _changes_shell_state(node):
            script.commands.append(SimpleCommand((_text(node),)))
            script.deny_candidates.append(_text(node))
        elif node.type in ("file_redirect", "heredoc_redirect"):
            # The grammar takes the words after a redirection for more of its targets. They are arguments.
            targets = [_word(child) for child in node.children_by_field_name("destination")]
            extra = targets[1:] + [_word(child) for child in node.children_by_field_name("argument")]
            if extra and found:
                found[-1][1].extend(extra)
            if targets and _writes_file(node, targets[0].value):
                script.writes.append(targets[0].value if targets[0].literal else None)
        script.unparseable |= _has_missed_substitution(node)
    for assignments, words in found:
        script.commands.append(_simple_command(assignments, words))
        script.deny_candidates += script.commands[-1].allow_candidates
        _add_deny_candidates(words, script, depth)
    # After a change of directory, a relative path could be anywhere.
    if any(word.value in ("cd", "pushd") for _, words in found for word in words[:2]):
        script.writes = [path if path and path.startswith("/") else None for path in script.writes]
    return script


def _walk(root: Node) -> Iterator[Node]:
    pending = [root]
    while pending:
        node = pending.pop()
        yield node
        pending += reversed(node.named_children)


def _text(node: Node) -> str:
    return (node.text or b"").decode(errors="replace")


def _word(node: Node) -> _Word:
    source = _text(node)
    inner = list(_walk(node))
    if any(
        child.type in _EXPANSIONS or child.type in ("ansi_c_string", "translated_string") for child in inner
    ):
        return _Word(source, source, False)
    try:
        (value,) = shlex.split(source)
    except ValueError:
        return _Word(source, source, False)
    has_glob = any(child.type == "word" and re.search(r"[*?\[{$]", _text(child)) for child in inner)
    return _Word(source, value, not has_glob)


def _changes_shell_state(node: Node) -> bool:
    """Whether the grammar does not call this a command, but it can change what later ones do, as PATH=x does."""
    if node.type in ("declaration_command", "unset_command", "test_command"):
        return True
    parent = node.parent.type if node.type in ("variable_assignment", "variable_name") and node.parent else ""
    if node.type == "variable_assignment" and parent not in ("command", "declaration_command"):
        return not _text(node)[:1].islower() and not _HARMLESS_ASSIGNMENT.fullmatch(_text(node))
    return parent == "for_statement" and not _text(node).islower()


def _writes_file(redirect: Node, target: str) -> bool:
    operator = next((child.type for child in redirect.children if not child.is_named), "")
    return ">" in operator and target not in _NOT_FILES and not (operator == ">&" and target.isdigit())


def _has_missed_substitution(node: Node) -> bool:
    """The grammar misses some substitutions: in here-documents, in `${...}`, and in nested backquotes."""
    if node.type == "command_substitution":
        return _text(node).startswith("`") and "\\`" in _text(node)
    if node.type == "heredoc_redirect":
        pieces = {child.type: child for child in node.children}
        start, body = pieces.get("heredoc_start"), pieces.get("heredoc_body")
        if not start or not body or re.search(r"['\"\\]", _text(start)):
            return False
        found = sum(child.type in ("command_substitution", "arithmetic_expansion") for child in _walk(body))
        return _count_substitutions(body) > found
    in_expansion = node.type == "raw_string" and node.parent is not None and node.parent.type == "expansion"
    plain = node.type in ("word", "regex", "string_content", "extglob_pattern")
    return (plain or in_expansion) and _count_substitutions(node) > 0


def _count_substitutions(node: Node) -> int:
    return len(re.findall(r"`|\$\(", re.sub(r"\\.", "", _text(node))))


def _simple_command(assignments: list[str], words: list[_Word]) -> SimpleCommand:
    allow_candidates = [" ".join([*assignments, *(word.source for word in words)])]
    # Only quotes that change nothing are dropped, so that one word cannot pass for two.
    plain = (
        word.value if word.literal and re.fullmatch(r"[^\s=]+", word.value) else word.source for word in words
    )
    allow_candidates.append(" ".join([*assignments, *plain]))
    while len(allow_candidates) < _MAX_WORDS and (wrapper := _HARMLESS_PREFIX.match(allow_candidates[-1])):
        allow_candidates.append(allow_candidates[-1][wrapper.end() :])
    return SimpleCommand(tuple(dict.fromkeys(allow_candidates)))


def _add_deny_candidates(words: list[_Word], script: Script, depth: int) -> None:
    """Add each command that these words may run: behind a path, a wrapper, `sh -c` or `eval`."""
    if not words:
        return
    names = [word.value.rpartition("/")[2] for word in words]
    wrapped = names[0] in _WRAPPERS
    script.unparseable |= not words[0].literal and not re.fullmatch(r"[\w.-]+\"?", names[0])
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
