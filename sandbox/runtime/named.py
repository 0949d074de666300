"""What is stored of a named sandbox. In its folder, under `named/` in the state folder:

sandbox.json    its workspace, policy and latest run
HASH/           its home, in the form of `kept_home.py`
root/           the changes to its writable root; see `kept_root.py`
socket          where its owner listens
log             what its owner has printed since it started
running.lock    held by its owner
cleanup.lock    held by its owner and its cleanup watchdog, so until nothing of the run is left
"""

import fcntl
import json
import os
import socket
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, Self

from sandbox.filesystem.kept_home import KeptHome
from sandbox.policy.saved_policy import SavedPolicy
from sandbox.policy.system_policy import SystemPolicy
from sandbox.runtime.run_config import RunConfig
from sandbox.util import names, paths
from sandbox.util.errors import SandboxError
from sandbox.util.files import remove_tree
from sandbox.util.state_files import is_locked

VERSION = 1
_MAX_SOCKET_PATH_BYTES = 107


@dataclass(frozen=True)
class SandboxState:
    """The content of sandbox.json. The field names are its keys."""

    name: str  # As it was first typed.
    workspace: str
    cwd: str
    saved: SavedPolicy
    run: str | None = None  # Its latest run, which has its held changes.
    discover: bool = False  # Whether `up` reads the config files, for the restrictions that they have gained.
    ask: bool = False
    forked_from: str | None = None  # Until its first run.
    messages: list[str] = field(
        default_factory=list
    )  # What its owner had to say at the end, until that is shown.
    failure: str | None = None  # Why its latest run was aborted.

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> Self:
        known = {each.name: data[each.name] for each in fields(cls)}
        if not all(isinstance(known[key], str) for key in ("name", "workspace", "cwd")):
            raise TypeError
        known["saved"] = SavedPolicy.from_json(known["saved"])
        return cls(**known)

    def to_json(self) -> dict[str, Any]:
        return {"v": VERSION, **vars(self), "saved": self.saved.to_json()}

    @property
    def config_denials(self) -> tuple[str, ...]:
        return tuple((self.saved.config or {}).get(("network", "deny"), ()))

    @property
    def start_folder(self) -> Path:
        return Path(self.cwd if os.path.isdir(self.cwd) else self.workspace)

    def run_config(self) -> RunConfig:
        return RunConfig(
            self.saved.policy,
            self.workspace,
            resume=self.run,
            cwd=self.start_folder,
            is_interactive=True,
            is_updatable=True,
            name=self.name,
            forked_from=self.forked_from,
        )


class NamedSandbox:
    """A name, whether or not a sandbox has it. While one runs, only its owner writes its state."""

    def __init__(self, name: str) -> None:
        self.name, self.folder = name, names.folder(name)
        self._file = self.folder / names.STATE_FILE

    def exists(self) -> bool:
        return self._file.exists()

    def require(self) -> Self:
        if not self.exists():
            raise SandboxError(
                f"there is no sandbox named {self.name}; `sandbox ps` lists them, and `sandbox up` starts one"
            )
        return self

    def load(self) -> SandboxState:
        self.require()
        try:
            data = json.loads(self._file.read_bytes())
            if data["v"] > VERSION:
                raise SandboxError(f"sandbox {self.name} was stored by a newer release: upgrade to use it")
            return SandboxState.from_json(data)
        except (ValueError, KeyError, TypeError, AttributeError):
            raise SandboxError(
                f"{self._file} is damaged; `sandbox rm --force {self.name}` removes what is left"
            ) from None

    def save(self, state: SandboxState) -> None:
        paths.replace_file(self._file, json.dumps(state.to_json()).encode(), durable=True)

    def delete(self) -> None:
        from sandbox.runtime import kept_root

        kept_root.remove(self.name)
        self._file.unlink(missing_ok=True)
        remove_tree(self.folder)

    def home(self, state: SandboxState) -> KeptHome | None:
        """None if the system policy lets no home last from run to run."""
        if SystemPolicy.load().value("filesystem", "keep_home") is False:
            return None
        return KeptHome(Path(os.path.realpath(self.folder), paths.hashed(state.workspace)))

    def is_running(self) -> bool:
        return is_locked(self.folder / "running.lock")

    def take_running_lock(self) -> int:
        return _lock(self.folder / "running.lock")

    def take_cleanup_lock(self) -> int:
        """Waits until the last run has been cleaned up."""
        while True:
            with suppress(BlockingIOError):
                return _lock(self.folder / "cleanup.lock", fcntl.LOCK_NB)
            self.require_stopped()  # An owner whose starter was killed may have come up meanwhile.
            time.sleep(0.02)

    def require_stopped(self) -> None:
        if self.is_running():
            raise SandboxError(
                f"a sandbox named {self.name} is already running\n"
                f"to use it: sandbox shell --in {self.name}; to stop it: sandbox stop {self.name}"
            )

    @contextmanager
    def changing(self) -> Iterator[None]:
        """One command at a time may start, copy, edit or remove it. The lock's file outlasts its folder."""
        path = self.folder.with_name(f".{self.folder.name}.lock")
        while not os.fstat(descriptor := _lock(path)).st_nlink:
            os.close(descriptor)
        try:
            yield
        finally:
            if not self.folder.exists():
                path.unlink()
            fcntl.flock(descriptor, fcntl.LOCK_UN)  # A forked child may still have the descriptor.
            os.close(descriptor)

    def connect(self) -> socket.socket:
        """Raises SandboxError unless its owner is there."""
        connection = socket.socket(socket.AF_UNIX)
        try:
            with self.socket_address() as address:
                connection.connect(address)
        except OSError as error:
            connection.close()
            if not isinstance(error, FileNotFoundError | ConnectionRefusedError):
                raise SandboxError(f"cannot reach sandbox {self.name}: {error.strerror or error}") from None
            cause = f" ({failure})" if (failure := self.load().failure) else ""
            raise SandboxError(
                f"sandbox {self.name} is stopped{cause}\nto start it again: sandbox up {self.name}"
            ) from None
        return connection

    def owner_pid(self) -> int | None:
        """As the kernel names it, so this works for an owner of any release, and for one that is stuck."""
        with suppress(SandboxError), self.connect() as connection:
            # SO_PEERCRED starts with the pid. The other is macOS's LOCAL_PEERPID.
            option = (socket.SOL_SOCKET, 17, 12) if sys.platform == "linux" else (0, 2, 4)
            return int.from_bytes(connection.getsockopt(*option)[:4], sys.byteorder) or None
        return None

    @contextmanager
    def socket_address(self) -> Iterator[str]:
        """A socket's path can have only about 100 bytes. On Linux a descriptor can shorten it."""
        path, descriptor = f"{self.folder}/socket", os.open(self.folder, os.O_RDONLY)
        try:
            is_too_long = sys.platform == "linux" and len(os.fsencode(path)) > _MAX_SOCKET_PATH_BYTES
            yield f"/proc/self/fd/{descriptor}/socket" if is_too_long else path
        finally:
            os.close(descriptor)


def _lock(path: Path, flags: int = 0) -> int:
    descriptor = os.open(paths.make_private(path.parent) / path.name, os.O_RDWR | os.O_CREAT, 0o600)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | flags)
    except BaseException:
        os.close(descriptor)
        raise
    return descriptor
