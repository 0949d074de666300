"""Copies files and folders into and out of a sandbox, as a tar stream to or from `tar` inside it.

So the sandbox's side has only the sandbox's rights. On the host's side no symlink is followed.
"""

import errno
import io
import os
import stat
import tarfile
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from sandbox.policy.taint import Taint
from sandbox.review.safe_fs import open_regular
from sandbox.runtime import guest_io
from sandbox.runtime.client import Connection
from sandbox.runtime.guest_io import MAX_FILE
from sandbox.runtime.process import AnyPath, RemoteJob, wait_or_kill
from sandbox.runtime.protocol import Message
from sandbox.runtime.unpack import Unpacker
from sandbox.util import paths
from sandbox.util.errors import PolicyError, SandboxError
from sandbox.util.files import open_folder
from sandbox.util.pathnames import moved, within, within_any
from sandbox.util.text import listing, say

_BLOCK_BYTES = 1 << 18
_TAR = (
    "unset TAR_OPTIONS; export COPYFILE_DISABLE=1; "  # The second keeps macOS's tar from adding `._` files.
)
_KIND_SCRIPT = 'if [ -d "$1" ]; then echo folder; elif [ -e "$1" ]; then echo file; fi'
_RESOLVE_SCRIPT = 'readlink -f "$1" || printf %s "$1"'
_UNPACK_SCRIPT = _TAR + 'mkdir -p "$1" && cd "$1" && exec tar -xopf -'
_PACK_SCRIPT = _TAR + (
    'if [ -d "$1" ]; then cd "$1" && exec tar -cf - .; '
    'else head -c 1 "$1" >/dev/null && cd "${1%/*}/" && exec tar -chf - "./${1##*/}"; fi'
)


class FileTransfer:
    """As with `cp -R`, a target that is a folder gets the source inside it, or only its content for `SOURCE/.`."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._job: RemoteJob | None = None
        self._is_cancelled = False

    def cancel(self) -> None:
        """Any thread may call this."""
        self._is_cancelled = True
        if self._job:
            self._job.kill()

    def upload(self, source: AnyPath, target: AnyPath) -> None:
        real, inside = _on_host(source), self._in_sandbox(target)
        is_folder, name = stat.S_ISDIR(os.lstat(real).st_mode), _name_of(source)
        if not (is_folder or os.path.isfile(real)):
            raise OSError(errno.EINVAL, "not a regular file", os.fspath(source))
        kind = guest_io.output_of(wait_or_kill(self._start(_KIND_SCRIPT, inside, b"")), target).strip()
        if kind == b"file" and is_folder:
            raise OSError(errno.ENOTDIR, os.strerror(errno.ENOTDIR), os.fspath(target))
        if kind != b"folder" and not inside.endswith("/"):
            inside, name = os.path.split(inside)
        job, left_out = self._start(_UNPACK_SCRIPT, inside, None, real, logged=True), list[str]()
        try:
            job.wait_for(job.has_started)
            with suppress(BrokenPipeError):  # tar says why.
                _pack(real, name, _StdinWriter(job), left_out)
            job.tell("close_stdin")
        except BaseException:
            job.kill()
            raise
        guest_io.output_of(wait_or_kill(job), target)
        if left_out:
            say(f"left out special files, or this program's own: {listing(left_out, real)}")

    def download(self, source: AnyPath, target: AnyPath) -> None:
        real, inside = _on_host(target), self._in_sandbox(source)
        if os.path.exists(target) and not (os.path.isdir(real) or os.path.isfile(real)):
            raise OSError(errno.EINVAL, "not a regular file or a folder", os.fspath(target))
        restrictions = self._connection.call("restrictions").result()
        stand_ins = self._stand_ins(inside, source, restrictions)
        if os.fspath(target).endswith("/"):
            os.makedirs(real, exist_ok=True)
        name = _name_of(source) if os.path.isdir(real) else None
        unpacker = Unpacker(
            os.path.join(real, name) if name else real,
            self._connection.greeting["run"],
            stand_ins,
            [*restrictions["masked"], *restrictions["read_only"]],
        )
        read_fd, write_fd = os.pipe()
        # The connection's thread waits for this pipe, so no more than the disk takes is held in memory.
        with open(read_fd, "rb") as reader:
            writer = open(write_fd, "wb")  # noqa: SIM115

            def pass_on(data: bytes) -> None:
                with suppress(OSError, ValueError):
                    writer.write(data)

            def close_if_ended() -> None:
                if job.has_ended():
                    with suppress(OSError):
                        writer.close()

            try:
                job = self._start(_PACK_SCRIPT, inside, b"", real, logged=True, on_stdout=pass_on)
            except BaseException:
                writer.close()
                raise
            job.watchers.add(close_if_ended)
            close_if_ended()
            try:
                is_whole = unpacker.run(reader)
            except BaseException:
                job.kill()
                raise
            finally:
                for warning in unpacker.warnings:
                    say(warning)
        guest_io.output_of(wait_or_kill(job), source)
        if not is_whole:
            raise SandboxError(f"what the sandbox sent for {source} is not a whole tar archive")

    def _stand_ins(self, inside: str, source: AnyPath, restrictions: Message) -> dict[str, bytes | None]:
        """By their names in the archive: None for the mask of a hidden file, and the content of a git config."""
        resolved = guest_io.output_of(wait_or_kill(self._start(_RESOLVE_SCRIPT, inside, b"")), source)
        top = os.fsdecode(resolved).removesuffix("\n")
        greeting = self._connection.greeting
        if at := greeting.get("workspace_at"):
            top = moved(top, at, greeting["workspace"])
        if top in restrictions["masked"]:
            raise PolicyError(f"{source} is hidden in the sandbox, so there is nothing to copy")
        found: dict[str, bytes | None] = {}
        for path in (
            path for path in (*restrictions["masked"], *restrictions["git_configs"]) if within(path, top)
        ):
            found[name := f"./{os.path.relpath(path, top)}"] = None
            if path not in restrictions["masked"]:  # Inside, it is a symlink to a private copy.
                found[name] = guest_io.output_of(
                    wait_or_kill(guest_io.start_read(self._connection, path, MAX_FILE)), path
                )
        return found

    def _in_sandbox(self, path: AnyPath) -> str:
        text, greeting = os.fspath(path), self._connection.greeting
        return os.path.join(
            greeting["cwd"], greeting["home"] + text[1:] if text.split("/")[0] == "~" else text
        )

    def _start(
        self, script: str, path: str, stdin_data: bytes | None, *words: str, **options: Any
    ) -> RemoteJob:
        """The scripts ignore `words`. They put the host's path on record."""
        self._job = job = guest_io.start_script(
            self._connection, script, path, stdin_data, *words, max_output=1 << 14, **options
        )
        if self._is_cancelled:
            job.kill()
        return job


