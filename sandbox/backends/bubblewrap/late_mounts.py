"""The mounts that are made once bubblewrap has built the root, and before any command starts.

bubblewrap reads the whole mount table for each of its mounts, which takes seconds for a thousand. Nor can it
mount a symlink, or an overlay before 0.11.
"""

import marshal
import os
import socket
import threading
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress

from sandbox.backends.bubblewrap import remount
from sandbox.backends.bubblewrap.remount import Change, Failures
from sandbox.backends.guest_files import GUEST_FOLDER
from sandbox.filesystem.mounts import Mount, Mounts
from sandbox.filesystem.plan import MountPlan
from sandbox.util import fork, mountinfo
from sandbox.util.imports import python_arguments
from sandbox.util.pathnames import ancestors, folders_above, topmost_of

PINS = f"{GUEST_FOLDER}/pins"
PINNED_VIEW = f"{PINS}/view"  # Where the mount table lists the pinned folders.
_CLONE_FS = 0x200
_DEVICES = ("null", "zero", "full", "random", "urandom", "tty")


def select(mounts: Mounts, copies: Collection[str]) -> dict[str, Mount]:
    """The restrictions that need no file from outside the sandbox, and have no mount of bubblewrap's below them."""

    def is_in_reach(mount: Mount) -> bool:
        if mount.path in copies:  # bubblewrap puts a file over this mask.
            return False
        above = mounts.above(mount.path)
        return mount.access != "read" or not (mount.source or mount.layered or (above and above.source))

    possible = {mount.path: mount for mount in filter(is_in_reach, mounts.restrictions())}
    above_others = folders_above(mount.path for mount in mounts if mount.path not in possible)
    return {
        path: mount
        for path, mount in possible.items()
        if mount.role == "anti-rename" or path not in above_others
    }


def borrowed_overlays(
    owners: Mapping[str, int], mount_plan: MountPlan, late: Collection[str]
) -> Iterator[Change]:
    mounts = mount_plan.mounts
    for folder in sorted(owners):
        early = (mount.path for mount in mounts.below(folder) if mount.path not in late)
        children = (path for path in early if mounts.above(path) is mounts.at(folder))
        yield "borrow", folder, (owners[folder], mount_plan.to_guest(folder)), *children


def changes(late: Collection[Mount], pid: int, shared_memory: int) -> Iterator[Change]:
    yield "resize", "/dev", str(shared_memory)  # It has /dev/shm, and is the only writable mount in memory.
    if os.getuid() == 0:  # The device nodes are the host's own, and root could chmod them as their owner.
        yield from (("freeze", f"/dev/{name}") for name in _DEVICES)
    pinned = [mount.path for mount in late if mount.role == "anti-rename"]
    in_view = topmost_of(map(os.path.dirname, pinned))
    if pinned:
        yield "view", PINS, *sorted(set(filter(None, map(in_view, pinned))))
    for mount in late:
        if mount.access == "read" and in_view(mount.path):
            yield "read", mount.path, PINNED_VIEW
        elif mount.role != "anti-rename":
            yield mount.access, mount.path
    if pinned:
        yield "pins", PINS, *pinned
    # The host may have another file system mounted in a protected folder.
    if folders := {mount.path for mount in late if mount.access == "read" and mount.folder}:
        hidden = {mount.path for mount in late if mount.access == "hide"}
        for entry in mountinfo.read(pid):
            steps = (entry.path, *ancestors(entry.path))
            if not folders.isdisjoint(steps[1:]) and hidden.isdisjoint(steps):
                yield "freeze", entry.path


class Remounter:
    """Applies one list of changes. Joining a user namespace takes a process with a single thread."""

    def __init__(self, *, has_image: bool = False) -> None:
        # Root can usually stay in its own user namespace, which saves a process. But a thread whose root is an
        # image could load that image's code into the launcher.
        self._may_use_thread = os.getuid() == 0 and not has_image
        self._helper: socket.socket | None = None

    def start(self) -> None:
        """Start the process in advance, if one is likely to be needed."""
        if not self._may_use_thread:
            self._start_helper()

    def apply(self, pid: int, changes: Sequence[Change]) -> Failures:
        done: list[Failures] = []

        def from_thread() -> None:
            with suppress(OSError):
                os.unshare(_CLONE_FS)
                remount.enter(pid, join_userns=False)
                done.append(remount.apply(list(changes)))

        if self._may_use_thread and not any(change[0] == "borrow" for change in changes):
            thread = threading.Thread(target=from_thread)
            thread.start()
            thread.join()
        if not done:
            helper = self._helper or self._start_helper()
            with suppress(OSError, EOFError), helper.makefile("rb") as answer:
                helper.sendall(marshal.dumps((pid, list(changes))))
                helper.shutdown(socket.SHUT_WR)
                done.append(marshal.loads(answer.read()))
        return done[0] if done else {"": "its mount namespace cannot be joined"}

    def close(self) -> None:
        if self._helper:
            self._helper.close()
            self._stop_helper()
            self._helper = None

    def _start_helper(self) -> socket.socket:
        self._helper, helper_end = socket.socketpair()
        with helper_end:
            number = helper_end.fileno()
            arguments = python_arguments(f"import {remount.__name__} as r; r.serve({number})")
            self._stop_helper = fork.start(lambda: remount.serve(number), arguments, (number,))
        return self._helper


def remount_now(pid: int, changes: Sequence[Change], *, has_image: bool = False) -> bool:
    """For a sandbox that is running. Returns whether every change was made."""
    remounter = Remounter(has_image=has_image)
    try:
        return not remounter.apply(pid, changes)
    finally:
        remounter.close()
        fork.reap_killed()
