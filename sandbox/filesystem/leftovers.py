"""Finds the work that a run leaves in its private folders, and keeps it when those are removed."""

import os
import stat
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from itertools import islice
from pathlib import Path

from sandbox.filesystem import caches
from sandbox.policy.files import open_untrusted
from sandbox.util import paths, regex
from sandbox.util.birth import birth_time
from sandbox.util.files import make_below, size_on_disk
from sandbox.util.pathnames import folders_above, within, within_any

# Deeper down, old files are those that installers copy with their times.
_MOVE_DEPTH = 3
_MAX_FILES_COMPARED, _MAX_COPIES = 1000, 50
_MOVE, _WORD = regex.lazy(r"(?<![\w.-])mv\s([^;&|\n]*)"), regex.lazy(r"""[^\s/"';&|()<>]+""")
_OPTION = regex.lazy(r".*=|^-\w(?=/)")


@dataclass
class PrivateFolders:
    """How they were when the run began. It is plain data, so the cleanup watchdog can be sent it."""

    run: str
    home: str
    # The host's folder for each path in the sandbox.
    folders: dict[str, str]
    # The host's folder with the changes to each layer that is dropped.
    layers: dict[str, str]
    mount_points: list[str]
    # The files that were put in the home, with their ctimes.
    settings: dict[str, int]
    # The host folders that the run changes in place.
    roots: list[str]
    # The run's command line, and then those of its other commands that move something.
    commands: list[Sequence[str]]
    started: int
    # Whether a person types the commands.
    is_interactive: bool = False


@dataclass
class Leftovers:
    """Paths as the sandbox saw them."""

    # Each with the place where it is now.
    rescued: dict[str, str] = field(default_factory=dict)
    # What a tool made for itself in the home.
    dropped: list[str] = field(default_factory=list)
    # What would have been rescued, but for `most_bytes`.
    too_large: list[str] = field(default_factory=list)


def rescue_folder(run: str) -> Path:
    return paths.state() / "rescued" / run


def rescue(private: PrivateFolders, most_bytes: int | None = None) -> Leftovers:
    """Every process in the sandbox must be dead.

    The largest files are dropped to keep within `most_bytes`, unless one could hold what has left the workspace.
    """
    finder, leftovers = _WorkFinder(private), Leftovers()
    if most_bytes is not None and finder.remaining is None:
        leftovers.too_large = list(_drop_largest(finder, most_bytes))
    found = [(top, folder, list(finder.find(top, folder))) for top, folder in private.folders.items()]
    found += [
        (top, folder, list(finder.find_in_layer(top, folder))) for top, folder in private.layers.items()
    ]
    for top, folder, names in found:
        for name, is_work in names:
            path = f"{top}/{name}"
            if not is_work:
                leftovers.dropped.append(path)
                continue
            place = f"home{path[len(private.home) :]}" if within(path, private.home) else path[1:]
            # Symlink attack: a link that was rescued earlier may be in the way.
            os.close(make_below(str(paths.make_private(rescue_folder(private.run))), os.path.dirname(place)))
            _unlock(f"{folder}/{name}")  # Moving a folder writes its `..` entry.
            os.rename(f"{folder}/{name}", destination := rescue_folder(private.run) / place)
            for inner in finder.moved_into.get(path) or [""]:
                leftovers.rescued[path + inner] = f"{destination}{inner}"
    return leftovers


def _drop_largest(finder: "_WorkFinder", most_bytes: int) -> Iterator[str]:
    files = [
        (size_on_disk(_status(file)), file.path, top + file.path[len(folder) :])
        for top, folder in finder.private.folders.items()
        for file in finder.work_files(top, folder)
    ]
    total = sum(size for size, _, _ in files)
    for size, on_host, inside in sorted(files, reverse=True):
        if total > most_bytes:
            os.unlink(on_host)
            total -= size
            yield inside


def folders_with_git_data(top: str) -> Iterator[str]:
    """At any depth in a folder that was rescued."""
    for folder, subfolders, files in os.walk(top):
        for name in subfolders:
            with suppress(OSError):
                _unlock(f"{folder}/{name}")
        if "HEAD" in files or ".git" in (*subfolders, *files):
            yield folder
        subfolders[:] = (name for name in subfolders if name != ".git")


def words_of_moves(command: Sequence[str]) -> set[str]:
    """The names on each `mv` in a command, which may be a script."""
    text = " ".join(command).replace("\\\n", " ")
    moves = " ".join(_MOVE.findall(text))
    # The names may come from a variable or from another program.
    return _words(text if moves and ("xargs" in text or not set("$`{").isdisjoint(moves)) else moves)


