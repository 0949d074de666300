"""Keeps code that a sandbox could have planted from the programs that have more rights than it.

Those are hooks on the host, and the user's own MCP servers. Both may read a tainted folder as data. Which of a
command's words are code is judged from the command line alone: what a program goes on to load is not seen.
"""

import os
import re
import shlex
import shutil
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import pairwise, takewhile
from pathlib import PurePath

import tree_sitter_bash
from tree_sitter import Language, Node, Parser

from sandbox.policy.taint import Taint
from sandbox.util.errors import PolicyError
from sandbox.util.pathnames import is_executable, trace

_BASH = Language(tree_sitter_bash.language())
_SHELLS = re.compile(r"(ba|da|z|k|fi)?sh")
# These run the code of any project that an argument names.
_BUILD_TOOLS = re.compile(r"npm|pnpm|yarn|rake|cargo|make|just|mvn|gradle|pytest|tox|nox|pre-commit")
# These run what their options or first operand name. If that is a script, their working folder does not matter.
_SCRIPT_RUNNERS = re.compile(
    rf"({_SHELLS.pattern}|\.|source|python|pypy|node|nodejs|ruby|perl|php|lua)[\d.]*"
)
_INTERPRETERS = re.compile(
    rf"{_SCRIPT_RUNNERS.pattern}|{_BUILD_TOOLS.pattern}|eval|deno|bunx?|tsx|ts-node|Rscript|java|dotnet|pwsh|go"
    r"|uvx?|pipx|poetry|pdm|pipenv|hatch|pixi|conda|npx|bundle|mise|direnv"
)
_TAKES_NO_VALUE = re.compile(r"-[yquABIOsSex]+|--(yes|quiet|allow-.*|.*=.*)")
_PRELOADS = ("-r", "--require", "--import", "--loader", "--experimental-loader", "-cp", "-classpath")
_SUBCOMMANDS = ("run", "exec", "x", "dlx", "tool")
# These run the command that follows their own options.
_WRAPPERS = (
    "env",
    "exec",
    "command",
    "nohup",
    "nice",
    "setsid",
    "stdbuf",
    "sudo",
    "time",
    "timeout",
    "xargs",
)
# To these, even a script is only data.
_READERS = re.compile(
    r"\[|test|echo|printf|cat|tee|[ef]?grep|rg|jq|head|tail|wc|cut|sort|cmp|diff|ls|stat|cp|mv|rm|touch|mkdir"
    r"|chmod|(sha\d+|md5)sum|dirname|basename|realpath|logger|git|ruff|black|gofmt|shellcheck"
)
_SCRIPT = re.compile(r".*\.(sh|bash|zsh|pyz?|[cm]?[jt]s|rb|pl|php|lua|jar|dll|ps1|awk|go)", re.DOTALL)
# A variable that the user sets for one command may name data, such as a log. These name code.
_LOADER_VARIABLE = re.compile(
    r"(?i)(?!\w*(CACHE|DATA|STATE))(PATH|ENV|HOME|CLASSPATH|\w+(_ENV|_HOME|_OPTIONS|_OPTS)"
    r"|(PYTHON|NODE_|RUBY|PERL|LUA_|D?Y?LD_|GEM_|BUNDLE_|UV_|PIP_|NPM_|CONDA_)\w*)"
)
_VARIABLE = re.compile(r"\$(?:(\w+)|\{(\w+)(?::?[-=?]([^}]*))?\})")
_FINDS_WORKSPACE = re.compile(r"(\$\(|`)[^)`]*(cwd|pwd|toplevel|CLAUDE_PROJECT_DIR)[^)`]*[)`]")
_PATH_START = re.compile(r"(?<![\w./~-])(?:-[A-Za-z])?(?=~?/|\.\.?(?:[/:\s]|$))")
_MAX_DEPTH = 8


def clean_environment(environ: Mapping[str, str], taint: Taint) -> dict[str, str]:
    """`environ` without any variable that names a tainted path. A search path loses only those entries."""

    def is_clean(text: str) -> bool:
        return all(os.path.isabs(path) and not taint.is_hostile(path) for path in _paths_in(text, environ))

    cleaned: dict[str, str] = {}
    for name, value in environ.items():
        if name.endswith(("PATH", "_DIRS")):
            # An empty or relative entry stands for the working folder, which a command may change.
            value = ":".join(entry for entry in value.split(":") if os.path.isabs(entry) and is_clean(entry))
            cleaned |= {name: value} if value else {}
        elif is_clean(value):
            cleaned[name] = value
    return {"PATH": os.defpath} | cleaned


