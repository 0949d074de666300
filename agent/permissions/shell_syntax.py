"""The allowlist of shell syntax and builtins that are known to run nothing but the commands written in them.

The tree-sitter grammar and bash disagree in places, so each token, and the text between tokens, is checked against
how bash reads it.
"""

import re
from collections.abc import Iterator
from itertools import dropwhile, pairwise

from tree_sitter import Node

from .shell_words import Word, node_text, read_word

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
MISREAD = re.compile(r"[\0-\x08\v-\x1a\x1c-\x1f\x7f]|\{(?:[A-Z]\.\.[a-z]|[a-z]\.\.[A-Z])")
_KEYWORDS = frozenset(
    "! [[ ]] { } case coproc do done elif else esac fi for function if in select then until while".split()
)

# A script's own variables. Programs read upper-case ones, and also http_proxy, npm_config_registry and the like.
LOCAL_NAME = r"(?!\w*(?i:proxy|config)|npm_|yarn_|histchars)(?:_|[a-z]\w*)"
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
    "read": rf"(?: -[rs]+| -[rs]*[dnNt] [^ ]*)*(?: {LOCAL_NAME})*",
    "set": r"(?: [-+][eufvxCE]*(?:o (?:pipefail|errexit|nounset|xtrace|noglob))?)*",
    "shopt": "(?: -[suq]| nullglob| dotglob| globstar| failglob| nocaseglob)*",
    "unset": rf"(?: -[fv])?(?: {_NAME})*",
    "trap": " (?:-[lp]|-? [A-Z0-9 ]+)",
    "wait": r"(?: -n| %?[0-9]+| \$!)*",
}
# Programs that run other programs. A deny or ask rule is tried at every word after one of these.
WRAPPERS = frozenset(
    "timeout nice time nohup stdbuf command env builtin exec sudo doas xargs find setsid ionice chrt taskset "
    "flock watch busybox strace".split()
)


def is_known_syntax(root: Node, source: bytes) -> bool:
    pending = [root]
    while pending:
        node = pending.pop()
        if not _is_known_in_context(node, source):
            return False
        if node.type in _TOKENS:
            if not re.fullmatch(_TOKENS[node.type], node_text(node)):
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
    text, (start, end) = node_text(node), node.byte_range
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
            return is_spaced(node.children)
        case "subshell" | "command_substitution":
            # `((` starts arithmetic. Bash ends a backquote at the next one, whatever quotes it, and unescapes it.
            return not re.match(r"\s*(?:\$?\(\(|\$`|`[^`]*[\\#<]|`[^`]*`[\s\S])", text)
        case "compound_statement" | "negated_command":
            return text[1:2] in (" ", "\t", "\n")  # `{}` and `!a` are programs' names.
        case "variable_name":
            return not _EVALUATED_NAME.fullmatch(text)
        case "array":
            return not any(node_text(element).startswith("[") for element in node.named_children)
        case "declaration_command" | "unset_command":
            # Options and quoted names can lead to arithmetic, as in `unset 'a[b]'`.
            only_names = all(child.type.startswith("variable_") for child in node.named_children)
            return only_names and is_spaced(node.children)
        case "file_redirect" | "herestring_redirect":
            return not before.endswith(b"}")  # `{name}>file` assigns.
        case "heredoc_redirect":
            return not before.endswith(b"}") and _ends_as_in_bash(node, source)
        case "test_command":
            return _is_known_test(node)
    return True


def is_spaced(words: list[Node]) -> bool:
    """The grammar splits some words in two."""
    return all(a.end_byte < b.start_byte or b.type.endswith("_redirect") for a, b in pairwise(words))


def _is_quoted_heredoc(body: Node) -> bool:
    siblings = body.parent.children if body.parent else ()
    return any(node.type == "heredoc_start" and node_text(node)[0] in "'\"\\" for node in siblings)


def _ends_as_in_bash(heredoc: Node, source: bytes) -> bool:
    """For bash, the body runs from the next line to the first that is exactly the delimiter."""
    pieces = {child.type: child for child in heredoc.children}
    if not {"heredoc_start", "heredoc_body", "heredoc_end"} <= pieces.keys():
        return False
    start, body, end = pieces["heredoc_start"], pieces["heredoc_body"], pieces["heredoc_end"]
    line_end = source.find(b"\n", start.end_byte)
    delimiter = re.escape(node_text(start).strip("'\"\\").encode())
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
    if not is_spaced(tokens):
        return False
    words = [
        read_word(token) if token.is_named else Word(node_text(token), node_text(token), True)
        for token in tokens
    ]
    if words[0].source == "[":
        return not any(word.source in ("&&", "||") for word in words) and _is_known_test_call(words[1:-1])
    # In `[[`, the operands of a numeric comparison are arithmetic.
    text = " ".join(word.source for word in words)
    text = re.sub(r"(?<= )(?:[0-9]+|\$[?#]) -(?:eq|ne|[lg][te]) [0-9]+(?= )", "", text)
    return not re.search(r" (?:-(?:v|eq|ne|[lg][te])|\]\]) ", text)


def _is_known_test_call(arguments: list[Word]) -> bool:
    """`test -v NAME` evaluates a subscript in the name, and any expansion may turn out to be `-v`."""
    return all(word.is_single for word in arguments) and all(
        operand.literal and "[" not in operand.value
        for operator, operand in pairwise(arguments)
        if operator.value == "-v" or not operator.literal
    )


def is_known_command(words: list[Word]) -> bool:
    """Whether the program's name is known, and it is no builtin that may run one of these arguments."""
    if [word.source for word in words[:2]] == ["command", "-v"]:
        return True
    program = list(dropwhile(_comes_before_program, words))[:1]
    if any(
        not word.literal and not (word.is_single and re.search(r'/[\w.-]+"?$', word.source))
        for word in program
    ):
        return False
    if not (words := as_builtin(words)):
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


def _comes_before_program(word: Word) -> bool:
    """Whether it is a wrapper, or a wrapper's option, duration or variable."""
    setting = r"-|[0-9.]+[smhd]?$|\w+=|\{\}$" if word.literal else r'\w+="[^"@]*"$'
    return word.value in WRAPPERS - {"find"} or bool(re.match(setting, word.source))


def as_builtin(words: list[Word]) -> list[Word]:
    """Without the leading words after which the shell still looks for a builtin."""
    return list(dropwhile(lambda word: re.fullmatch(r"command|builtin|time|-[p-]*", word.value), words))
