"""Splits a shell command into the simple commands that rules are matched against. Nothing is run.

Only syntax that is known to run nothing else is taken apart. Any other command is marked as unparseable. No allow
pattern matches such a command, and it needs approval if a deny or ask pattern exists. The tree-sitter grammar and
bash disagree in places, so each token, and the text between tokens, is checked against how bash reads it.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import dropwhile, pairwise

import tree_sitter_bash
from tree_sitter import Language, Node, Parser

_BASH = Language(tree_sitter_bash.language())
_MAX_LENGTH, _MAX_DEPTH, _MAX_WORDS = 200_000, 5, 200

_NAME = r"[A-Za-z_][A-Za-z0-9_]*"
_PARAMETER = rf"(?:{_NAME}|[0-9]+|[@*#?$!-])"
_PLAIN_TEXT = r"""(?:[^ \t\n'"`$\\;&|<>()]|\\.)+"""
_QUOTED_TEXT = r"(?:[^`$\\]|\\[\s\S]|\$(?![({\[$]|\\\n))*"
# Bash evaluates a variable's value as code in arithmetic, in a subscript or an offset, and in ${!a} and ${a@P}.
# ${a:=b} assigns. So these forms take only numbers, and only operators that neither evaluate nor assign.
_EXPANSION = (
    rf"\$\{{(?:#?{_NAME}(?:\[(?:[@*]|-?[0-9]+)\])?|[0-9]+|[@*#?])"
    rf"""(?::[0-9]+(?::-?[0-9]+)?|(?::?[-+?]|[#%/^,])(?:[^\n'"`$\\(){{}}]|\$\w|\$\{{\w+\}}|\\[./ *])*)?\}}"""
)
# The nodes that hold no command, each with the text that it may have.
_TOKENS = {
    "word": _PLAIN_TEXT,
    "extglob_pattern": _PLAIN_TEXT,
    "regex": r"[\w.*+?^/:,=\[\]-]+\$?",
    "number": r"-?[0-9]\w*",
    "brace_expression": r"\{[0-9]+\.\.[0-9]+\}",
    "raw_string": r"'[^']*'",
    "ansi_c_string": r"\$'(?:[^'\\]|\\[\s\S])*'",
    "simple_expansion": rf"\s*\${_PARAMETER}",
    "expansion": rf"\s*{_EXPANSION}",
    "arithmetic_expansion": r"\s*\$\(\((?:[0-9 +*/%-]|\([0-9 +*/%-]*\))*\)\)",
    "variable_name": _NAME,
    "file_descriptor": r"[0-9]",
    "test_operator": r"-[a-zA-Z]{1,2}",
    "comment": r"#.*",
    "heredoc_start": r"""\\?[\w-]+|'[\w -]+'|"[\w -]+\"""",
    "heredoc_end": r"[\w -]+",
}
# The grammar reads a continuation inside a word as a space. Bash does not.
_SPACE = r"[ \t]|(?<=[ \t])\\\n|\\\n(?=[ \t])"
# The nodes that hold others, each with the text that may lie between those: its keywords and operators.
_BETWEEN = {
    **dict.fromkeys(("command_name", "concatenation"), r"\$?"),
    "variable_assignment": r"(?:\+?=)?",
    "string": _QUOTED_TEXT.replace("[^`", '[^"`'),
    "heredoc_body": _QUOTED_TEXT,
    **{
        kind: rf"(?:{'|'.join((_SPACE, *words.split()))})*"
        for kinds, words in {
            "command variable_assignments": "",
            "redirected_statement": r"(?<=[^\S\n])-(?=[^\S\n])",
            "program list pipeline": r"\n [;&|]",
            "negated_command": "!",
            "subshell command_substitution process_substitution": r"\n [;&)`] [$<>]?\(",
            "compound_statement": r"\n [;&{}]",
            "if_statement elif_clause else_clause": r"\n [;&] if then elif else fi",
            "for_statement while_statement do_group": r"\n [;&] for in while until done do",
            "case_statement case_item": r"\n [;&|()] case in esac",
            "declaration_command unset_command": "export readonly unset",
            "array": r"\n [()]",
            "file_redirect herestring_redirect": "[<>&|-]",
            "heredoc_redirect": r"\n <<-? && \|\|",
            "test_command unary_expression binary_expression": r"[][!] =~? && \|\|",
        }.items()
        for kind in kinds.split()
    },
}
# Control characters are spaces to the grammar, or have a meaning inside bash. And a range such as {Z..a} yields a
# backslash and a backquote, which bash then obeys.
_MISREAD = re.compile(r"[\0-\x08\v-\x1a\x1c-\x1f\x7f]|\{(?:[A-Z]\.\.[a-z]|[a-z]\.\.[A-Z])")
_QUOTING = re.compile(r"""'([^']*)'|"((?:[^"\\]|\\[\s\S])*)"|\\(.)""")
_KEYWORDS = frozenset(
    "! [[ ]] { } case coproc do done elif else esac fi for function if in select then until while".split()
)

# A script's own variables. Programs read upper-case ones, and also http_proxy, npm_config_registry and the like.
_LOCAL_NAME = r"(?!\w*(?i:proxy|config)|npm_|yarn_|histchars)(?:_|[a-z]\w*)"
# Bash evaluates what is assigned to these, at once or later.
_EVALUATED_NAME = re.compile(r"BASH\w*|ENV|PS[0-4]|PROMPT_COMMAND|S?RANDOM|SECONDS|OPTIND|HISTCMD|MAILCHECK")
# The builtins that can evaluate an argument, or change what a later command means. Each has the arguments with
# which it does not, as a pattern for their values with a space before each.
_BUILTINS = {
    **dict.fromkeys(
        "alias bind compgen complete declare enable fc getopts history let local mapfile readarray typeset "
        "export readonly".split(),
        "",
    ),
    "hash": "(?: -r)?",
    "jobs": "(?: -[lprs]+)?",
    "read": rf"(?: -[rs]+| -[rs]*[dnNt] [^ ]*)*(?: {_LOCAL_NAME})*",
    "set": r"(?: [-+][eufvxCE]*(?:o (?:pipefail|errexit|nounset|xtrace|noglob))?)*",
    "shopt": "(?: -[suq]| nullglob| dotglob| globstar| failglob| nocaseglob)*",
    "unset": rf"(?: -[fv])?(?: {_NAME})*",
    "trap": " (?:-[lp]|-? [A-Z0-9 ]+)",
    "wait": r"(?: -n| %?[0-9]+| \$!)*",
}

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
    "flock watch busybox strace".split()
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

    def add_statement(self, text: str) -> None:
        """Add something that is no simple command, but needs a rule as one does."""
        self.commands.append(SimpleCommand((text,)))
        self.deny_candidates.append(text)


@dataclass(frozen=True)
class _Word:
    source: str
    value: str  # With quotes removed.
    literal: bool  # It has no expansion or glob, so `value` is what the shell will use.

    @property
    def is_single(self) -> bool:
        """Whether it stays one word when it is expanded."""
        return self.literal or bool(re.fullmatch(r'"[^"@]*"|\$[?#]|\$HOME/[\w./-]*', self.source))


def parse(command: str, depth: int = 0) -> Script:
    if len(command) > _MAX_LENGTH or depth > _MAX_DEPTH:
        return Script(unparseable=True)
    source = command.encode(errors="replace")
    root = Parser(_BASH).parse(source).root_node
    script = Script(unparseable=root.has_error or bool(_MISREAD.search(command)))
    script.unparseable |= not _is_known_syntax(root, source)
    found: dict[Node, list[_Word]] = {}
    for node in _walk(root):
        if node.type == "command":
            named = [*node.children_by_field_name("name"), *node.children_by_field_name("argument")]
            found[node] = [_word(child) for child in named]
        elif node.type in ("file_redirect", "heredoc_redirect"):
            # The grammar drops the `-` of `python - <<END`.
            skipped = source[(node.prev_sibling or node).end_byte : node.start_byte]
            if arguments := [_Word("-", "-", True)] * skipped.count(b"-") + _add_redirection(node, script):
                owner = _redirected_command(node)
                script.unparseable |= owner not in found
                found.get(owner, []).extend(arguments)
        elif _changes_shell_state(node):
            script.add_statement(_text(node))
    for node, words in found.items():
        assignments = [_text(child) for child in node.children if child.type == "variable_assignment"]
        script.commands.append(_simple_command(assignments, words))
        script.deny_candidates += script.commands[-1].allow_candidates
        script.unparseable |= not _is_known_command(words)
        _add_deny_candidates(words, script, depth)
    # After a change of directory, a relative path could be anywhere.
    names = {word.value for words in found.values() for word in _as_builtin(words)[:1]}
    if names & {"cd", "pushd", "popd", "eval", "source", "."}:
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
    if any(child.type in _EXPANSIONS or child.type == "ansi_c_string" for child in _walk(node)):
        return _Word(source, source, False)
    unquoted = "".join(_text(child) for child in _walk(node) if child.type in ("word", "brace_expression"))
    has_glob = re.search(r"[*?\[]|\{(?!\})", unquoted) or re.match(r"~[-+0-9]", source)
    return _Word(source, _QUOTING.sub(_unquote, source), not has_glob)


def _unquote(quoted: re.Match[str]) -> str:
    return quoted[1] or quoted[3] or re.sub(r'\\\n|\\([$`"\\])', r"\1", quoted[2] or "")


# Syntax that is known to run nothing but the commands in it.


def _is_known_syntax(root: Node, source: bytes) -> bool:
    pending = [root]
    while pending:
        node = pending.pop()
        if not _is_known_in_context(node, source):
            return False
        if node.type in _TOKENS:
            if not re.fullmatch(_TOKENS[node.type], _text(node)):
                return False
        elif node.type != "heredoc_body" or not _is_quoted_heredoc(node):
            inner = [child for child in node.named_children if not child.type.endswith("_content")]
            if node.type not in _BETWEEN or not all(
                re.fullmatch(_BETWEEN[node.type], text) for text in _between(node, inner, source)
            ):
                return False
            pending += inner
    return True


def _between(node: Node, inner: list[Node], source: bytes) -> Iterator[str]:
    quote = node.type == "string"
    start, end = (
        (node.start_byte + quote, node.end_byte - quote) if node.type != "program" else (0, len(source))
    )
    edges = [start, *(edge for child in inner for edge in child.byte_range), end]
    return (source[a:b].decode(errors="replace") for a, b in zip(edges[::2], edges[1::2], strict=True))


def _is_known_in_context(node: Node, source: bytes) -> bool:
    text, (start, end) = _text(node), node.byte_range
    before, after = source[max(start - 2, 0) : start], source[end : end + 1]
    match node.type:
        case "comment":
            return bool(re.search(rb"(?:^|(?<!\\)[ \t\n;&|(])\Z", before))
        case "word":
            return not text.startswith("#") or bool(re.search(rb"""[\w'"}]\Z""", before))
        case "concatenation" | "command_name":
            # Brace expansion comes first, so it could join a lone `$` to what follows.
            return all(child.type != "$" for child in node.children[:-1]) and not (
                node.children[-1].type == "$" and after.strip()
            )
        case "simple_expansion":
            return not (text.endswith("$$") and after in (b"(", b"{", b"[", b"'"))
        case "command" | "variable_assignments":
            return _is_spaced(node.children)
        case "subshell" | "command_substitution":
            # `((` starts arithmetic. Bash ends a backquote at the next one, whatever quotes it, and unescapes it.
            return not re.match(r"\s*(?:\$?\(\(|\$`|`[^`]*[\\#<]|`[^`]*`[\s\S])", text)
        case "compound_statement" | "negated_command":
            return text[1:2] in (" ", "\t", "\n")  # `{}` and `!a` are programs' names.
        case "variable_name":
            return not _EVALUATED_NAME.fullmatch(text)
        case "array":
            return not any(_text(element).startswith("[") for element in node.named_children)
        case "declaration_command" | "unset_command":
            # Options and quoted names can lead to arithmetic, as in `unset 'a[b]'`.
            only_names = all(child.type.startswith("variable_") for child in node.named_children)
            return only_names and _is_spaced(node.children)
        case "file_redirect" | "herestring_redirect":
            return not before.endswith(b"}")  # `{name}>file` assigns.
        case "heredoc_redirect":
            return not before.endswith(b"}") and _ends_as_in_bash(node, source)
        case "test_command":
            return _is_known_test(node)
    return True


def _is_spaced(words: list[Node]) -> bool:
    """The grammar splits some words in two."""
    return all(a.end_byte < b.start_byte or b.type.endswith("_redirect") for a, b in pairwise(words))


def _is_quoted_heredoc(body: Node) -> bool:
    siblings = body.parent.children if body.parent else ()
    return any(node.type == "heredoc_start" and _text(node)[0] in "'\"\\" for node in siblings)


def _ends_as_in_bash(heredoc: Node, source: bytes) -> bool:
    """For bash, the body runs from the next line to the first that is exactly the delimiter."""
    pieces = {child.type: child for child in heredoc.children}
    if not {"heredoc_start", "heredoc_body", "heredoc_end"} <= pieces.keys():
        return False
    start, body, end = pieces["heredoc_start"], pieces["heredoc_body"], pieces["heredoc_end"]
    line_end = source.find(b"\n", start.end_byte)
    delimiter = re.escape(_text(start).strip("'\"\\").encode())
    # Inside `$(...)`, a line such as `END)` ends it too.
    last = re.compile(rb"\n([ \t]*)%b(?=(\n|\Z)|.*\))" % delimiter).search(source, line_end)
    return (
        last is not None
        and last.end() == end.end_byte
        and last[2] is not None
        and not last[1].strip(b"\t" if "<<-" in pieces else b"")
        and all(child.end_byte <= line_end for child in heredoc.children if child not in (body, end))
        and not source[line_end : body.start_byte].strip()
        and b"\\\n" not in source[start.end_byte : line_end + 1 if _is_quoted_heredoc(body) else end.end_byte]
    )


def _is_known_test(test: Node) -> bool:
    pending, tokens = [test], []
    while pending:
        node = pending.pop()
        if node.type in ("test_command", "unary_expression", "binary_expression"):
            pending += reversed(node.children)
        else:
            tokens.append(node)
    if not _is_spaced(tokens):
        return False
    words = [_word(token) if token.is_named else _Word(_text(token), _text(token), True) for token in tokens]
    if words[0].source == "[":
        return not any(word.source in ("&&", "||") for word in words) and _is_known_test_call(words[1:-1])
    # In `[[`, the operands of a numeric comparison are arithmetic.
    text = " ".join(word.source for word in words)
    text = re.sub(r"(?<= )(?:[0-9]+|\$[?#]) -(?:eq|ne|[lg][te]) [0-9]+(?= )", "", text)
    return not re.search(r" (?:-(?:v|eq|ne|[lg][te])|\]\]) ", text)


def _is_known_test_call(arguments: list[_Word]) -> bool:
    """`test -v NAME` evaluates a subscript in the name, and any expansion may turn out to be `-v`."""
    return all(word.is_single for word in arguments) and all(
        operand.literal and "[" not in operand.value
        for operator, operand in pairwise(arguments)
        if operator.value == "-v" or not operator.literal
    )


def _is_known_command(words: list[_Word]) -> bool:
    """Whether the program's name is known, and it is no builtin that may run one of these arguments."""
    if [word.source for word in words[:2]] == ["command", "-v"]:
        return True
    program = list(dropwhile(_comes_before_program, words))[:1]
    if any(
        not word.literal and not (word.is_single and re.search(r'/[\w.-]+"?$', word.source))
        for word in program
    ):
        return False
    if not (words := _as_builtin(words)):
        return True
    name, arguments = words[0].value, words[1:]
    if words[0].source in _KEYWORDS or re.match(r"\w+(?:\+?=|\[)", words[0].source):
        return False
    if name in ("test", "["):
        return _is_known_test_call(arguments)
    if name == "printf":
        # `-v NAME` and `%n` assign.
        formats = [word for word in arguments[:2] if word.source != "--"][:1]
        return all(
            word.literal and not re.search(r"^-v|%[^%a-zA-Z]*[hjlLtz]*n", word.value) for word in formats
        )
    if name in ("source", "."):
        return all(word.literal and not re.search("(?:dev|proc)/", word.value) for word in arguments[:1])
    values = "".join(" " + word.value.replace(" ", "\0") for word in arguments)
    known = all(word.literal or word.source == "$!" for word in arguments)
    return name not in _BUILTINS or (known and bool(re.fullmatch(_BUILTINS[name], values)))


def _comes_before_program(word: _Word) -> bool:
    """Whether it is a wrapper, or a wrapper's option, duration or variable."""
    setting = r"-|[0-9.]+[smhd]?$|\w+=|\{\}$" if word.literal else r'\w+="[^"@]*"$'
    return word.value in _WRAPPERS - {"find"} or bool(re.match(setting, word.source))


def _as_builtin(words: list[_Word]) -> list[_Word]:
    """Without the leading words after which the shell still looks for a builtin."""
    return list(dropwhile(lambda word: re.fullmatch(r"command|builtin|time|-[p-]*", word.value), words))


# What a command does besides running programs.


def _changes_shell_state(node: Node) -> bool:
    """Whether the grammar does not call this a command, but it can change what later ones do, as PATH=x does."""
    if node.type in ("declaration_command", "unset_command", "test_command"):
        return True
    parent = node.parent.type if node.type in ("variable_assignment", "variable_name") and node.parent else ""
    if node.type == "variable_assignment" and parent not in ("command", "declaration_command"):
        return not re.match(rf"{_LOCAL_NAME}\+?=", _text(node)) and not _HARMLESS_ASSIGNMENT.fullmatch(
            _text(node)
        )
    return parent == "for_statement" and not re.fullmatch(_LOCAL_NAME, _text(node))


def _add_redirection(redirect: Node, script: Script) -> list[_Word]:
    """Returns the words after it, which the grammar takes for more targets. They are a command's arguments."""
    operator = next((child.type for child in redirect.children if not child.is_named), "")
    named = [*redirect.children_by_field_name("destination"), *redirect.children_by_field_name("argument")]
    words = [_word(child) for child in named]
    # A file that is open for reading as descriptor 1 or 2 can be written through /dev/stdout or /dev/stderr.
    script.unparseable |= "<" in operator and bool(re.match("[1-9]", _text(redirect)))
    script.unparseable |= not _is_spaced(named)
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
    names = [word.value.rpartition("/")[2].removesuffix('"') for word in words]
    wrapped = names[0] in _WRAPPERS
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
