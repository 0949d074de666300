"""Asks the installed package managers for their default registries, and caches the answers.

A tool runs on the host, so it must be one that no sandbox and no project could have planted. It starts in `/`, with
an empty home and none of the user's variables, so that it finds no project's settings either.
"""

import json
import os
import re
import signal
import subprocess
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from glob import escape, glob
from pathlib import Path

from sandbox.discovery.registry_settings import Registry, ToolSetting, in_text
from sandbox.filesystem import registry_urls, settings_trust, toolchains
from sandbox.filesystem.package_tools import TOOLS, squash
from sandbox.filesystem.programs import SYSTEM_PATH, is_project_environment
from sandbox.filesystem.user_settings import SettingsSource
from sandbox.policy import taint_store
from sandbox.util import facts, paths
from sandbox.util.pathnames import is_executable, within_any

_DATA = facts.load("discovery/registry_defaults.toml")
_TIMEOUT_SECONDS = 20
_MAX_OUTPUT_BYTES = 1 << 20
# How long an answer, the lack of one, and a timeout are kept.
_ANSWER_SECONDS, _SILENCE_SECONDS, _TIMEOUT_KEPT_SECONDS = 30 * 86400, 86400, 600
_RUN_SCRIPT = (
    "import runpy, site, sys; sys.path += site.getsitepackages(); del sys.argv[0];"
    "runpy.run_path(sys.argv[0], run_name='__main__')"
)


@dataclass(frozen=True)
class _Question:
    """The head of `registry_defaults.toml` explains the fields."""

    tool: str
    unless: str
    program: str
    also: Sequence[str] = ()
    needs: str = ""
    arguments: Sequence[str] = ()
    variables: Mapping[str, str] = field(default_factory=dict)
    files: Mapping[str, str] = field(default_factory=dict)
    python: bool = False
    archive: str = ""
    member: str = ""
    answer: str = r"^(http\S+)$"
    has_files: bool = False

    def is_needed(self, settings: Sequence[ToolSetting]) -> bool:
        read = (each for each in settings if each.tool.title in (self.tool, *self.also))
        lines = (f"{'/'.join(map(squash, each.path))}={each.value}" for each in read)
        return not re.search(self.unless, "\n".join(lines), re.IGNORECASE | re.MULTILINE)

    def urls(self, output: bytes) -> list[str]:
        """An installation's own settings may have put a credential there."""
        found = re.findall(self.answer, output.decode(errors="replace"), re.MULTILINE)
        urls = (text if "://" in text else f"https://{text}" for text in found)
        return list(dict.fromkeys(registry_urls.without_credentials(url, lambda _: False) for url in urls))


_QUESTIONS = [_Question(**table) for table in _DATA["question"]]


def find(
    source: SettingsSource, settings: Sequence[ToolSetting], named: Sequence[Registry]
) -> list[Registry]:
    """The defaults that no setting replaces, and the hosts that serve the files of those or of the `named` ones.

    Any setting counts here, or a project could open a default registry by hiding the user's file.
    """
    needed = [question for question in _QUESTIONS if question.is_needed(settings)]
    asked = [question for question in _QUESTIONS if question.has_files or question in needed]
    found: list[Registry] = []
    file_servers = []
    for question, program, urls in _Asker(source).answers(asked):
        tool = next(tool for tool in TOOLS if tool.title == question.tool)
        answers = in_text(tool, f"the default of {tool.name}, according to {program}", " ".join(urls))
        registries = [replace(each, name="", is_git=False, is_index=True) for each in answers]
        if question.has_files:
            file_servers += [(registries[0].host, replace(each, name=None)) for each in registries[1:]]
        found += registries[: 1 if question.has_files else None] if question in needed else ()
    hosts = {each.host for each in (*named, *found)}
    return found + [server for host, server in file_servers if host in hosts]


