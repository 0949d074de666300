"""Empty files to mount over others. /dev/null would do, but git refuses to work beside a device."""

import os
from contextlib import suppress

from sandbox import places
from sandbox.view.mounts import Mounts

MODES = {"blank": 0o444, "hide": 0o000}


def path(access: str) -> str:
    return str(places.state() / "masks" / access)


def make(mounts: Mounts) -> None:
    for access in {mount.access for mount in mounts if not mount.folder} & MODES.keys():
        places.make_private(places.state() / "masks")
        with suppress(FileExistsError):
            os.close(os.open(path(access), os.O_CREAT | os.O_EXCL | os.O_WRONLY, MODES[access]))
