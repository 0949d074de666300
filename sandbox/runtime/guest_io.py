"""Reads and writes one file by a shell inside the sandbox, so that a symlink attack cannot reach the host's files."""

import errno
import os
from typing import Any

from sandbox.runtime.client import Connection
from sandbox.runtime.process import AnyPath, RemoteJob, Result
from sandbox.util.errors import SandboxError

MAX_FILE = 100 << 20
_ERRNO_BY_MESSAGE = {os.strerror(number): number for number in errno.errorcode} | {
    "Directory nonexistent": errno.ENOENT
}
# The prelude prefers the system's tools, selects the English messages that `_ERRNO_BY_MESSAGE` lists, and
# refuses FIFOs and character devices, which could block for ever.
_PRELUDE = 'PATH=/usr/bin:/bin:$PATH; export LC_ALL=C; [ ! -p "$1" ] && [ ! -c "$1" ] || exit 99; '
_READ_SCRIPT = 'exec head -c "$2" "$1"'
_WRITE_SCRIPT = '[ -d "${1%/*}/" ] || mkdir -p "${1%/*}" || exit; exec tee "$1" >/dev/null'
_TIMEOUT_SECONDS = 300


def start_script(
    connection: Connection,
    script: str,
    path: AnyPath,
    stdin_data: bytes | str | None,
    *words: str,
    **options: Any,
) -> RemoteJob:
    """The script gets the path as $1, and then `words`."""
    if "\0" in (target := os.path.join(connection.greeting["cwd"], path)):
        raise OSError(errno.EINVAL, "a path cannot hold NUL")
    argv = ("/bin/sh", "-c", _PRELUDE + script, "sandbox", target, *words)
    return RemoteJob.spawn(
        connection, argv, stdin_data, **{"cwd": "/", "paths": [4], "logged": False, **options}
    )


def start_read(connection: Connection, path: AnyPath, max_size: int, user: str | None = None) -> RemoteJob:
    options = {"timeout": _TIMEOUT_SECONDS, "max_output": max_size + 4096, "user": user}
    return start_script(connection, _READ_SCRIPT, path, b"", str(max_size + 1), **options)


def start_write(
    connection: Connection, path: AnyPath, data: bytes | str, user: str | None = None
) -> RemoteJob:
    return start_script(
        connection, _WRITE_SCRIPT, path, data, timeout=_TIMEOUT_SECONDS, max_output=4096, user=user
    )


def output_of(result: Result[bytes], path: AnyPath, max_size: int = MAX_FILE) -> bytes:
    """Raises OSError as `open` does."""
    if result.exit_code == 99:
        raise OSError(errno.EINVAL, "not a regular file", os.fspath(path))
    if result.exit_code:
        message = result.stderr.decode(errors="replace").strip()
        if number := _ERRNO_BY_MESSAGE.get(message.rpartition(": ")[2]):
            raise OSError(number, os.strerror(number), os.fspath(path))
        raise SandboxError(
            f"cannot use {path} in the sandbox: {message or f'exit status {result.exit_code}'}"
        )
    if len(result.stdout) > max_size:
        raise OSError(
            errno.EFBIG, f"the file is larger than the limit of {max_size:,} bytes", os.fspath(path)
        )
    return result.stdout
