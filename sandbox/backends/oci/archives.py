"""Copies the files of an archive or a layout folder into a private folder, where nothing can change them."""

import io
import os
import posixpath
import stat
from collections.abc import Callable
from functools import cache

from sandbox.backends.oci.streams import CHUNK, ImageBudget, TarStream, copy_bytes
from sandbox.util import progress
from sandbox.util.errors import SandboxError
from sandbox.util.files import open_folder

type Files = Callable[[str], str | None]  # For a name in the source, the path of its copy, if there is one.

_MAX_MEMBERS = 10_000


def from_tar(file: io.BufferedReader, folder: str, limit: int) -> Files:
    """The copies are numbered, so no name in the archive is ever used as a path."""
    copies: dict[str, str] = {}
    links: dict[str, str] = {}
    stream = TarStream(file, ImageBudget(limit))
    with progress.FileCounter("reading the image", unit="MiB") as counter:
        counter.measure = lambda: stream.tell() // CHUNK
        for number, entry in enumerate(stream):
            name = posixpath.normpath(entry.name)
            if number >= _MAX_MEMBERS or len(name) + len(entry.linkname) > 1024:
                raise SandboxError("it has too many files or too long a name to be the archive of an image")
            if entry.isreg():
                copies[name] = f"{folder}/{number}"
                with open(copies[name], "xb", 0) as copy:
                    stream.extract(entry, copy.fileno())
            elif entry.issym() or entry.islnk():  # `docker save` has a symlink for a repeated layer.
                start = posixpath.dirname(name) if entry.issym() else ""
                links[name] = posixpath.normpath(posixpath.join(start, entry.linkname))
    return lambda name: copies.get(links.get(normal := posixpath.normpath(name), normal))


def from_folder(real: str, folder: str, limit: int) -> Files:
    budget = ImageBudget(limit)

    @cache
    def copied(name: str) -> str | None:
        if (name != "index.json" and not name.startswith("blobs/sha256/")) or ".." in name or "\0" in name:
            return None
        try:
            file = open_regular(f"{real}/{name}")
        except FileNotFoundError:
            return None
        with file, open(path := f"{folder}/{os.urandom(8).hex()}", "xb", 0) as copy:
            budget.spend(size := os.fstat(file.fileno()).st_size)
            copy_bytes(file.read, copy.fileno(), size)
        return path

    return copied


def open_regular(real: str) -> io.BufferedReader:
    """A sandbox may have put a FIFO there, or a symlink to an image that it cannot read."""
    try:
        parent = open_folder(os.path.dirname(real))
        try:
            flags = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK | os.O_NOCTTY
            descriptor = os.open(os.path.basename(real), flags, dir_fd=parent)
        finally:
            os.close(parent)
    except OSError as error:
        if os.path.realpath(real) != real:
            raise SandboxError(f"{real} is reached through a symlink, which is not followed") from None
        raise OSError(error.errno, error.strerror, real) from None
    if not stat.S_ISREG(os.fstat(descriptor).st_mode):
        os.close(descriptor)
        raise SandboxError(f"{real} is not a regular file")
    return io.BufferedReader(io.FileIO(descriptor), 1 << 16)
