"""A workspace's private home that lasts from run to run. In the state folder of the workspace, of the programs
that its profiles describe, or of a named sandbox:

home/        its files
layers/      its changes to the host's toolchains and caches
home.json    the project that it belongs to, and the settings that were copied into it
home.lock    held by each run that uses it
"""

import fcntl
import hashlib
import json
import os
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, Self

from sandbox.policy.files import read_small
from sandbox.policy.models import Policy
from sandbox.util import paths
from sandbox.util.birth import birth_time
from sandbox.util.errors import PolicyError, SandboxError
from sandbox.util.files import remove_tree, write_below

VERSION = 1
_PARTS = ("home", "layers", "home.json", "synced.json")


class KeptHome(NamedTuple):
    folder: Path

    @classmethod
    def of(cls, workspace: str, programs: Iterable[str] = ()) -> Self:
        """A run with a program's profile has a home apart, so that no other run can read the program's login."""
        folder = paths.workspace_state(workspace)
        if names := "+".join(sorted(programs)):
            folder = paths.state() / "programs" / names / folder.name
        return cls(Path(os.path.realpath(folder)))

    @classmethod
    def all(cls) -> list[Self]:
        patterns = ("workspaces/*/home", "programs/*/*/home")
        return [cls(home.parent) for pattern in patterns for home in sorted(paths.state().glob(pattern))]

    @property
    def programs(self) -> list[str]:
        return self.folder.parent.name.split("+") if self.folder.parents[1].name == "programs" else []

    @property
    def files(self) -> str:
        return f"{self.folder}/home"

    @property
    def layers(self) -> str:
        return f"{self.folder}/layers"

    @property
    def sync_state(self) -> Path:
        """What `ProgramHome` last saw of the shared login in this home."""
        return self.folder / "synced.json"

    @property
    def last_used(self) -> float:
        return max(os.stat(path).st_mtime for path in (Path(self.files), *self.folder.glob("home.json")))

    def manifest(self) -> dict[str, Any]:
        """It is empty for a home from a release that wrote none."""
        try:
            manifest: dict[str, Any] = json.loads((self.folder / "home.json").read_bytes())
            version = manifest["v"]
        except (FileNotFoundError, ValueError, KeyError, TypeError):
            return {}
        if version != VERSION:
            raise SandboxError(f"{self.folder}/home.json was written by a newer release: upgrade to use it")
        return manifest

    def belongs_to(self, workspace: str) -> bool:
        """Whether the folder at that path is still the project for which this home was made."""
        if not os.path.isdir(workspace) or self.folder.name != paths.hashed(workspace):
            return False
        if not (known := self.manifest().get("project")):
            return birth_time(workspace) <= birth_time(self.files)
        return all(known.get(name, value) == value for name, value in _identity(workspace).items())

    @contextmanager
    def used(self, workspace: str, settings: Mapping[str, bytes]) -> Iterator[list[str]]:
        """Get the home ready for a run, and keep it from being removed. Gives warnings for the user."""
        with self._lock("home.setup", fcntl.LOCK_EX):
            warnings = []
            if os.path.isdir(self.files) and not self.belongs_to(workspace):
                aside = self._set_aside(workspace)
                is_listed = self == KeptHome.of(workspace, self.programs)
                warnings.append(
                    "this is not the project that was at this path before, so it got a new kept home\n"
                    + (
                        "`sandbox homes` lists the earlier one"
                        if is_listed
                        else f"the earlier one is in {aside}"
                    )
                )
            paths.make_private(Path(self.files))
            copied = self.manifest().get("settings", {})
            warnings += self._copy_settings(settings, copied)
            manifest = {
                "v": VERSION,
                "workspace": workspace,
                "project": _identity(workspace),
                "settings": copied,
            }
            paths.replace_file(self.folder / "home.json", json.dumps(manifest).encode())
            in_use = self._lock("home.lock", fcntl.LOCK_SH)
        with in_use:
            yield warnings

    def is_in_use(self) -> bool:
        try:
            self._lock("home.lock", fcntl.LOCK_EX | fcntl.LOCK_NB).close()
        except BlockingIOError:
            return True
        return False

    def remove(self) -> None:
        with self._lock("home.setup", fcntl.LOCK_EX):
            if self.is_in_use():
                raise SandboxError("a run is using it")
            # First, or the next run would take the missing files for a logout, and pass that on.
            self.sync_state.unlink(missing_ok=True)
            remove_tree(self.layers)
            remove_tree(self.files)
            (self.folder / "home.json").unlink(missing_ok=True)

    def _lock(self, name: str, operation: int) -> BinaryIO:
        file = open(paths.make_private(self.folder) / name, "ab")  # noqa: SIM115
        try:
            fcntl.flock(file, operation)
        except OSError:
            file.close()
            raise
        return file

    def _set_aside(self, workspace: str) -> Path:
        """The earlier project's logins and code must not reach this one. They may still be wanted, so they stay."""
        aside = paths.make_private(self.folder.with_name(f"{self.folder.name}-{time.time_ns()}"))
        manifest = self.manifest() | {"v": VERSION, "workspace": workspace}
        for name in _PARTS:
            with suppress(FileNotFoundError):
                os.rename(self.folder / name, aside / name)
        paths.replace_file(aside / "home.json", json.dumps(manifest).encode())
        return aside

    def _copy_settings(self, settings: Mapping[str, bytes], copied: dict[str, str]) -> Iterator[str]:
        """A file follows the host's until a run changes it, as by logging in. `copied` has the host's last hashes."""
        for name in sorted(settings.keys() | copied.keys()):
            path, before = f"{self.files}/{name}", copied.pop(name, None)
            present, wanted = _digest_of(path), _digest(settings[name]) if name in settings else None
            if wanted:
                copied[name] = wanted
            if present == wanted:
                continue
            if present in (before, None):
                with suppress(OSError):
                    write_below(self.files, name, settings.get(name))
                    continue
            if wanted:
                yield (
                    f"the kept home has a ~/{name} of its own, so your settings in that file were not used\n"
                    f"to use them again, remove {path}"
                )


def placeholders_file(workspace: Path, policy: Policy) -> Path:
    """One for all of a workspace's kept homes, so that a fork has its parent's. A shared login may hold one too."""
    return (
        paths.state() / "programs" if policy.programs else paths.workspace_state(workspace)
    ) / "placeholders.json"


def _identity(workspace: str) -> dict[str, list[int]]:
    """File systems use an inode's number again, so its time of creation counts too."""
    present = (name for name in (".", ".git") if os.path.isdir(f"{workspace}/{name}"))
    return {
        name: [os.stat(f"{workspace}/{name}").st_ino, birth_time(f"{workspace}/{name}")] for name in present
    }


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def _digest_of(path: str) -> str | None:
    """None if there is no such file. An empty one is a mount point that a grant has left."""
    if not os.path.lexists(path):
        return None
    with suppress(PolicyError):
        if os.path.realpath(path) == path:
            return _digest(content) if (content := read_small(path)) else None
    return "not a file"
