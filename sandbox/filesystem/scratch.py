"""A run's private folders, such as home and /tmp. They are on disk, so that work left in them can be kept."""

import os
from collections.abc import Iterator, Mapping
from pathlib import Path

from sandbox.filesystem import caches
from sandbox.filesystem.mounts import Mount, Mounts
from sandbox.util import paths
from sandbox.util.files import write_below
from sandbox.util.pathnames import ancestors

_PARENT_REASON = "it only stands in for the host's folder, so what is written there would be lost"


def run_folder(run: str) -> str:
    return f"{paths.state()}/scratch/{run}"


def host_folder(run: str, path: str) -> str:
    """Where the private folder that the sandbox sees at `path` is on the host."""
    return f"{run_folder(run)}/{paths.hashed(path)[:8]}"


def layer_name(path: str) -> str:
    """In a folder of layers, the name of the one with the changes to `path`."""
    return paths.hashed(path)[:16]


def layers_folder(run: str) -> str:
    return f"{run_folder(run)}/layers"


def create(run: str, mounts: Mounts, home: str, files: Mapping[str, bytes]) -> dict[str, str]:
    """Make the folders, and put `files` in the home unless that is a kept one. Returns each by its path inside."""
    paths.make_private(Path(run_folder(run)))
    folders = {mount.path: host_folder(run, mount.path) for mount in mounts if mount.access == "scratch"}
    for path, folder in folders.items():
        os.mkdir(folder, 0o700)
        if path.endswith("/tmp"):
            os.chmod(folder, 0o1777)
    for name, content in files.items() if home in folders else ():
        write_below(folders[home], name, content)
    return folders


def home_files(folder: str) -> dict[str, bytes]:
    """The settings that `create` has put in a private home. Ask before any sandbox is given that folder."""
    files = (path for path in Path(folder).rglob("*") if path.is_file())
    return {str(path.relative_to(folder)): path.read_bytes() for path in files}


def read_only_parents(mounts: Mounts, home: str) -> Iterator[Mount]:
    """The folders on the way to the workspace or a grant look like the host's, so `mv notes.txt ..` must fail.

    Those in which tools keep their own files stay writable. So do the upper ones in /tmp, such as pytest's.
    """
    for mount in mounts:
        above = mounts.above(mount.path)
        if mount.role not in ("workspace", "grant") or not (above and above.role == "private"):
            continue
        between = [folder for folder in ancestors(mount.path) if len(folder) > len(above.path)]
        if above.path == home:
            names = {folder: folder[len(home) + 1 :] for folder in reversed(between)}
            between = [f for f, name in names.items() if name[0] != "." and not caches.holds_disposable(name)]
        if between:
            yield Mount(between[0], "parent", "private", _PARENT_REASON)