def _name_of(path: AnyPath) -> str:
    """It is empty for `FOLDER/.`, which means the content."""
    name = os.path.basename(os.fspath(path).rstrip("/"))
    return "" if name in (".", "..", "~") else name


def _on_host(path: AnyPath) -> str:
    if not os.fspath(path) or "\0" in os.fspath(path):
        raise PolicyError(f"{os.fspath(path)!r} is not a path")
    real = Taint().resolve(os.path.expanduser(path))
    if within_any(real, paths.real_own_folders()):
        raise PolicyError(
            f"{path} is among this program's own config and records, which no sandbox may touch"
        )
    return real


def _pack(real: str, name: str, sink: io.RawIOBase, left_out: list[str]) -> None:
    with tarfile.open(fileobj=sink, mode="w|", bufsize=_BLOCK_BYTES) as archive:
        for path, folder in _walk(real, left_out):
            if not (member := (name + path[len(real) :]).lstrip("/")):
                continue
            status = os.lstat(last := os.path.basename(path), dir_fd=folder)
            entry = tarfile.TarInfo(member)
            entry.mode, entry.mtime = stat.S_IMODE(status.st_mode) & 0o777, int(status.st_mtime)
            if stat.S_ISREG(status.st_mode):
                with io.BufferedReader(open_regular(last, folder)) as file:  # type: ignore[type-var]
                    entry.size = os.fstat(file.fileno()).st_size
                    archive.addfile(entry, file)
            elif stat.S_ISDIR(status.st_mode):
                entry.type = tarfile.DIRTYPE
                archive.addfile(entry)
            elif stat.S_ISLNK(status.st_mode):
                entry.type, entry.linkname = tarfile.SYMTYPE, os.readlink(last, dir_fd=folder)
                archive.addfile(entry)
            else:
                left_out.append(path)


def _walk(real: str, left_out: list[str]) -> Iterator[tuple[str, int]]:
    """Each path, with a descriptor of its folder. A sandbox may be swapping symlinks in meanwhile (TOCTOU)."""

    def fail(error: OSError) -> None:
        raise error

    (above, name), own = os.path.split(real), paths.real_own_folders()
    parent = open_folder(above)
    try:
        yield real, parent
        is_folder = stat.S_ISDIR(os.lstat(name, dir_fd=parent).st_mode)
        for top, folders, files, descriptor in (
            os.fwalk(name, onerror=fail, dir_fd=parent) if is_folder else ()
        ):
            folder = os.path.join(above, top)
            left_out += (path for each in folders if (path := f"{folder}/{each}") in own)
            folders[:] = (each for each in folders if f"{folder}/{each}" not in own)
            yield from ((f"{folder}/{each}", descriptor) for each in sorted([*folders, *files]))
    finally:
        os.close(parent)


class _StdinWriter(io.RawIOBase):
    def __init__(self, job: RemoteJob) -> None:
        self._job = job

    def write(self, data: Any) -> int:
        self._job.write(data).result()
        return len(data)
