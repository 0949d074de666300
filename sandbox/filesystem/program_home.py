"""Keeps a program's files in its home: the copies of the host's settings, and the login that all projects share.

Almost any file in a home can make a program run code. So each project has a home of its own, and only the files and
keys that the profile lists pass between them, by way of `programs/NAME/login.json` in the state folder. A home's
`synced.json` has the hash of each as it was last seen there, which tells the side that has changed.
"""

import hashlib
import json
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, NamedTuple

from sandbox.filesystem import program_formats
from sandbox.filesystem.kept_home import KeptHome
from sandbox.filesystem.program_formats import Tree
from sandbox.policy.layers import merge
from sandbox.policy.models import Policy
from sandbox.policy.program_tables import ProgramFile
from sandbox.util import paths, state_files
from sandbox.util.errors import SandboxError
from sandbox.util.files import read_below, write_below

_WHOLE = ""  # The key that stands for all of a file.
_MAX_SHARED_BYTES = 1 << 20


class HomeFile(NamedTuple):
    program: str
    path: str  # As the profile has it.
    rules: ProgramFile
    from_host: bytes | None  # Without credentials.
    forced: Tree
    has_key: bool  # Whether the proxy holds a key for the program, so that the run needs no login.

    @property
    def name(self) -> str:
        return self.path.removeprefix("~/")

    @property
    def given(self) -> Tree:
        """The keys that the host and the profile set."""
        return merge(self.tree(self.from_host), self.forced)

    @property
    def shared_keys(self) -> tuple[str, ...]:
        return (*_keys(self.rules.shared), *_keys(self.rules.login))

    @property
    def withheld_keys(self) -> tuple[str, ...]:
        return _keys(self.rules.login) if self.has_key else ()

    def content(self, present: bytes | None) -> bytes | None:
        """What a run starts with, given what the last one left."""
        if _WHOLE in self.withheld_keys:
            present = None
        if not (self.rules.from_host or self.forced or (present and self.withheld_keys)):
            return present
        earlier, copied = self.tree(present), self.tree(self.from_host)
        tree = merge({key: earlier[key] for key in earlier if self.may_stay(key)}, self.given)
        if self.rules.from_host is True and tree == copied:
            return self.from_host
        return present if tree == earlier else program_formats.render(self.path, tree)

    def may_stay(self, key: str) -> bool:
        """Whether a run's change to a key lasts."""
        rules = self.rules
        if _WHOLE in self.shared_keys:
            return not self.forced
        if key in (*rules.kept, *self.shared_keys):
            return key not in self.withheld_keys
        return rules.from_host is not True and not any(
            fnmatchcase(key, glob) for glob in rules.from_host or ()
        )

    def takes(self, key: str) -> bool:
        """Whether this run gets the shared value of a key. What the host or the profile sets wins over it."""
        return key not in self.withheld_keys and not (self.given if key == _WHOLE else key in self.given)

    def tree(self, content: bytes | None) -> Tree:
        with suppress(ValueError):
            return program_formats.parse(self.path, content) if content else {}
        return {}


def _keys(chosen: bool | tuple[str, ...]) -> tuple[str, ...]:
    return (_WHOLE,) if chosen is True else chosen or ()


def shares_login(policy: Policy) -> bool:
    """A named sandbox has a kept home in any case, but the user can still decline the shared login."""
    return policy.filesystem.keep_home or "keep_home" not in policy.filesystem.model_fields_set


def login_file(program: str) -> Path:
    return paths.state() / "programs" / program / "login.json"


