"""In the remount helper: makes an image the root of a sandbox that has started, and moves its workspace.

Until then the sandbox has only the host's programs, so no code of the image runs before the guards are in place.
"""

import os
import stat
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import TypedDict

from sandbox.backends.bubblewrap.mount_calls import (
    BIND,
    MOVE,
    NODEV,
    NOSUID,
    REC,
    Opened,
    detach,
    mask,
    mount,
    pivot_root,
    set_read_only,
)

SETUP = "/.sandbox-setup"  # It goes with the old root.
IMAGE, WORK = f"{SETUP}/image", f"{SETUP}/work"
_NEW, _GENERATED, _HOME = f"{WORK}/root", f"{WORK}/generated", f"{WORK}/home"
_OWN_FILES = "/.sandbox"
_MAX_PREPENDED_TO = 1 << 20


class NewRoot(TypedDict):
    files: dict[str, bytes]  # These four make a layer of their own, just above the image.
    prepended: dict[str, bytes]
    folders: list[str]
    links: dict[str, str]
    moves: list[tuple[str, str, bool]]  # Each mount's path, its new path, and whether it is a folder.
    home: str
    private_home: str | None  # Where that is mounted now.
    # None leaves the image's own home. Otherwise the private one covers it, or with options lies over it as a layer.
    home_options: str | None
    # For a writable root: the layers that earlier runs wrote with the latest first, the upper folder, and more options.
    layers: tuple[list[str], str, str] | None


def switch(_: str, new: NewRoot) -> None:
    mount("tmpfs", WORK, 0, "tmpfs", "mode=755")
    for folder in (_NEW, _GENERATED, _HOME, f"{WORK}/work"):
        os.mkdir(folder)
    _give_to_root(_GENERATED)
    _overlay(_NEW, f"lowerdir={IMAGE},upperdir={_GENERATED},workdir={WORK}/work")
    _generate(new)
    if new["layers"]:
        lowers, upper, options = new["layers"]
        detach(_NEW)
        _give_to_root(upper)
        _overlay(_NEW, f"lowerdir={':'.join([*lowers, _GENERATED, IMAGE])},upperdir={upper},{options}")
    mount(_OWN_FILES, _OWN_FILES, BIND | REC)  # Only a mount can be moved.
    with ExitStack() as opened:
        sources = [opened.enter_context(Opened(path)) for path, _, _ in new["moves"]]
        if new["private_home"]:
            with Opened(new["private_home"]) as source:
                mount(source, _HOME, MOVE)
        # The home comes first, so that an image cannot choose a place for it in a folder of the host. It must come
        # after a folder that holds it on the host too, such as /tmp.
        is_in_place = new["home"] == new["private_home"]
        holders = [path for _, path, _ in new["moves"] if is_in_place and new["home"].startswith(f"{path}/")]
        if not holders:
            _mount_home(new)
        for source, (_, path, is_folder) in zip(sources, new["moves"], strict=True):
            _make_mount_point(_NEW, path, is_folder)
            with Opened(_NEW + path) as target:
                mount(source, target, MOVE)
            if [path] == holders[-1:]:
                _mount_home(new)
    if not new["layers"]:
        set_read_only(_NEW)
    pivot_root(_NEW)


def relocate(path: str, new_path: str, leaves_link: bool) -> None:
    """Move a mount. What it covered has none of its guards, so a symlink or a mask takes its place."""
    with ExitStack() if os.path.isdir(new_path) else _writable(new_path):
        _make_mount_point("", new_path, True)
    with Opened(path) as source, Opened(new_path) as target:
        mount(source, target, MOVE)
    with suppress(OSError):
        while True:
            detach(path)
    if not leaves_link:
        return mask(path, "hide")
    with _writable(os.path.dirname(path)), Opened(os.path.dirname(path)) as parent:
        os.rmdir(name := f"{parent}/{os.path.basename(path)}")
        return os.symlink(new_path, name)


def _overlay(target: str, options: str) -> None:
    try:
        mount("overlay", target, NOSUID | NODEV, "overlay", f"userxattr,{options}")
    except OSError as error:
        cause = "that needs Linux 5.11, and a state folder on a local file system"
        raise OSError(0, f"the image cannot be mounted ({error.strerror}); {cause}") from None