def hostile_links(folder: str, taint: Taint) -> list[str]:
    """The symlinks in a folder of PATH that lead into a tainted one."""
    try:
        with os.scandir(folder) as entries:
            links = [entry.path for entry in entries if entry.is_symlink() and "/" in os.readlink(entry.path)]
            hostile = [link for link in links if taint.is_hostile(link)]
        # A link to another name in the same folder may lead on to one of those.
        names = (f"{folder}/{name}" for name in os.listdir(folder)) if hostile else ()
        return [path for path in names if os.path.islink(path) and taint.is_hostile(path)]
    except OSError:
        return []


def is_script(path: str) -> bool:
    return bool(_SCRIPT.fullmatch(path))


def check(what: str, argv: Sequence[str], environ: Mapping[str, str], taint: Taint, cure: str) -> list[str]:
    """Raise PolicyError if `argv`, started in /, runs tainted code. Returns the tainted files that are trusted.

    `cure` is what to do if the code is not one file, which `sandbox trust` could accept.
    """
    trusted = []
    for path in _CodeFinder(environ).in_command(argv):
        if taint.is_hostile(path):
            how = (
                cure
                if os.path.isdir(path)
                else f"read it, and then accept it: sandbox trust {shlex.quote(path)}"
            )
            raise PolicyError(f"{what} takes code from {path}, which a sandbox could have written\n{how}")
        if taint.covers(real := trace(path).real):
            trusted.append(real)
    return trusted


