"""Reads an untrusted tar stream once from start to end, within a limit on its size."""

import bz2
import gzip
import hashlib
import io
import lzma
import os
import tarfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import IO, Any, cast

from sandbox.policy import units
from sandbox.util.errors import PolicyError, SandboxError

LIMIT_VARIABLE = "SANDBOX_IMAGE_LIMIT"
CHUNK = 1 << 20
_DEFAULT_LIMIT = "32G"
_BYTES_PER_ENTRY = 16384
_MAX_HEADER_BYTES = 1 << 20  # tarfile holds a long name or a sparse file's map in memory.
_ZEROS = bytes(CHUNK)


class ImageBudget:
    """What is left of the limit, against decompression bombs."""

    def __init__(self, limit: int) -> None:
        self.limit = self._bytes = limit
        self._entries = self._max_entries = max(limit // _BYTES_PER_ENTRY, 1000)

    def check(self, size: int) -> None:
        if size > self._bytes:
            raise self._exceeded(f"it is larger than the limit of {units.show_size(self.limit)}")

    def spend(self, size: int) -> None:
        self.check(size)
        self._bytes -= size

    def count_entries(self, number: int = 1) -> None:
        self._entries -= number
        if self._entries < 0:
            raise self._exceeded(f"it has more than the limit of {self._max_entries:,} entries")

    def _exceeded(self, problem: str) -> SandboxError:
        return SandboxError(f"{problem}\nto allow more: {LIMIT_VARIABLE}={(self.limit >> 29) + 1}G")


def size_limit(environ: Mapping[str, str]) -> int:
    try:
        return units.size(environ.get(LIMIT_VARIABLE) or _DEFAULT_LIMIT)
    except ValueError as error:
        raise PolicyError(f"{LIMIT_VARIABLE}: {error}") from None


class TarStream:
    """Yields the entries of a tar file, which may be compressed. It is also the file that tarfile reads."""

    def __init__(self, file: io.BufferedReader, budget: ImageBudget, *, hashed: bool = False) -> None:
        self._file, self._budget = _decompressed(file), budget
        self._hash = hashlib.sha256() if hashed else None
        self._position, self._last = 0, b""
        self._header_end: int | None = _MAX_HEADER_BYTES

    def __iter__(self) -> Iterator[tarfile.TarInfo]:
        with _as_damage():
            self._tar = tarfile.TarFile(fileobj=cast(Any, self), encoding="utf-8")
        while True:
            with _as_damage():
                entry = self._tar.next()
            if entry is None:
                break
            self._header_end = None
            self._budget.count_entries()
            self._budget.check(entry.size)
            yield entry
            self._header_end = self._tar.offset + _MAX_HEADER_BYTES
            cast(Any, self._tar).members.clear()
            cast(Any, self._tar).pax_headers.clear()
        self._header_end = None
        if self._last.strip(b"\0"):  # tarfile takes a bad header for the end.
            raise SandboxError("a tar file in it is damaged: invalid header")

    def extract(self, entry: tarfile.TarInfo, descriptor: int) -> None:
        """Write the content of the latest entry, which is a regular file."""
        read: Callable[[int], bytes] = self.read
        if entry.sparse is not None:
            self._budget.spend(max(entry.size, 0))
            with _as_damage():
                read = cast(IO[bytes], self._tar.extractfile(entry)).read
        with _as_damage(passing=OSError):
            copy_bytes(read, descriptor, entry.size)

    def digest(self) -> str:
        """Of all the uncompressed bytes, with those after the last entry."""
        assert self._hash
        while self.read(CHUNK):
            pass
        return f"sha256:{self._hash.hexdigest()}"

    def read(self, size: int) -> bytes:
        if size < 0 or (self._header_end is not None and self._position + size > self._header_end):
            raise SandboxError("a tar file in it has a header that is too large")
        try:
            self._last = data = self._file.read(size)
        except Exception as error:  # Each decompressor has its own.
            raise SandboxError(f"it is damaged or cannot be read: {error}") from None
        self._budget.spend(len(data))
        self._position += len(data)
        if self._hash:
            self._hash.update(data)
        return data

    def tell(self) -> int:
        return self._position

    def seekable(self) -> bool:
        return True

    def seek(self, position: int) -> None:
        if position < self._position:
            raise SandboxError("a tar file in it is damaged: its entries overlap")
        while self._position < position and self.read(min(position - self._position, CHUNK)):
            pass


def copy_bytes(read: Callable[[int], bytes], descriptor: int, size: int) -> None:
    """Fill a new file. Long runs of zeros become holes."""
    left = size
    while left > 0:
        if not (chunk := read(min(left, CHUNK))):
            raise SandboxError("it is cut short")
        left -= len(chunk)
        if chunk == _ZEROS:
            os.ftruncate(descriptor, os.lseek(descriptor, CHUNK, os.SEEK_CUR))
            continue
        while chunk:
            chunk = chunk[os.write(descriptor, chunk) :]


@contextmanager
def _as_damage(passing: type[Exception] = SandboxError) -> Iterator[None]:
    """On bad input, tarfile raises much besides its own errors."""
    try:
        yield
    except (SandboxError, passing):
        raise
    except Exception as error:
        raise SandboxError(f"it is damaged, or is no tar file: {error!s:.200}") from None


def _decompressed(file: io.BufferedReader) -> io.BufferedIOBase:
    start = file.peek(10)
    if start.startswith(b"\x1f\x8b\x08"):
        return gzip.GzipFile(fileobj=file)
    if start.startswith(b"\xfd7zXZ\0"):
        return lzma.LZMAFile(file)
    if start.startswith(b"BZh") and start[4:10] == b"1AY&SY":
        return bz2.BZ2File(file)
    if start.startswith(b"\x28\xb5\x2f\xfd") or start[1:4] == b"\x2a\x4d\x18":  # Or a frame to be skipped.
        from mitmproxy.net.encoding import zstd  # type: ignore[attr-defined]  # Python's own, or its backport.

        return cast(io.BufferedIOBase, zstd.ZstdFile(file))
    return file