def _generate(new: NewRoot) -> None:
    """The image's symlinks are followed, within a root that has nothing else yet."""
    old_root, umask = os.open("/", os.O_PATH), os.umask(0o022)
    os.chroot(_NEW)
    try:
        files = dict(new["files"])
        for path, start in new["prepended"].items():
            files[path] = start
            with suppress(OSError), open(path, "rb") as file:
                files[path] += file.read(_MAX_PREPENDED_TO)
        _make_folders(os.path.dirname(new["home"]), is_roots=True)
        _make_folders(new["home"], is_roots=False)
        for path in (*files, *new["links"]):
            is_roots = not path.startswith(new["home"] + "/")
            _make_folders(os.path.dirname(path), is_roots=is_roots)
            if path in files:
                with suppress(FileNotFoundError):
                    os.unlink(path)
                with open(path, "xb") as file:
                    file.write(files[path])
                if is_roots:
                    _give_to_root(path)
            else:
                with suppress(OSError):
                    os.rmdir(path)
                with suppress(FileExistsError):
                    os.symlink(new["links"][path], path)
        # In a lower layer, the folders above a mount cannot be renamed.
        for _, path, is_folder in new["moves"]:
            _make_mount_point("", path, is_folder)
        for path in new["folders"]:
            _make_mount_point("", path, True)
    except OSError as error:
        name = f"{error.filename}: " if error.filename else ""
        raise OSError(0, f"the image has something in the way: {name}{error.strerror}") from None
    finally:
        os.umask(umask)
        os.chroot(f"self/fd/{old_root}")
        os.close(old_root)


def _mount_home(new: NewRoot) -> None:
    if (options := new["home_options"]) is None:
        return None
    _make_mount_point(_NEW, home := new["home"], True)
    with Opened(_NEW + home) as target:
        # An empty lower folder would only cost time.
        if options:
            with suppress(OSError), Opened(IMAGE + home) as lower:
                if os.listdir(lower):
                    return _overlay(target, f"lowerdir={lower},{options}")
        return mount(_HOME, target, BIND)


def _make_folders(path: str, *, is_roots: bool) -> None:
    if not os.path.isdir(path):
        _make_folders(os.path.dirname(path), is_roots=is_roots)
        os.mkdir(path)
        if is_roots:
            _give_to_root(path)


def _make_mount_point(root: str, path: str, is_folder: bool) -> None:
    """Symlink attack: a link of the image, or of an earlier run, must not lead this into a folder of the host."""
    folder, names = os.open(root or "/", os.O_PATH), path.split("/")[1:]
    try:
        for depth, name in enumerate(names, 1):
            is_last, mode = depth == len(names), 0
            with suppress(FileNotFoundError):
                mode = os.lstat(name, dir_fd=folder).st_mode
            if stat.S_ISLNK(mode) and is_last:
                os.unlink(name, dir_fd=folder)
                mode = 0
            elif mode and stat.S_ISDIR(mode) != (is_folder or not is_last):
                obstacle = "/" + "/".join(names[:depth])
                raise OSError(
                    0, f"{path} cannot be mounted, since {obstacle} is a symlink or of another kind"
                )
            if not mode and is_last and not is_folder:
                os.mknod(name, dir_fd=folder)
            elif not mode:
                os.mkdir(name, dir_fd=folder)
                os.chmod(name, 0o755, dir_fd=folder)
            folder, parent = os.open(name, os.O_PATH | os.O_NOFOLLOW, dir_fd=folder), folder
            os.close(parent)
    finally:
        os.close(folder)


@contextmanager
def _writable(path: str) -> Iterator[None]:
    """For a folder that is the sandbox's own."""
    while not os.path.isdir(path):
        path = os.path.dirname(path)
    is_read_only = os.statvfs(path).f_flag & os.ST_RDONLY
    while is_read_only and path != "/" and os.stat(path).st_dev == os.stat(os.path.dirname(path)).st_dev:
        path = os.path.dirname(path)
    if is_read_only:
        set_read_only(path, 0)
    yield
    if is_read_only:
        set_read_only(path)


def _give_to_root(path: str) -> None:
    with suppress(OSError):  # The sandbox may have no such user.
        os.chown(path, 0, 0)
