"""A file view as bubblewrap's ordered list of set-up operations."""

import os
import shlex
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from sandbox.backends import masks
from sandbox.filesystem.mounts import Mount, Mounts, within
from sandbox.util.errors import PolicyError

MOST_MOUNTS = 2000  # bubblewrap takes 9,000 arguments, and time that grows with the square of the mounts.
DATA = "FD"  # Stands for the descriptor that will carry a step's data.


@dataclass(frozen=True, slots=True)
class Step:
    words: tuple[str, ...]
    why: str = ""
    data: bytes | str | None = None  # Content, or the path of a file to copy.

    def __str__(self) -> str:
        return shlex.join(self.words) + (f"  # {self.why}" if self.why else "")


def file_step(path: str, data: bytes | str, why: str = "", mode: int = 0o444) -> Step:
    """A copy in the new root costs a tenth of a mount."""
    return Step(("--perms", f"{mode:04o}", "--file", DATA, path), why, data)


def root_steps(
    mounts: Mounts, overlays: Mapping[str, tuple[str, str]], generated: Mapping[str, bytes]
) -> Iterator[Step]:
    if len(mounts) > MOST_MOUNTS:
        raise PolicyError(
            f"this policy needs {len(mounts):,} mounts, and the limit is {MOST_MOUNTS:,}\n"
            "hide or protect whole folders instead of the files in them"
        )
    yield Step(("--proc", "/proc", "--dev", "/dev", "--dir", "/run"), "the sandbox's own")
    for mount in mounts:
        if mount.path not in generated or mount.role != "system":
            yield _step(mount, mounts, overlays)
    for path, content in generated.items():
        if mounts.shows(os.path.dirname(path)):  # The user has granted the host's own /etc.
            path = os.path.realpath(path)
        over = mounts.over(path)
        if over is None or (over.role == "system" and over.path == path):
            yield file_step(path, content, "made for this run")
        elif over.from_host and os.path.isfile(path) and not mounts.at(path):
            yield Step(("--perms", "0444", "--ro-bind-data", DATA, path), "made for this run", content)


def sealing_steps(mounts: Mounts) -> Iterator[Step]:
    """These come last, since mount points are made in these folders."""
    for mount in mounts:
        if mount.access == "hide" and mount.folder:
            yield Step(("--remount-ro", mount.path))
    yield Step(("--remount-ro", "/"))
    if os.getuid() == 0:
        yield Step(
            ("--remount-ro", "/proc"), "root owns the kernel's files here, and needs no capability for them"
        )


def _step(mount: Mount, mounts: Mounts, overlays: Mapping[str, tuple[str, str]]) -> Step:
    path, source = mount.path, mount.source or mount.path
    words: tuple[str, ...]
    if path in overlays:
        words = ("--overlay-src", path, "--overlay", *overlays[path], path)
    elif mount.access == "link":
        words = ("--symlink", source, path)
    elif mount.access == "scratch":
        words = ("--perms", "1777" if path.endswith("/tmp") else "0700", "--tmpfs", path)
    elif mount.access == "hide" and mount.folder:
        words = ("--perms", "0111" if mounts.below(path) else "0000", "--tmpfs", path)
    elif mount.access in masks.MODES:
        words = ("--ro-bind", masks.path(mount.access), path)
    elif mount.role == "system" and not mount.folder and not mounts.above(path):
        return file_step(path, source, mount.why)
    elif mount.access == "write":
        words = ("--dev-bind" if within(path, "/dev") else "--bind", source, path)
    else:
        words = ("--ro-bind", source, path)
    return Step(words, mount.why)
