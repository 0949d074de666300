"""A sandbox provider for Inspect, so that `sandbox="sandbox"` isolates each sample without Docker."""

import errno
import os
import pwd
from contextlib import ExitStack
from functools import partial
from typing import Any, Literal, overload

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
from pydantic import BaseModel

from sandbox import PolicyError, Sandbox
from sandbox.integrations.adapter import empty_workspace, policy_from, replaced


class SampleConfig(BaseModel, frozen=True, extra="forbid"):
    """For samples that share a TOML policy and each bring an image."""

    policy: str | None = None
    image: str | None = None


@sandboxenv(name="sandbox")
class Provider(SandboxEnvironment):
    """Each sample gets a running sandbox on an empty workspace. A config that is text is a TOML policy's path."""

    def __init__(self, config: SandboxEnvironmentConfigType | None = None) -> None:
        super().__init__()
        if isinstance(config, str | None):
            config = SampleConfig(policy=config)
        if not isinstance(config, SampleConfig):
            raise PolicyError("the sandbox's config must be the path of a TOML file, or a SampleConfig")
        policy = policy_from(config.policy or None)
        if config.image is not None:
            policy = replaced(policy, image=config.image)
        with ExitStack() as cleanup:
            policy, self._workspace = empty_workspace(policy, cleanup)
            if policy.user:  # An engine cannot make that user the folder's owner. The one above is private.
                os.chmod(self._workspace, 0o777)
            self._box = cleanup.enter_context(Sandbox(policy, self._workspace))
            self._cleanup = cleanup.pop_all()
        self._account = policy.user
        self._has_users = bool(self._box.image and (policy.user or policy.filesystem.writable_root))

    def close(self) -> None:
        self._cleanup.close()

    @classmethod
    def config_deserialize(cls, config: dict[str, Any]) -> BaseModel:
        return SampleConfig(**config)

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
        user, max_bytes = self._user(user), SandboxEnvironmentLimits.MAX_EXEC_OUTPUT_SIZE
        process = self._box.spawn(
            cmd,
            input=input or b"",
            text=True,
            timeout=timeout,
            cwd=cwd,
            env=env,
            max_output=max_bytes,
            user=user,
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
        await to_thread.run_sync(partial(self._box.write_file, file, contents, user=self._user(user)))

    @overload
    async def read_file(self, file: str, text: Literal[True] = True, *, user: str | None = None) -> str: ...
    @overload
    async def read_file(self, file: str, text: Literal[False], *, user: str | None = None) -> bytes: ...
    async def read_file(self, file: str, text: bool = True, *, user: str | None = None) -> str | bytes:
        user, max_bytes = self._user(user), SandboxEnvironmentLimits.MAX_READ_FILE_SIZE
        try:
            content = await to_thread.run_sync(
                partial(self._box.read_file, file, max_size=max_bytes, user=user)
            )
        except OSError as error:
            if error.errno == errno.EFBIG:
                raise OutputLimitExceededError(
                    SandboxEnvironmentLimits.MAX_READ_FILE_SIZE_STR, None
                ) from None
            raise
        return content.decode() if text else content

    def _user(self, user: str | None) -> str | None:
        """Inspect falls back on the default user after this error."""
        if user is None or self._has_users:
            return user
        if not (user == self._account if self._account else _is_caller(user)):
            raise SandboxUserUnsupportedError(
                f"this sandbox has one user, and not {user}; for more, give it an image and a writable root"
            )
        return None


def _is_caller(user: str) -> bool:
    return user == str(os.getuid()) or user == pwd.getpwuid(os.getuid()).pw_name
