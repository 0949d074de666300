"""A run's private folders, such as home and /tmp. They are on disk, so that work left in them can be kept."""

import os
from collections.abc import Mapping
from contextlib import suppress

from sandbox.filesystem.mounts import Mounts
from sandbox.util import paths
from sandbox.util.files import write_below


def run_folder(run: str) -> str:
    return f"{paths.state()}/scratch/{run}"


def host_folder(run: str, path: str) -> str:
    """Where the private folder that the sandbox sees at `path` is on the host."""
    return f"{run_folder(run)}/{paths.hashed(path)[:8]}"


def create(run: str, mounts: Mounts, home: str, files: Mapping[str, bytes]) -> None:
    """Make the folders, and put `files` in the home."""
    paths.make_private(paths.state() / "scratch" / run)
    for mount in mounts:
        if mount.access == "scratch":
            os.mkdir(folder := host_folder(run, mount.path), 0o700)
            if mount.path.endswith("/tmp"):
                os.chmod(folder, 0o1777)
    if private := mounts.at(home):
        for name, content in files.items():
            if mounts.covering(f"{home}/{name}") is private:
                with suppress(OSError):
                    write_below(private.source or host_folder(run, home), name, content)