def _words(text: str) -> set[str]:
    return set(_WORD.findall(text))


class _WorkFinder:
    def __init__(self, private: PrivateFolders) -> None:
        self.private, self.mount_points = private, set(private.mount_points)
        self.parents = folders_above((*private.mount_points, *private.settings))
        self.arguments = {_OPTION.sub("", word).rstrip("/") for word in private.commands[0]}
        self.line = " ".join(private.commands[0])
        self.moves = {word for command in private.commands for word in words_of_moves(command)}
        # A folder that something was moved into is kept whole, but the user knows only what was moved.
        self.moved_into: dict[str, list[str]] = {}

    def find(self, top: str, folder: str, prefix: str = "") -> Iterator[tuple[str, bool]]:
        """Each name that is worth a word, and whether it is the user's work."""
        in_home = top == self.private.home
        for entry in _entries(f"{folder}/{prefix}"):
            name, path = prefix + entry.name, f"{top}/{prefix}{entry.name}"
            is_folder = entry.is_dir(follow_symlinks=False)
            if self.is_ours(path, entry):
                continue
            if in_home and caches.is_disposable(name):
                yield from ((kept, True) for kept in self.kept_from_cache(top, folder, entry))
            elif is_folder and (path in self.parents or (in_home and caches.holds_disposable(name))):
                yield from self.find(top, folder, f"{name}/")
            elif not any(_files(entry)):
                continue
            elif self.is_named(path, is_folder) or (
                not name.startswith(".") if in_home else self.is_saved_by_hand(entry)
            ):
                yield name, True
            elif moved := [inner[len(entry.path) :] for inner in self.moved(entry, also_new=True)]:
                self.moved_into[path] = moved
                yield name, True
            elif in_home and (is_folder or _status(entry).st_size):
                yield name, False

    def work_files(self, top: str, folder: str) -> Iterator[os.DirEntry[str]]:
        """The files and symlinks in what `find` takes for the user's work."""
        work = {f"{folder}/{name}" for name, is_work in self.find(top, folder) if is_work}
        for parent in set(map(os.path.dirname, work)):
            files = (file for entry in _entries(parent) if entry.path in work for file in _files(entry))
            yield from (file for file in files if not file.is_dir(follow_symlinks=False))

    def find_in_layer(self, top: str, folder: str) -> Iterator[tuple[str, bool]]:
        """A layer also has copies of the host's folders and files, with their old times."""
        pending = [folder] if os.path.isdir(folder) else []
        while pending:
            for entry in _entries(parent := pending.pop()):
                try:
                    hosts = os.lstat(top + entry.path[len(folder) :])
                except OSError:
                    hosts = None
                if hosts and stat.S_ISDIR(hosts.st_mode) and entry.is_dir(follow_symlinks=False):
                    pending.append(entry.path)
                elif not (hosts and _size_and_time(hosts) == _size_and_time(_status(entry))):
                    depth = 1 if parent == folder else _MOVE_DEPTH
                    yield from ((name, True) for name in self.kept_from_cache(top, folder, entry, depth))

    def kept_from_cache(self, top: str, folder: str, entry: os.DirEntry[str], depth: int = 1) -> list[str]:
        """Only what was moved there. A command that names a cache means it to be one."""
        moved = {path[len(folder) + 1 :] for path in self.moved(entry, depth)}
        if self.moves:
            files = (file.path[len(folder) + 1 :] for file in islice(_files(entry), _MAX_FILES_COMPARED))
            named = (name for name in files if self.moves.issuperset(f"{top}/{name}".split("/")[-2:]))
            moved |= {name for name in named if not within_any(name, moved)}
        return sorted(moved)

    def is_ours(self, path: str, entry: os.DirEntry[str]) -> bool:
        if path in self.mount_points:  # Unless a run has put a file in place of a symlink.
            return not (entry.is_file(follow_symlinks=False) and entry.stat().st_size)
        return path in self.private.settings and self.private.settings[path] == _status(entry).st_ctime_ns

    def is_named(self, path: str, is_folder: bool) -> bool:
        """Whether the command was told to put it there, as by `-o /tmp/out` or `mv out /tmp`."""
        folder, name = os.path.split(path)
        if name in self.moves or any(within(argument, path) for argument in self.arguments):
            return True
        if name not in self.line or name not in _words(self.line):
            return False
        # A script's own file matters if the workspace has changed: `git diff >/tmp/patch; git restore .`
        return folder in self.arguments or (
            not is_folder and path in self.line and self.remaining is not None
        )

    def is_saved_by_hand(self, entry: os.DirEntry[str]) -> bool:
        """Whether a person at a shell may have saved this file in /tmp."""
        is_file = entry.is_file(follow_symlinks=False) and bool(_status(entry).st_size)
        return self.private.is_interactive and is_file and not caches.is_temporary(entry.name)

    def moved(self, entry: os.DirEntry[str], depth: int = 1, *, also_new: bool = False) -> Iterator[str]:
        """A move keeps a file's time. So it is older than the run, and no writable folder has one like it.

        With `also_new`, it may be only older than its last change of status, as the run may have edited it first.
        """
        status = _status(entry)
        is_file = stat.S_ISREG(status.st_mode)
        is_old = status.st_mtime_ns < self.private.started
        if also_new and not is_old and status.st_mtime_ns < status.st_ctime_ns:
            # The birth time may be too coarse to tell, and chmod changes the status too.
            is_old = (depth == 1 and is_file and not caches.is_temporary(entry.name)) or (
                not entry.is_symlink() and status.st_mtime_ns < birth_time(entry.path)
            )
        # Files from an archive are old too, but have whole seconds.
        is_exact = status.st_mtime_ns % 10**9 or (depth == 1 and is_file)
        if is_old and is_exact and self.remaining is not None:
            files = islice(_files(entry), _MAX_FILES_COMPARED)
            if any(file.is_file(follow_symlinks=False) and not self.has_copy(file) for file in files):
                yield entry.path
        elif stat.S_ISDIR(status.st_mode) and depth < _MOVE_DEPTH:
            for inner in _entries(entry.path):
                yield from self.moved(inner, depth + 1, also_new=also_new)

    def has_copy(self, file: os.DirEntry[str]) -> bool:
        """Files that one loop wrote may agree in size and time, so their first bytes are compared too."""
        alike = (self.remaining or {}).get(_size_and_time(_status(file)), [])
        likeliest = sorted(alike, key=lambda path: not path.endswith(f"/{file.name}"))[:_MAX_COPIES]
        return (
            bool(likeliest)
            and (start := _first_bytes(file.path)) is not None
            and start in map(_first_bytes, likeliest)
        )

    @cached_property
    def remaining(self) -> dict[tuple[int, int], list[str]] | None:
        """The files in the writable folders by their size and time, or None if nothing there has changed."""
        files, pending, has_changed = defaultdict(list), list(self.private.roots), False
        while pending:
            with suppress(OSError), os.scandir(folder := pending.pop()) as entries:
                has_changed |= os.lstat(folder).st_ctime_ns >= self.private.started
                for entry in entries:
                    if entry.is_dir(follow_symlinks=False):
                        pending.append(entry.path)
                    elif entry.is_file(follow_symlinks=False):
                        has_changed |= _status(entry).st_ctime_ns >= self.private.started
                        files[_size_and_time(_status(entry))].append(entry.path)
        return files if has_changed else None


