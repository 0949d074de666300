"""A sandbox provider for Inspect, so that `sandbox="sandbox"` isolates each sample without Docker."""

import errno
import os
import pwd
import tempfile
from functools import partial
from pathlib import Path
from typing import Literal, overload

from anyio import CancelScope, CapacityLimiter, to_thread
from inspect_ai.util import (
    ExecResult,
    OutputLimitExceededError,
    SandboxEnvironment,
    SandboxEnvironmentConfigType,
    SandboxEnvironmentLimits,
    SandboxUserUnsupportedError,
    sandboxenv,
)

from sandbox.policy.files import Layer
from sandbox.policy.layers import combine, named_layer
from sandbox.runtime.api import Sandbox
from sandbox.util.errors import PolicyError
from sandbox.util.files import remove_tree


@sandboxenv(name="sandbox")
class Provider(SandboxEnvironment):
    """Each sample gets a running sandbox on an empty workspace. The config, if any, is the path of a TOML policy."""

    def __init__(self, config: SandboxEnvironmentConfigType | None = None) -> None:
        super().__init__()
        if not isinstance(config, str | None):
            raise PolicyError("the sandbox's config must be the path of a TOML file")
        alone = Layer("a sample", {"filesystem": {"project": False}})  # $TMPDIR may lie in a project.
        policy = combine([named_layer(Path(config)), alone] if config else [])
        self._workspace = os.path.realpath(tempfile.mkdtemp(prefix="sandbox-sample-"))
        try:
            self._box = Sandbox(policy, self._workspace)
        except BaseException:
            remove_tree(self._workspace)
            raise

    def close(self) -> None:
        self._box.close()
        remove_tree(self._workspace)

    @classmethod
    async def sample_init(
        cls, task_name: str, config: SandboxEnvironmentConfigType | None, metadata: dict[str, str]
    ) -> dict[str, SandboxEnvironment]:
        return {"default": await to_thread.run_sync(cls, config)}

    @classmethod
    async def sample_cleanup(
        cls,
        task_name: str,
        config: SandboxEnvironmentConfigType | None,
        environments: dict[str, SandboxEnvironment],
        interrupted: bool,
    ) -> None:
        with CancelScope(shield=True):
            for environment in environments.values():
                await to_thread.run_sync(environment.as_type(Provider).close)

    async def exec(
        self,
        cmd: list[str],
        input: str | bytes | None = None,
        cwd: str | None = None,
        env: dict[str, str] | None = None,
        user: str | None = None,
        timeout: int | None = None,
        timeout_retry: bool = True,
        concurrency: bool = True,
    ) -> ExecResult[str]:
        _require_current_user(user)
        max_bytes = SandboxEnvironmentLimits.MAX_EXEC_OUTPUT_SIZE
        process = self._box.spawn(
            cmd, input=input or b"", text=True, timeout=timeout, cwd=cwd, env=env, max_output=max_bytes
        )
        try:
            # A limiter of its own, so that long commands cannot exhaust AnyIO's shared thread pool.
            result = await to_thread.run_sync(
                process.wait, abandon_on_cancel=True, limiter=CapacityLimiter(1)
            )
        finally:
            process.kill()
        if result.timed_out:
            raise TimeoutError(f"the command timed out after {timeout} seconds")
        if result.truncated:
            raise OutputLimitExceededError(SandboxEnvironmentLimits.MAX_EXEC_OUTPUT_SIZE_STR, result.stdout)
        if result.exit_code == 126 and result.stderr.strip().endswith(f"{cmd[0]}: Permission denied"):
            raise PermissionError(errno.EACCES, "Permission denied", cmd[0])
        notes = "".join(f"sandbox: {note}\n" for note in (*result.limits_met, *result.blocked))
        return ExecResult(result.exit_code == 0, result.exit_code, result.stdout, result.stderr + notes)

    async def write_file(self, file: str, contents: str | bytes, *, user: str | None = None) -> None:
        _require_current_user(user)
        await to_thread.run_sync(self._box.write_file, file, contents)

    @overload
    async def read_file(self, file: str, text: Literal[True] = True, *, user: str | None = None) -> str: ...
    @overload
    async def read_file(self, file: str, text: Literal[False], *, user: str | None = None) -> bytes: ...
    async def read_file(self, file: str, text: bool = True, *, user: str | None = None) -> str | bytes:
        _require_current_user(user)
        max_bytes = SandboxEnvironmentLimits.MAX_READ_FILE_SIZE
        try:
            content = await to_thread.run_sync(partial(self._box.read_file, file, max_size=max_bytes))
        except OSError as error:
            if error.errno == errno.EFBIG:
                raise OutputLimitExceededError(
                    SandboxEnvironmentLimits.MAX_READ_FILE_SIZE_STR, None
                ) from None
            raise
        return content.decode() if text else content


def _require_current_user(user: str | None) -> None:
    if user not in (None, str(os.getuid())) and user != pwd.getpwuid(os.getuid()).pw_name:
        raise SandboxUserUnsupportedError(f"a sandbox has only the user who started it, and not {user}")
