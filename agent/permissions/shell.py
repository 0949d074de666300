"""Splitting a shell command into the parts that rules are matched against. Nothing here runs anything."""

import re
import shlex
from collections.abc import Iterator
from dataclasses import dataclass, field

import tree_sitter_bash
from tree_sitter import Language, Node, Parser

_BASH = Language(tree_sitter_bash.language())
_LONGEST, _DEEPEST, _MOST_WORDS = 200_000, 5, 200

# An allow rule sees past these variables and wrappers, which change no program's identity.
_HARMLESS = re.compile(
    r"(?:CI|DEBUG|TZ|TERM|LANG|LC_[A-Z]+|NO_COLOR|FORCE_COLOR|COLUMNS|NODE_ENV|RUST_LOG|RUST_BACKTRACE"
    r"|PYTHON(?:UNBUFFERED|DONTWRITEBYTECODE|HASHSEED|UTF8)|GOOS|GOARCH|CGO_ENABLED)=[\w.,:=+-]*"
)
_TRANSPARENT = re.compile(
    r"(?:timeout(?: -[sk] ?\w+| --[a-z-]+(?:=\w+)?)* [0-9.]+[smhd]?|nice(?: -n ?-?[0-9]+)?|time(?: -p)?|nohup"
    rf"|stdbuf(?: -[ioe] ?\w+)+|command|env|{_HARMLESS.pattern}) (?!-)"
)
# A deny or ask rule is tried at every word after one of these.
_WRAPPERS = frozenset(
    {
        *("timeout", "nice", "time", "nohup", "stdbuf", "command", "env", "builtin", "exec", "sudo", "doas"),
        *(
            "xargs",
            "find",
            "setsid",
            "ionice",
            "chrt",
            "taskset",
            "flock",
            "watch",
            "busybox",
            "strace",
            "coproc",
        ),
    }
)
_SHELLS = frozenset({"sh", "bash", "dash", "zsh", "ksh", "ash"})
_EXPANSIONS = frozenset(
    {"simple_expansion", "expansion", "command_substitution", "process_substitution", "arithmetic_expansion"}
)
_NOT_FILES = ("/dev/null", "/dev/stdout", "/dev/stderr")


@dataclass(frozen=True)
class Part:
    """One simple command."""

    spellings: tuple[
        str, ...
    ]  # What an allow rule may match. The first is as written, and the last is barest.


@dataclass
class Script:
    parts: list[Part] = field(default_factory=list)
    guises: list[str] = field(default_factory=list)  # All that a deny or ask rule may match.
    writes: list[str | None] = field(
        default_factory=list
    )  # Redirections' files; None is one that is computed.
    opaque: bool = False  # It may run something that is not among the parts.


@dataclass(frozen=True)
class _Word:
    written: str
    value: str
    fixed: bool


def parse(command: str, depth: int = 0) -> Script:
    # The grammar reads a carriage return, or a continuation inside a word, as a space. The shell does not.
    if len(command) > _LONGEST or depth > _DEEPEST:
        return Script(opaque=True)
    root = Parser(_BASH).parse(command.encode(errors="replace")).root_node
    script = Script(opaque=root.has_error or bool(re.search(r"[\r\v\f\0]|\S\\\n\S", command)))
    commands: list[tuple[list[str], list[_Word]]] = []
    for node in _walk(root):
        if node.type == "command":
            prefixes = [_text(child) for child in node.children if child.type == "variable_assignment"]
            named = [*node.children_by_field_name("name"), *node.children_by_field_name("argument")]
            commands.append((prefixes, [_word(child) for child in named]))
        elif _stands_alone(node):
            script.parts.append(Part((_text(node),)))
            script.guises.append(_text(node))
        elif node.type in ("file_redirect", "heredoc_redirect"):
            # The grammar takes the words after a redirection for more of its targets. They are arguments.
            targets = [_word(child) for child in node.children_by_field_name("destination")]
            extra = targets[1:] + [_word(child) for child in node.children_by_field_name("argument")]
            if extra and commands:
                commands[-1][1].extend(extra)
            if targets and _writes_file(node, targets[0].value):
                script.writes.append(targets[0].value if targets[0].fixed else None)
        script.opaque |= _hides_substitution(node)
    for prefixes, words in commands:
        script.parts.append(_part(prefixes, words))
        script.guises += script.parts[-1].spellings
        _unmask(words, script, depth)
    if any(word.value in ("cd", "pushd") for _, words in commands for word in words[:2]):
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
    written = _text(node)
    inner = list(_walk(node))
    if any(each.type in _EXPANSIONS or each.type in ("ansi_c_string", "translated_string") for each in inner):
        return _Word(written, written, False)
    try:
        (value,) = shlex.split(written)
    except ValueError:
        return _Word(written, written, False)
    return _Word(
        written, value, not any(e.type == "word" and re.search(r"[*?\[{$]", _text(e)) for e in inner)
    )


