"""Compiles a mount plan into a Seatbelt (SBPL) profile. Paths go in as parameters, which prevents SBPL injection."""

import os
import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from sandbox.filesystem.mounts import Mount, Mounts
from sandbox.filesystem.plan import MountPlan
from sandbox.filesystem.sensitive import AUTORUN_NAMES
from sandbox.util.errors import PolicyError
from sandbox.util.pathnames import ancestors, folders_above

_STATIC_PROFILES = ("base.sbpl", "system.sbpl")


class Marks(NamedTuple):
    """The made-up Mach services that only the profiles of one run, and of one of its commands, allow."""

    run: str
    job: str

    @classmethod
    def of(cls, run: str, marker: str) -> "Marks":
        return cls(f"sandbox.run.{run}", f"sandbox.job.{run}.{marker}")


@dataclass(frozen=True)
class Profile:
    """SBPL text, and the values of its parameters P0, P1, ..."""

    text: str
    parameters: tuple[str, ...]

    def arguments(self, marks: Marks, terminal: str = os.devnull) -> dict[str, str]:
        """Every parameter, with those that differ from command to command."""
        numbered = {f"P{number}": value for number, value in enumerate(self.parameters)}
        return numbered | {"RUN": marks.run, "JOB": marks.job, "TERMINAL": terminal}

    def command(self, program: str, marks: Marks, terminal: str = os.devnull) -> list[str]:
        values = (f"-D{name}={value}" for name, value in self.arguments(marks, terminal).items())
        return [program, "-p", self.text, *values, "--"]


def to_guest_path(mounts: Mounts, path: str) -> str:
    """Seatbelt has no mounts, so a staged copy or a kept home is used at its real location."""
    over = mounts.covering(path)
    while (
        over
        and not over.source
        and over.role in ("protected", "anti-rename", "hidden", "socket", "mandatory")
    ):
        over = mounts.above(over.path)
    return over.source + path[len(over.path) :] if over and over.source and over.access != "link" else path


def compile_profile(
    mount_plan: MountPlan, private: str, home: str, proxy_port: int, published: Iterable[int]
) -> Profile:
    """`private` is the folder that holds this run's `tmp` and read-only `etc`, and `home` is its fresh home."""
    lines = [(Path(__file__).parent / name).read_text() for name in _STATIC_PROFILES]
    parameters: dict[str, int] = {}

    def rule(form: str, *values: str) -> None:
        names = (f'(param "P{parameters.setdefault(value, len(parameters))}")' for value in values)
        lines.append(form.format(*names))

    private_mounts = [Mount(path, "write", "private", "") for path in (home, f"{private}/tmp")]
    mounts = [Mount(f"{private}/etc", "read", "private", ""), *private_mounts, *_relocated(mount_plan.mounts)]
    lines.append("; The mount plan. A folder's rule comes before the rules for its contents.")
    for mount in sorted(mounts, key=lambda mount: mount.path.split("/")):
        if mount.access == "link":
            rule("(allow file-read-metadata (literal {}))", mount.path)
        elif mount.access == "write":
            rule("(allow file-read* file-write* file-clone (subpath {}))", mount.path)
        else:
            rule(f"({'allow' if mount.access == 'read' else 'deny'} file-read* (subpath {{}}))", mount.path)
            rule("(deny file-write* (regex {}))", case_insensitive_regex(mount.path))
    lines.append("; Programs stat each folder on the way to a file, and git stats the files that it ignores.")
    visible = [mount.path for mount in mounts if mount.access != "hide"]
    blank = [mount.path for mount in mounts if mount.access == "blank"]
    for path in sorted({*blank, *(folder for child in visible for folder in ancestors(child))}):
        rule("(allow file-read-metadata (literal {}))", path)
    lines.append("; A folder that holds a hidden path cannot be cloned.")
    hidden = [mount.path for mount in mounts if mount.access in ("hide", "blank")]
    for path in sorted({*hidden, *folders_above(hidden)}):
        rule("(deny file-clone (literal {}))", path)
    lines.append("; A folder that holds a protected path cannot be renamed.")
    for mount in mounts:
        if mount.access == "write" and mount.folder:
            rule("(deny file-write-unlink (literal {}))", mount.path)
    lines.append("; Protected paths that do not exist yet cannot be created, in any letter case.")
    protected = {
        *mount_plan.protected_reasons,
        *(f"{root}/{name}" for root in mount_plan.roots for name in AUTORUN_NAMES),
    }
    for path in sorted(protected - set(mount_plan.unprotected)):
        if not os.path.lexists(path):
            rule("(deny file-write* (regex {}))", case_insensitive_regex(path))

    lines.append("; Loopback is the whole machine's, so only our own ports are open.")
    lines.append(f'(allow network-outbound (remote tcp "localhost:{proxy_port}"))')
    for port in published:
        lines.append(f'(allow network-bind network-inbound (local tcp "localhost:{port}"))')
        lines.append(f'(allow network-outbound (remote tcp "localhost:{port}"))')
    lines.append("(allow system-socket (socket-domain AF_UNIX))")
    for mount in private_mounts:
        rule("(allow network-bind network-inbound (local unix-socket (subpath {})))", mount.path)
    for mount in (
        *private_mounts,
        *(mount for mount in mounts if (mount.role, mount.access) == ("socket", "read")),
    ):
        rule("(allow network-outbound (remote unix-socket (subpath {})))", mount.path)
    lines.append('(allow file-read* file-write-data file-ioctl (literal (param "TERMINAL")))')
    return Profile("\n".join(lines), tuple(parameters))


def case_insensitive_regex(path: str) -> str:
    """A regular expression for a path and all below it. Most Mac volumes ignore case."""

    def letter_pattern(letter: str) -> str:
        if letter.isascii() and letter.isalpha():
            # The long s and the Kelvin sign fold to these letters too.
            folded = {"s": "\u017f", "k": "\u212a"}.get(letter.lower())
            both = f"[{letter.lower()}{letter.upper()}]"
            return f"({both}|{folded})" if folded else both
        return _escaped(letter)

    folder, name = os.path.split(path)  # The folders exist, so the kernel spells them as they are on disk.
    return f"^{_escaped(folder.rstrip('/'))}/{''.join(map(letter_pattern, name))}(/|$)"


def _escaped(text: str) -> str:
    return re.sub(r"[\\.^$*+?()[\]{}|]", r"\\\g<0>", text)


def _relocated(mounts: Mounts) -> list[Mount]:
    """The mounts that need rules, each at the path where commands will find it."""
    if sum(mount.role == "workspace" and bool(mount.source) for mount in mounts) > 1:
        raise PolicyError(
            "Seatbelt cannot hold a linked worktree for review: add --in-place or --backend docker"
        )
    relocated = []
    for mount in mounts:
        path = mount.path if mount.access == "link" else to_guest_path(mounts, mount.path)
        if mount.access == "read" and path != mount.path:
            raise PolicyError(
                f"Seatbelt cannot keep {mount.path} read-only under review: add --in-place or --backend docker"
            )
        if mount.role not in ("system", "cache") and mount.access not in ("scratch", "parent"):
            relocated.append(mount._replace(path=path))
    return relocated