class ProgramHome:
    """The sandbox can change its home at any time, so no symlink there is followed."""

    def __init__(self, home: KeptHome, files: Sequence[HomeFile], *, shares: bool) -> None:
        self._home, self._files = home, files
        self._shared = [file for file in files if file.shared_keys and shares]
        self._seen: list[object] = []

    def prepare(self) -> None:
        """Undo what earlier runs did to the settings, and bring in the login."""
        self.sync()
        with state_files.editing(self._home.sync_state, "files") as synced:
            for file in self._files:
                try:
                    present = self._read(file)
                    # A shared file may be in use by another run, which would lose a change of its own.
                    if (content := file.content(present)) != present or not (file.shared_keys and content):
                        write_below(self._home.files, file.name, content)
                except OSError as error:
                    raise SandboxError(
                        f"cannot write {file.path} in the kept home: {error.strerror}\n"
                        f"remove what is in its way in {self._home.files}, or run: sandbox homes --reset"
                    ) from None
                if file in self._shared and content != present:  # That was no run's change, to be passed on.
                    synced[file.path] = _digests(_entries(file, content))
        self.sync()

    def sync_if_changed(self) -> None:
        """For a timer. A token that one run has refreshed ends that of the others, so they need it promptly."""
        watched = (path for file in self._shared for path in self._both_sides(file))
        if (seen := [_version(path) for path in watched]) != self._seen:
            self._seen = seen
            with suppress(SandboxError, OSError):  # The last `sync` reports it.
                self.sync()

    def sync(self) -> None:
        for file in self._shared:
            with (
                state_files.editing(self._home.sync_state, "files") as synced,
                state_files.editing(login_file(file.program), "files") as login,
                suppress(ValueError, OSError),  # It is half written, or no file.
            ):
                synced[file.path] = self._sync(file, login.setdefault(file.path, {}), synced.get(file.path))

    def dropped_changes(self) -> Iterator[str]:
        """The copies that the run has changed, in a way that the next start will undo."""
        for file in (file for file in self._files if file.rules.from_host or file.forced):
            with suppress(OSError):
                if file.tree(present := self._read(file)) != file.tree(file.content(present)):
                    yield file.path

    def _sync(
        self, file: HomeFile, shared: dict[str, Any], before: Mapping[str, str] | None
    ) -> dict[str, str]:
        entries = _entries(file, content := self._read(file))
        now, pulled = _digests(entries), {}
        for key in file.shared_keys:
            if before is not None and before.get(key) != now.get(key):
                shared.pop(key, None)
                shared |= {key: entries[key]} if key in entries else {}
            elif shared.get(key) != entries.get(key) and file.takes(key):
                pulled[key] = shared.get(key)
        if not pulled:
            return now
        if _WHOLE in pulled:
            content = whole.encode("latin-1") if (whole := pulled[_WHOLE]) else None
        else:
            tree = {key: value for key, value in (file.tree(content) | pulled).items() if value is not None}
            content = program_formats.render(file.path, tree)
        write_below(self._home.files, file.name, content)
        return _digests(_entries(file, content))

    def _read(self, file: HomeFile) -> bytes | None:
        return read_below(self._home.files, file.name, program_formats.MAX_BYTES)

    def _both_sides(self, file: HomeFile) -> tuple[str | Path, ...]:
        return f"{self._home.files}/{file.name}", login_file(file.program)


def _entries(file: HomeFile, content: bytes | None) -> Tree:
    """The part of a file that can be shared."""
    if content is None:
        return {}
    if not content:
        raise ValueError
    if _WHOLE in file.shared_keys:
        entries: Tree = {_WHOLE: content.decode("latin-1")}
    else:
        tree = program_formats.parse(file.path, content)
        entries = {key: tree[key] for key in file.shared_keys if tree.get(key) is not None}
    try:
        if len(json.dumps(entries)) > _MAX_SHARED_BYTES:
            raise ValueError
    except TypeError:  # Such as a date in TOML.
        raise ValueError from None
    return entries


def _digests(entries: Tree) -> dict[str, str]:
    return {key: hashlib.sha256(json.dumps(value).encode()).hexdigest() for key, value in entries.items()}


def _version(path: str | Path) -> object:
    with suppress(OSError):
        status = os.lstat(path)
        return status.st_ino, status.st_ctime_ns, status.st_size
    return None