def _stands_alone(node: Node) -> bool:
    """Whether this is no command to the grammar, yet can change what later commands do."""
    if node.type in ("declaration_command", "unset_command", "test_command"):
        return True
    parent = node.parent.type if node.type in ("variable_assignment", "variable_name") and node.parent else ""
    if node.type == "variable_assignment" and parent not in ("command", "declaration_command"):
        return not _text(node)[:1].islower() and not _HARMLESS.fullmatch(_text(node))
    return parent == "for_statement" and not _text(node).islower()


def _writes_file(redirect: Node, target: str) -> bool:
    operator = next((child.type for child in redirect.children if not child.is_named), "")
    return ">" in operator and target not in _NOT_FILES and not (operator == ">&" and target.isdigit())


def _hides_substitution(node: Node) -> bool:
    """The grammar misses some substitutions: in here-documents, in `${...}`, and in nested backquotes."""
    if node.type == "command_substitution":
        return _text(node).startswith("`") and "\\`" in _text(node)
    if node.type == "heredoc_redirect":
        pieces = {child.type: child for child in node.children}
        start, body = pieces.get("heredoc_start"), pieces.get("heredoc_body")
        if not start or not body or re.search(r"['\"\\]", _text(start)):
            return False
        found = sum(each.type in ("command_substitution", "arithmetic_expansion") for each in _walk(body))
        return _count_substitutions(body) > found
    in_expansion = node.type == "raw_string" and node.parent is not None and node.parent.type == "expansion"
    plain = node.type in ("word", "regex", "string_content", "extglob_pattern")
    return (plain or in_expansion) and _count_substitutions(node) > 0


def _count_substitutions(node: Node) -> int:
    return len(re.findall(r"`|\$\(", re.sub(r"\\.", "", _text(node))))


def _part(prefixes: list[str], words: list[_Word]) -> Part:
    spellings = [" ".join([*prefixes, *(word.written for word in words)])]
    # Only quotes that change nothing are dropped, so that one word cannot pass for two.
    plain = (
        word.value if word.fixed and re.fullmatch(r"[^\s=]+", word.value) else word.written for word in words
    )
    spellings.append(" ".join([*prefixes, *plain]))
    while len(spellings) < _MOST_WORDS and (wrapper := _TRANSPARENT.match(spellings[-1])):
        spellings.append(spellings[-1][wrapper.end() :])
    return Part(tuple(dict.fromkeys(spellings)))


def _unmask(words: list[_Word], script: Script, depth: int) -> None:
    """Add each command that these words may run: behind a path, a wrapper, `sh -c` or `eval`."""
    if not words:
        return
    names = [word.value.rpartition("/")[2] for word in words]
    wrapped = names[0] in _WRAPPERS
    script.opaque |= not words[0].fixed and not re.fullmatch(r"[\w.-]+\"?", names[0])
    script.opaque |= wrapped and len(words) > _MOST_WORDS
    for start in range(min(len(words), _MOST_WORDS) if wrapped else 1):
        name, rest = names[start], words[start + 1 :]
        script.guises.append(" ".join([name, *(word.value for word in rest)]))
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
            script.opaque |= start == 0 and all(re.fullmatch(r"-[a-z]*", word.value) for word in rest)
        else:
            continue
        inner = parse(" ".join(word.value for word in code), depth + 1)
        script.guises += inner.guises
        script.opaque |= inner.opaque or not all(word.fixed for word in code)