class _CodeFinder:
    """Lists the paths that a command runs or loads. It follows `cd` and assignments, in the order of the text."""

    def __init__(self, environ: Mapping[str, str]) -> None:
        self._variables, self._depth = {**environ, "PWD": "/"}, 0
        self._words: list[str] = []  # Every word so far.

    def in_command(self, argv: Sequence[str]) -> Iterator[str]:
        if not argv:
            return
        program, *arguments = argv
        name = os.path.basename(program)
        if re.match(r"\w+=", program):
            yield from self._assign(*program.split("=", 1))
            yield from self.in_command(arguments)
            return
        yield from self._program(program)
        if name in ("cd", "pushd"):
            self._variables["PWD"] = self._absolute(arguments[-1] if arguments else "~")
        elif name in _WRAPPERS:
            for number, word in enumerate(arguments):
                if arguments[number - 1 : number] in (["-C"], ["--chdir"]) or word.startswith("--chdir="):
                    self._variables["PWD"] = self._absolute(word.removeprefix("--chdir="))
                elif not re.match(r"-|\d", word) and arguments[number - 1 : number] != ["-u"]:
                    yield from self.in_command(arguments[number:])
                    break
        elif _SHELLS.fullmatch(name) and (flags := [w for w in arguments[:-1] if re.fullmatch(r"-\w*c", w)]):
            script, *parameters = arguments[arguments.index(flags[0]) + 1 :]
            self._variables |= {str(number): value for number, value in enumerate(parameters)}
            yield from self._in_script(script)
        elif _BUILD_TOOLS.fullmatch(name) and {"exec", "dlx"}.isdisjoint(arguments):
            own = takewhile(lambda word: word != "--", arguments)
            yield from (self._absolute(word.rpartition("=")[2]) for word in (".", *own))
        elif name in ("awk", "gawk", "mawk", "sed"):
            yield from (self._absolute(word) for option, word in pairwise(arguments) if option == "-f")
        elif _INTERPRETERS.fullmatch(name):
            yield from self._interpreted(name, arguments)
        elif not _READERS.fullmatch(name):
            for path in map(self._absolute, (word.rpartition("=")[2] for word in arguments)):
                if is_script(path) or is_executable(path):
                    yield path

    def _interpreted(self, name: str, arguments: Sequence[str]) -> Iterator[str]:
        """All up to the first operand is code. A word after an option may be its value, so the search goes on."""
        runs_input = name == "eval" or _SHELLS.fullmatch(name) or set(arguments) <= {"-"}
        for number, (previous, word) in enumerate(pairwise(("", *arguments))):
            if name == "eval" or (word != "." and _INTERPRETERS.fullmatch(word)):
                rest = arguments[number:]
                yield from self._in_script(" ".join(rest)) if name == "eval" else self.in_command(rest)
                break
            if previous in ("-c", "-e", "-m") and not _SHELLS.fullmatch(name):
                break
            if not word.startswith("--allow-"):
                yield from map(self._absolute, _paths_in(word, self._variables))
            if word.startswith("-") or word in _SUBCOMMANDS:
                continue
            yield from (*self._program(word), self._absolute(word))
            is_value = previous.startswith("-") and not (
                _TAKES_NO_VALUE.fullmatch(previous) or is_script(word)
            )
            if not (is_value or previous in _PRELOADS):
                yield from () if _SCRIPT_RUNNERS.fullmatch(name) else [self._variables["PWD"]]
                return
        # With no script named, it may run its input, which any earlier word may have supplied.
        yield from (self._absolute(word) for word in self._words if "/" in word and runs_input)
        yield self._variables["PWD"]

    def _program(self, word: str) -> Iterator[str]:
        """The file that a command's name stands for, and the interpreter that its first line names."""
        path = self._absolute(word) if "/" in word else shutil.which(word, path=self._variables.get("PATH"))
        if path:
            yield path
            with suppress(OSError):
                if os.path.isfile(path):
                    with open(path, "rb") as file:
                        line = os.fsdecode(file.readline(256))
                    yield from filter(os.path.isabs, line[2:].split() if line.startswith("#!") else ())

    def _in_script(self, script: str) -> Iterator[str]:
        self._depth += 1
        if self._depth > _MAX_DEPTH:
            raise PolicyError("a command starts too many shells to be checked; put it in a script")
        nodes = list(_walk(Parser(_BASH).parse(os.fsencode(script)).root_node))
        # As in `sh < FILE`, the input comes after the command.
        for node in nodes:
            if node.type == "file_redirect" and _text(node).startswith("<"):
                self._words += map(self._word, node.children_by_field_name("destination"))
        for node in nodes:
            if node.type == "command":
                parts = (*node.children_by_field_name("name"), *node.children_by_field_name("argument"))
                argv = [self._word(part) for part in parts]
                yield from self.in_command(argv)
                self._words += argv[1:]
            elif node.type in ("variable_assignment", "for_statement"):
                names = (*node.children_by_field_name("name"), *node.children_by_field_name("variable"))
                for value in node.children_by_field_name("value"):
                    yield from self._assign(_text(names[0]), self._word(value))
        self._depth -= 1

    def _assign(self, name: str, value: str) -> Iterator[str]:
        if _LOADER_VARIABLE.fullmatch(name):
            yield from map(self._absolute, _paths_in(value, self._variables))
        self._variables[name] = value

    def _word(self, node: Node) -> str:
        text = _FINDS_WORKSPACE.sub("${CLAUDE_PROJECT_DIR}", _text(node))
        with suppress(ValueError):
            text = " ".join(shlex.split(text))
        return _expand(text, self._variables)

    def _absolute(self, path: str) -> str:
        return str(PurePath(self._variables["PWD"], os.path.expanduser(path.replace("\0", ""))))


def _walk(node: Node) -> Iterator[Node]:
    """Inner nodes first, since an assignment or a substitution comes before the command that holds it."""
    if node.type == "for_statement":
        yield node
    for child in node.children:
        yield from _walk(child)
    if node.type != "for_statement":
        yield node


def _text(node: Node) -> str:
    return os.fsdecode(node.text or b"")


def _expand(text: str, variables: Mapping[str, str]) -> str:
    return _VARIABLE.sub(lambda match: variables.get(match[1] or match[2]) or match[3] or "", text)


def _paths_in(value: str, variables: Mapping[str, str]) -> Iterable[str]:
    """Each path that a program could take from a value. A separator may end a path, or be a part of its name."""
    value = _expand(value, variables)
    rests = (value[match.end() :] for match in _PATH_START.finditer(value))
    cuts = (re.split(ends, rest[:4096])[0] for rest in rests for ends in (r"[\s:;,\"']", r"[:;,\"']", "\n"))
    return dict.fromkeys(map(os.path.expanduser, cuts))
