"""`AsyncSandbox`: `Sandbox` for asyncio. Waiting for a command does not occupy a thread."""

import asyncio
import inspect
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any, Literal, Self, Unpack, overload

from sandbox.egress.approvals import Answer
from sandbox.policy.models import Policy
from sandbox.runtime.api import MAX_FILE, AnyPath, Options, Sandbox
from sandbox.runtime.process import Process, Result
from sandbox.util.errors import SandboxError

if TYPE_CHECKING:
    from sandbox.review.changes import Changes


class AsyncProcess[Output: (bytes, str)]:
    """A `Process` whose waiting methods are coroutines."""

    def __init__(self, process: Process[Output]) -> None:
        self._process: Process[Output] = process
        self.poll, self.signal, self.kill = process.poll, process.signal, process.kill

    async def wait(self, timeout: float | None = None) -> Result[Output]:
        loop, ended = asyncio.get_running_loop(), asyncio.Event()

        def wake() -> None:
            with suppress(RuntimeError):  # The loop has been closed.
                loop.call_soon_threadsafe(ended.set)

        self._process._io.on_end.append(wake)
        if self.poll() is None:
            await asyncio.wait_for(ended.wait(), timeout)
        return await asyncio.to_thread(self._process.wait)

    async def read(self, timeout: float | None = 0) -> tuple[Output, Output]:
        return await asyncio.to_thread(self._process.read, timeout)

    async def write(self, data: bytes | str) -> None:
        await asyncio.to_thread(self._process.write, data)

    async def close_stdin(self) -> None:
        await asyncio.to_thread(self._process.close_stdin)


class AsyncSandbox:
    """A `Sandbox` that starts on entering `async with`.

    Cancelling `run` kills that command's process tree. `ask` may be a coroutine function.
    """

    def __init__(
        self,
        policy: Policy | None = None,
        workspace: AnyPath = ".",
        *,
        ask: Callable[[str, int], Answer | Awaitable[Answer]] | None = None,
    ) -> None:
        self._policy, self._workspace, self._ask = policy, workspace, ask
        self._started: Sandbox | None = None

    async def __aenter__(self) -> Self:
        loop, ask = asyncio.get_running_loop(), self._ask

        async def awaited(answer: Awaitable[Answer]) -> Answer:
            return await answer

        def ask_blocking(host: str, port: int) -> Answer:
            answer = ask(host, port) if ask else "no"
            return (
                asyncio.run_coroutine_threadsafe(awaited(answer), loop).result()
                if inspect.isawaitable(answer)
                else answer
            )

        start = lambda: Sandbox(self._policy, self._workspace, ask=ask_blocking if ask else None)  # noqa: E731
        self._started = await _create_cancellable(start, Sandbox.close)
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    @property
    def id(self) -> str:
        return self._sandbox.id

    @property
    def changes(self) -> "Changes":
        return self._sandbox.changes

    @overload
    async def run(
        self,
        argv: Sequence[AnyPath],
        *,
        input: bytes | str | None = None,
        text: Literal[False] = False,
        **options: Unpack[Options],
    ) -> Result[bytes]: ...
    @overload
    async def run(
        self,
        argv: Sequence[AnyPath],
        *,
        input: bytes | str | None = None,
        text: Literal[True],
        **options: Unpack[Options],
    ) -> Result[str]: ...
    async def run(
        self,
        argv: Sequence[AnyPath],
        *,
        input: bytes | str | None = None,
        text: bool = False,
        **options: Unpack[Options],
    ) -> Result[Any]:
        process = await self._start(argv, text, input or b"", options)
        try:
            return await process.wait()
        except asyncio.CancelledError:
            process.kill()
            raise

    @overload
    async def spawn(
        self, argv: Sequence[AnyPath], *, text: Literal[False] = False, **options: Unpack[Options]
    ) -> AsyncProcess[bytes]: ...
    @overload
    async def spawn(
        self, argv: Sequence[AnyPath], *, text: Literal[True], **options: Unpack[Options]
    ) -> AsyncProcess[str]: ...
    async def spawn(
        self, argv: Sequence[AnyPath], *, text: bool = False, **options: Unpack[Options]
    ) -> AsyncProcess[Any]:
        return await self._start(argv, text, None, options)

    async def read_file(self, path: AnyPath, *, max_size: int = MAX_FILE) -> bytes:
        return await asyncio.to_thread(self._sandbox.read_file, path, max_size=max_size)

    async def write_file(self, path: AnyPath, data: bytes | str) -> None:
        await asyncio.to_thread(self._sandbox.write_file, path, data)

    async def close(self) -> None:
        if self._started:
            await asyncio.shield(asyncio.to_thread(self._started.close))

    @property
    def _sandbox(self) -> Sandbox:
        if not self._started:
            raise SandboxError("this sandbox has not started: use it in `async with`")
        return self._started

    async def _start(
        self, argv: Sequence[AnyPath], text: bool, stdin_data: bytes | str | None, options: Options
    ) -> AsyncProcess[Any]:
        return AsyncProcess(
            await _create_cancellable(
                lambda: self._sandbox._start(argv, text, stdin_data, **options), Process.kill
            )
        )


async def _create_cancellable[T](create: Callable[[], T], undo: Callable[[T], object]) -> T:
    """Call `create` in a thread. A thread cannot be cancelled, so if the task is, `undo` gets the result."""
    future = asyncio.get_running_loop().run_in_executor(None, create)
    try:
        return await asyncio.shield(future)
    except asyncio.CancelledError:
        future.add_done_callback(lambda done: done.exception() or undo(done.result()))
        raise