class _Asker:
    def __init__(self, source: SettingsSource) -> None:
        self.source, self.folder = source, paths.state() / "default-registries"
        on_path = filter(os.path.isabs, source.environ.get("PATH", "").split(":"))
        self.path = list(dict.fromkeys((*on_path, *SYSTEM_PATH)))

    def answers(self, questions: Sequence[_Question]) -> list[tuple[_Question, str, list[str]]]:
        """Each with the program that gave it. The programs run side by side."""
        found = []
        running: list[tuple[list[str], _Question, Path, subprocess.Popen[bytes], int]] = []
        with ExitStack() as cleanup:
            for question in questions:
                for program in self.candidates(question.program):
                    with suppress(OSError, ValueError):  # The next candidate may do.
                        entry = self.entry(question, program)
                        if (urls := _cached(entry)) is None and question.archive:
                            urls = _store(entry, question.urls(self.read_archive(question, program)))
                        elif urls is None:
                            running.append(
                                (urls := [], question, entry, *self.start(question, program, cleanup))
                            )
                        found.append((question, program, urls))
                        break
            deadline = time.monotonic() + _TIMEOUT_SECONDS
            for urls, question, entry, process, output in running:
                try:
                    process.wait(max(deadline - time.monotonic(), 0))
                    urls += _store(entry, question.urls(os.pread(output, _MAX_OUTPUT_BYTES, 0)))
                except subprocess.TimeoutExpired:
                    _store(entry, [], _TIMEOUT_KEPT_SECONDS)
        return found

    def entry(self, question: _Question, program: str) -> Path:
        """The cache's file. It is written only for a safe program, and any change to that gives another name."""
        status = os.stat(program)
        identity = (question, os.path.realpath(program), status.st_ino, status.st_size, status.st_ctime_ns)
        return self.folder / f"{paths.hashed(repr(identity))}.json"

    def candidates(self, name: str) -> Iterator[str]:
        """The programs on PATH, and in place of a shim those that it chooses from."""
        for path in filter(is_executable, (f"{folder}/{name}" for folder in self.path)):
            yield from self.installed(name) if _is_shim(path) else [path]

    def installed(self, name: str) -> Iterator[str]:
        for manager, pattern in _DATA["programs"]["managers"].items():
            for root in toolchains.folders_of(manager, self.source.environ, self.source.home):
                found = glob(f"{escape(root)}/{pattern}/{name}") if os.path.isabs(root) else []
                newest_first = sorted(
                    found, key=lambda path: [*map(int, re.findall(r"\d+", path))], reverse=True
                )
                yield from (path for path in newest_first if not _is_shim(path))

    def is_safe(self, program: str) -> bool:
        """Whether neither a sandbox nor a project could have planted the program, or code that it loads."""
        source, folder = self.source, os.path.dirname(program)
        if source.taint.is_hostile(program) or settings_trust.is_in_project(source, program):
            return False
        # npm and its like are installed in a `node_modules`, so only the place on PATH counts.
        if is_project_environment(folder):
            return False
        tops = {
            os.path.dirname(each)
            for each in (os.path.realpath(folder), os.path.dirname(os.path.realpath(program)))
        }
        parts = [f"{top}/{part}" for top in tops for part in _DATA["programs"]["parts"]]
        parts += _DATA["programs"]["system_parts"] if "/usr" in tops else ()
        return not any(within_any(root, parts) for root in self.tainted)

    @cached_property
    def tainted(self) -> list[str]:
        return [*self.source.taint.current, *taint_store.roots()]

    def safe(self, name: str) -> str:
        """A program, by its name or path. Raises ValueError if there is no safe one."""
        for program in [name] if os.path.isabs(name) else self.candidates(name):
            if not _is_shim(program) and self.is_safe(program):
                return program
        raise ValueError

    def read_archive(self, question: _Question, program: str) -> bytes:
        import zipfile

        top = os.path.realpath(self.safe(program)).rsplit("/", 2)[0]
        for name in (f"{start}/{question.archive}" for start in (escape(top), f"{escape(top)}/libexec")):
            for path in (path for path in sorted(glob(name)) if not self.source.taint.is_hostile(path)):
                with suppress(KeyError, zipfile.BadZipFile), zipfile.ZipFile(path) as archive:
                    return archive.read(question.member)
        return b""

    def start(
        self, question: _Question, program: str, cleanup: ExitStack
    ) -> tuple[subprocess.Popen[bytes], int]:
        """The process, and the descriptor of its output. Raises ValueError unless all that it runs is safe."""
        argv, interpreter = [self.safe(program)], _interpreter(program)
        helpers = [self.safe(name) for name in (interpreter, question.needs) if name]
        if question.python and not os.path.basename(interpreter).startswith("python"):
            raise ValueError
        if question.python:
            argv = [helpers[0], "-I", "-S", "-c", _RUN_SCRIPT, *argv]
        system = (folder for folder in SYSTEM_PATH if not self.source.taint.is_hostile(folder))
        # No sandbox can reach the state folder.
        home = cleanup.enter_context(
            tempfile.TemporaryDirectory(dir=paths.make_private(self.folder), ignore_cleanup_errors=True)
        )
        for name, text in question.files.items():
            paths.replace_file(Path(home, name), text.encode())
        output = cleanup.enter_context(tempfile.TemporaryFile(dir=home))  # noqa: SIM115
        variables = {
            "HOME": home,
            "TMPDIR": home,
            "PATH": ":".join((*map(os.path.dirname, helpers[::-1]), *system)),
        }
        process = subprocess.Popen(
            [*argv, *(argument.replace("{home}", home) for argument in question.arguments)],
            cwd="/",
            env=variables | _DATA["variables"] | dict(question.variables),
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
        cleanup.callback(_end, process)
        return process, output.fileno()


def _is_shim(path: str) -> bool:
    folder, shims = os.path.dirname(path), _DATA["programs"]["shims"]
    # rustup's may be hard links, and corepack's lead into its folder.
    twins = (f"{folder}/{name}" for name in shims)
    real = os.path.realpath(path)
    return (
        folder.rstrip("/").endswith("/shims")
        or os.path.basename(real) in shims
        or "/corepack/" in real
        or any(os.path.exists(twin) and os.path.samefile(twin, path) for twin in twins)
    )


def _interpreter(program: str) -> str:
    """What a script's first line names: a path, or with `env` a name."""
    with open(program, "rb") as file:
        found = re.match(rb"#!\s*(?:/usr/bin/env\s+(?:-S\s+)?)?(\S+)", file.readline(1024))
    return os.fsdecode(found[1]) if found else ""


def _end(process: subprocess.Popen[bytes]) -> None:
    if process.returncode is None:
        with suppress(OSError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def _cached(entry: Path) -> list[str] | None:
    with suppress(OSError, ValueError, LookupError, TypeError):
        stored = json.loads(entry.read_bytes())
        if time.time() < stored["until"]:
            return list(map(str, stored["urls"]))
    return None


def _store(entry: Path, urls: list[str], seconds: int = 0) -> list[str]:
    until = time.time() + (seconds or (_ANSWER_SECONDS if urls else _SILENCE_SECONDS))
    with suppress(OSError):
        paths.replace_file(entry, json.dumps({"until": until, "urls": urls}).encode())
    return urls