def _size_and_time(status: os.stat_result) -> tuple[int, int]:
    return status.st_size, status.st_mtime_ns


def _first_bytes(path: str) -> bytes | None:
    with suppress(OSError), open_untrusted(Path(path)) as file:
        return file.read(1 << 16)
    return None


def _status(entry: os.DirEntry[str]) -> os.stat_result:
    return entry.stat(follow_symlinks=False)


def _files(top: os.DirEntry[str]) -> Iterator[os.DirEntry[str]]:
    """The files and symlinks at or below `top`. A folder that is too deep to list counts as one."""
    pending, limit = [top], len(os.fsencode(top.path)) + 2000
    while pending:
        entry = pending.pop()
        if entry.is_dir(follow_symlinks=False) and len(os.fsencode(entry.path)) < limit:
            pending += _entries(entry.path)
        elif entry.is_symlink() or entry.is_file() or entry.is_dir():
            yield entry


def _entries(folder: str) -> list[os.DirEntry[str]]:
    _unlock(folder)
    with os.scandir(folder) as entries:
        return sorted(entries, key=lambda entry: entry.name)


def _unlock(path: str) -> None:
    if stat.S_ISDIR(mode := os.lstat(path).st_mode) and mode & 0o700 != 0o700:
        os.chmod(path, stat.S_IMODE(mode) | 0o700)
