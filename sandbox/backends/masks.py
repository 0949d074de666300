"""Empty files to bind-mount over hidden ones. /dev/null would do, but git fails on a device in its work tree."""

import os
from collections.abc import Iterable
from contextlib import suppress

from sandbox.filesystem.mounts import Mount
from sandbox.util import paths

MODES = {"blank": 0o444, "hide": 0o000}


def path(access: str) -> str:
    return str(paths.state() / "masks" / access)


def create(mounts: Iterable[Mount]) -> None:
    for access in {mount.access for mount in mounts if not mount.folder} & MODES.keys():
        paths.make_private(paths.state() / "masks")
        with suppress(FileExistsError):
            os.close(os.open(path(access), os.O_CREAT | os.O_EXCL | os.O_WRONLY, MODES[access]))
