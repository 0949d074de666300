"""A file view as a Seatbelt profile. No path is ever part of its text: each goes in as a parameter."""

import os
import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path

from sandbox.filesystem.mounts import Mount, Mounts, ancestors
from sandbox.filesystem.plan import MountPlan
from sandbox.filesystem.sensitive import AUTORUN_NAMES
from sandbox.util.errors import PolicyError

_FIXED = ("base.sbpl", "system.sbpl")


@dataclass(frozen=True)
class Profile:
    text: str
    parameters: tuple[str, ...]

    def command(self, program: str, terminal: str = os.devnull) -> list[str]:
        values = [
            *(f"P{number}={value}" for number, value in enumerate(self.parameters)),
            f"TERMINAL={terminal}",
        ]
        return [program, "-p", self.text, *(f"-D{value}" for value in values), "--"]


def to_guest_path(mounts: Mounts, path: str) -> str:
    """With no mounts, a held copy or a kept home is used where it lies."""
    over = mounts.over(path)
    while (
        over
        and not over.source
        and over.role in ("protected", "anti-rename", "hidden", "socket", "mandatory")
    ):
        over = mounts.above(over.path)
    return over.source + path[len(over.path) :] if over and over.source and over.access != "link" else path


def compile_profile(
    mount_plan: MountPlan, private: str, proxy_port: int, published: Iterable[int]
) -> Profile:
    """`private` holds this run's `home`, `tmp` and, read-only, `etc`."""
    lines = [(Path(__file__).parent / name).read_text() for name in _FIXED]
    parameters: dict[str, int] = {}

    def rule(form: str, *values: str) -> None:
        names = (f'(param "P{parameters.setdefault(value, len(parameters))}")' for value in values)
        lines.append(form.format(*names))

    own = [Mount(f"{private}/{name}", "write", "private", "") for name in ("home", "tmp")]
    mounts = [Mount(f"{private}/etc", "read", "private", ""), *own, *_placed(mount_plan.mounts)]
    lines.append("; The view. A folder's rule comes before those of what is in it.")
    for mount in sorted(mounts, key=lambda each: each.path.split("/")):
        if mount.access == "link":
            rule("(allow file-read-metadata (literal {}))", mount.path)
        elif mount.access == "write":
            rule("(allow file-read* file-write* (subpath {}))", mount.path)
        else:
            rule(f"({'allow' if mount.access == 'read' else 'deny'} file-read* (subpath {{}}))", mount.path)
            rule("(deny file-write* (regex {}))", any_case(mount.path))
    lines.append("; Programs look at each folder on the way to a file, and git at the files that it ignores.")
    seen = [mount.path for mount in mounts if mount.access != "hide"]
    blank = [mount.path for mount in mounts if mount.access == "blank"]
    for path in sorted({*blank, *(folder for each in seen for folder in ancestors(each))}):
        rule("(allow file-read-metadata (literal {}))", path)
    lines.append("; A folder that holds a guarded path cannot be moved away.")
    for mount in mounts:
        if mount.access == "write" and mount.folder:
            rule("(deny file-write-unlink (literal {}))", mount.path)
    lines.append("; Guards hold for paths that do not exist yet, in any letter case.")
    unborn = {
        *mount_plan.protected_reasons,
        *(f"{root}/{name}" for root in mount_plan.roots for name in AUTORUN_NAMES),
    }
    for path in sorted(unborn - set(mount_plan.unprotected)):
        if not os.path.lexists(path):
            rule("(deny file-write* (regex {}))", any_case(path))

    lines.append("; Loopback is the whole machine's, so only our own ports are open.")
    lines.append(f'(allow network-outbound (remote tcp "localhost:{proxy_port}"))')
    for port in published:
        lines.append(f'(allow network-bind network-inbound (local tcp "localhost:{port}"))')
        lines.append(f'(allow network-outbound (remote tcp "localhost:{port}"))')
    lines.append("(allow system-socket (socket-domain AF_UNIX))")
    for mount in own:
        rule("(allow network-bind network-inbound (local unix-socket (subpath {})))", mount.path)
    for mount in (*own, *(each for each in mounts if (each.role, each.access) == ("socket", "read"))):
        rule("(allow network-outbound (remote unix-socket (subpath {})))", mount.path)
    lines.append('(allow file-read* file-write-data file-ioctl (literal (param "TERMINAL")))')
    return Profile("\n".join(lines), tuple(parameters))


def any_case(path: str) -> str:
    """A regular expression for a path and all below it. Most Mac volumes ignore case."""

    def spelt(letter: str) -> str:
        if letter.isascii() and letter.isalpha():
            # The long s and the Kelvin sign fold to these letters too.
            odd = {"s": "\u017f", "k": "\u212a"}.get(letter.lower())
            both = f"[{letter.lower()}{letter.upper()}]"
            return f"({both}|{odd})" if odd else both
        return _escaped(letter)

    folder, name = os.path.split(path)  # The kernel names the folders, which exist, as they are on disk.
    return f"^{_escaped(folder.rstrip('/'))}/{''.join(map(spelt, name))}(/|$)"


def _escaped(text: str) -> str:
    return re.sub(r"[\\.^$*+?()[\]{}|]", r"\\\g<0>", text)


def _placed(mounts: Mounts) -> list[Mount]:
    if sum(mount.role == "workspace" and bool(mount.source) for mount in mounts) > 1:
        raise PolicyError(
            "Seatbelt cannot hold a linked worktree for review: add --in-place or --backend docker"
        )
    placed = []
    for mount in mounts:
        path = mount.path if mount.access == "link" else to_guest_path(mounts, mount.path)
        if mount.access == "read" and path != mount.path:
            raise PolicyError(
                f"Seatbelt cannot keep {mount.path} read-only under review: add --in-place or --backend docker"
            )
        if mount.role != "system" and mount.access != "scratch":
            placed.append(replace(mount, path=path))
    return placed
