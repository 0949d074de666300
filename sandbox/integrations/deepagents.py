"""A sandbox backend for deepagents: `create_deep_agent(model, backend=SandboxBackend(policy))`."""

import copy
import errno
import os
from contextlib import ExitStack
from typing import Self

from anyio import CapacityLimiter, to_thread

from sandbox import Process, Result, Sandbox
from sandbox.integrations.adapter import SHELL, PolicySource, empty_workspace, needs_extra, notes, policy_from

with needs_extra("deepagents"):
    from deepagents.backends.protocol import ExecuteResponse, FileDownloadResponse, FileUploadResponse
    from deepagents.backends.sandbox import BaseSandbox

_ERRORS: dict[int | None, str] = {
    errno.ENOENT: "file_not_found",
    errno.EACCES: "permission_denied",
    errno.EPERM: "permission_denied",
    errno.EROFS: "permission_denied",
    errno.EISDIR: "is_directory",
    errno.ENOTDIR: "invalid_path",
    errno.EINVAL: "invalid_path",
    errno.ENAMETOOLONG: "invalid_path",
}
_FILE_TOOLS = ("ls", "read", "write", "edit", "grep", "glob")


class SandboxBackend(BaseSandbox):
    """Starts a sandbox at once, which lasts until `close` or the end of a `with` block.

    Without a `workspace` it gets an empty one, which is removed then. `timeout` is for commands that name none.
    """

    def __init__(
        self,
        policy: PolicySource = None,
        workspace: str | os.PathLike[str] | None = None,
        *,
        timeout: float | None = 600,
    ) -> None:
        policy = policy_from(policy)
        with ExitStack() as cleanup:
            if workspace is None:
                policy, workspace = empty_workspace(policy, cleanup)
            self.sandbox = cleanup.enter_context(Sandbox(policy, workspace))
            self._cleanup = cleanup.pop_all()
        self._timeout = timeout
        # The file tools parse what `execute` returns, so a note on a background job's request would break them.
        self._adds_notes = False
        without_notes = copy.copy(self)
        self._adds_notes = True
        for name in (prefix + tool for tool in _FILE_TOOLS for prefix in ("", "a")):
            setattr(self, name, getattr(without_notes, name))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._cleanup.close()

    @property
    def id(self) -> str:
        return self.sandbox.id

    def execute(self, command: str, *, timeout: int | None = None) -> ExecuteResponse:
        process = self._spawn(command, timeout)
        try:
            return self._response(process.wait())
        finally:
            process.kill()

    async def aexecute(self, command: str, *, timeout: int | None = None) -> ExecuteResponse:
        process = self._spawn(command, timeout)
        try:
            # A limiter of its own, so that long commands cannot use up a shared pool of threads.
            return self._response(
                await to_thread.run_sync(process.wait, abandon_on_cancel=True, limiter=CapacityLimiter(1))
            )
        finally:
            process.kill()

    def upload_files(self, files: list[tuple[str, bytes]]) -> list[FileUploadResponse]:
        return [self._upload(path, content) for path, content in files]

    def download_files(self, paths: list[str]) -> list[FileDownloadResponse]:
        return [self._download(path) for path in paths]

    def _spawn(self, command: str, timeout: int | None) -> Process[str]:
        """To deepagents, a timeout of 0 means none."""
        seconds = self._timeout if timeout is None else timeout or None
        return self.sandbox.spawn([*SHELL, f"exec 2>&1; {command}"], input=b"", text=True, timeout=seconds)

    def _response(self, result: Result[str]) -> ExecuteResponse:
        output = result.stdout + result.stderr + notes(result) * self._adds_notes
        return ExecuteResponse(output, result.exit_code, result.truncated)

    def _upload(self, path: str, content: bytes) -> FileUploadResponse:
        try:
            self.sandbox.write_file(_absolute(path), content)
        except OSError as error:
            return FileUploadResponse(path, _ERRORS.get(error.errno, error.strerror))
        return FileUploadResponse(path)

    def _download(self, path: str) -> FileDownloadResponse:
        try:
            return FileDownloadResponse(path, self.sandbox.read_file(_absolute(path)))
        except OSError as error:
            return FileDownloadResponse(path, error=_ERRORS.get(error.errno, error.strerror))


def _absolute(path: str) -> str:
    if not path.startswith("/"):
        raise OSError(errno.EINVAL, "not an absolute path", path)
    return path
