"""Translates a mount plan into bubblewrap's arguments, an ordered list of set-up operations."""

import os
import shlex
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from sandbox.backends import masks
from sandbox.backends.base import SandboxSpec
from sandbox.filesystem import scratch
from sandbox.filesystem.mounts import Mount, Mounts, check_count
from sandbox.util.pathnames import within

MAX_MOUNTS = 2000  # bubblewrap accepts 9,000 arguments, and its start-up time is quadratic in the mounts.
DATA_FD = "FD"  # Replaced at launch by the number of the descriptor that holds the step's data.


class Step(NamedTuple):
    """Some bubblewrap options, with the reason that `--dry-run` shows beside them."""

    args: tuple[str, ...]
    why: str = ""
    data: bytes | str | None = None  # Content, or the path of a file to copy.

    def __str__(self) -> str:
        return shlex.join(self.args) + (f"  # {self.why}" if self.why else "")


def file_step(path: str, data: bytes | str, why: str = "", mode: int = 0o444) -> Step:
    """Copy a file into the new root, which takes a tenth of the time of a bind mount."""
    return Step(("--perms", f"{mode:04o}", "--file", DATA_FD, path), why, data)


def root_steps(spec: SandboxSpec, early: Sequence[Mount], generated: Mapping[str, bytes]) -> Iterator[Step]:
    """Build the root filesystem. `generated` maps guest paths to content that replaces the host's file."""
    mounts = spec.mount_plan.mounts
    check_count(len(early), MAX_MOUNTS)
    yield Step(("--proc", "/proc", "--dev", "/dev", "--dir", "/run"), "the sandbox's own")
    for mount in early:
        if mount.path not in generated or mount.role != "system":
            yield _mount_step(spec.run, mount, mounts, spec.overlays)
    for path, content in generated.items():
        if mounts.is_visible(os.path.dirname(path)):  # The user has granted the host's own /etc.
            path = os.path.realpath(path)
        over = mounts.covering(path)
        if over is None or (over.role == "system" and over.path == path):
            yield file_step(path, content, "made for this run")
        elif over.from_host and os.path.isfile(path) and not mounts.at(path):
            yield Step(("--perms", "0444", "--ro-bind-data", DATA_FD, path), "made for this run", content)


def copy_steps(mounts: Mounts, copies: Mapping[str, bytes]) -> Iterator[Step]:
    """Put copies of the user's settings where the host's own files are masked or out of reach."""
    for path, content in copies.items():
        over, why = mounts.covering(path), "a copy without credentials"
        if over and over.path == path:
            yield Step(("--perms", "0444", "--ro-bind-data", DATA_FD, path), why, content)
        elif not (over and over.from_host):
            yield file_step(path, content, why)


def read_only_steps(mounts: Iterable[Mount]) -> Iterator[Step]:
    """Remount read-only. These steps come last, since earlier ones create mount points in these folders."""
    for mount in mounts:
        if mount.access in ("hide", "parent") and mount.folder:
            yield Step(("--remount-ro", mount.path))
    yield Step(("--remount-ro", "/"))
    if os.getuid() == 0:
        yield Step(
            ("--remount-ro", "/proc"), "root owns the kernel's files here, and needs no capability for them"
        )


def _mount_step(run: str, mount: Mount, mounts: Mounts, overlays: Mapping[str, tuple[str, str]]) -> Step:
    path, source = mount.path, mount.source or mount.path
    args: tuple[str, ...]
    if path in overlays:
        args = ("--overlay-src", path, "--overlay", *overlays[path], path)
    elif mount.access == "link":
        args = ("--symlink", source, path)
    elif mount.access == "scratch":
        args = ("--bind", scratch.host_folder(run, path), path)
    elif mount.access == "parent":
        args = ("--tmpfs", path)
    elif mount.access == "hide" and mount.folder:
        args = ("--perms", "0111", "--tmpfs", path)  # It is made this early only if it holds other mounts.
    elif mount.access in masks.MODES:
        args = ("--ro-bind", masks.path(mount.access), path)
    elif mount.role == "system" and not mount.folder and not mounts.above(path):
        return file_step(path, source, mount.why)
    elif mount.access == "write":
        args = ("--dev-bind" if within(path, "/dev") else "--bind", source, path)
    else:
        args = ("--ro-bind", source, path)
    return Step(args, mount.why)
