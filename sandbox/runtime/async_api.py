"""`AsyncSandbox`: `Sandbox` for asyncio. Commands, their input and output, and updates occupy no thread.

What works on the host's files gets a thread of its own: starting, stopping, forking, `upload` and `download`.
"""

import asyncio
import contextvars
import inspect
import threading
from collections.abc import Awaitable, Callable, Generator, Sequence
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any, Literal, Self, Unpack, overload

from sandbox.egress.approvals import Answer
from sandbox.policy.models import Policy
from sandbox.runtime import guest_io
from sandbox.runtime.api import Options, Sandbox
from sandbox.runtime.guest_io import MAX_FILE
from sandbox.runtime.process import MAX_OUTPUT, AnyPath, Process, RemoteJob, Result
from sandbox.util.errors import SandboxError
from sandbox.util.text import say

if TYPE_CHECKING:
    from sandbox.backends.base import ImageInfo
    from sandbox.review.changes import Changes

AsyncAsk = Callable[[str, int], Answer | Awaitable[Answer]]


class AsyncProcess[Output: (bytes, str)]:
    """A `Process` whose waiting methods are coroutines. Cancelling one loses no output."""

    def __init__(self, job: RemoteJob) -> None:
        self._job, process = job, Process[Output](job)
        self.poll, self.signal, self.kill = process.poll, process.signal, process.kill
        self._resize = process.resize

    @property
    def id(self) -> int:
        return self._job.number

    async def wait(self, timeout: float | None = None) -> Result[Output]:
        await _until(self._job, self._job.has_ended, timeout)
        return self._job.result()

    async def read(self, timeout: float | None = 0) -> tuple[Output, Output]:
        await asyncio.sleep(0)  # A loop that polls must not starve the other tasks.
        with suppress(TimeoutError):
            await _until(self._job, self._job.has_news, timeout)
        return self._job.take_output()

    async def write(self, data: bytes | str) -> None:
        await asyncio.wrap_future(self._job.write(data))

    async def close_stdin(self) -> None:
        self._job.tell("close_stdin")

    async def resize(self, rows: int, columns: int) -> None:
        self._resize(rows, columns)


class AsyncSandbox:
    """A `Sandbox` that starts on entering `async with`, or on being awaited.

    Cancelling `run` kills that command's process tree. `ask` may be a coroutine function.
    """

    def __init__(
        self,
        policy: Policy | None = None,
        workspace: AnyPath = ".",
        *,
        ask: AsyncAsk | None = None,
        name: str | None = None,
        detach: bool = False,
    ) -> None:
        self._create: Callable[..., Sandbox] = partial(Sandbox, policy, workspace, name=name, detach=detach)
        self._ask, self._undo = ask, Sandbox.stop  # That is for a start whose task has been cancelled.
        self._started: Sandbox | None = None
        self._is_open = False

    @classmethod
    def connect(cls, name: str, *, ask: AsyncAsk | None = None) -> Self:
        """Join a running sandbox. Leaving the block leaves it running."""
        joined = cls(ask=ask)
        joined._create, joined._undo = partial(Sandbox.connect, name), Sandbox.close
        return joined

    def __await__(self) -> Generator[Any, None, Self]:
        return self.__aenter__().__await__()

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

        if not self._is_open:
            create = partial(self._create, ask=ask_blocking if ask else None)
            self._started, self._is_open = await _create_cancellable(create, self._undo), True
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    @property
    def id(self) -> str:
        return self._sandbox.id

    @property
    def name(self) -> str | None:
        return self._sandbox.name

    @property
    def image(self) -> "ImageInfo | None":
        return self._sandbox.image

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
        return await _wait_or_kill(self._sandbox._start(argv, input or b"", text, False, options))

    @overload
    async def spawn(
        self,
        argv: Sequence[AnyPath],
        *,
        input: bytes | str | None = None,
        text: Literal[False] = False,
        pty: bool = False,
        **options: Unpack[Options],
    ) -> AsyncProcess[bytes]: ...
    @overload
    async def spawn(
        self,
        argv: Sequence[AnyPath],
        *,
        input: bytes | str | None = None,
        text: Literal[True],
        pty: bool = False,
        **options: Unpack[Options],
    ) -> AsyncProcess[str]: ...
    async def spawn(
        self,
        argv: Sequence[AnyPath],
        *,
        input: bytes | str | None = None,
        text: bool = False,
        pty: bool = False,
        **options: Unpack[Options],
    ) -> AsyncProcess[Any]:
        job = self._sandbox._start(argv, input, text, pty, options, lasting=True)
        await _until_or_kill(job, job.has_started)
        return AsyncProcess(job)

    @overload
    async def attach(
        self, job: int | None = None, *, text: Literal[False] = False, max_output: int = MAX_OUTPUT
    ) -> AsyncProcess[bytes]: ...
    @overload
    async def attach(
        self, job: int | None = None, *, text: Literal[True], max_output: int = MAX_OUTPUT
    ) -> AsyncProcess[str]: ...
    async def attach(
        self, job: int | None = None, *, text: bool = False, max_output: int = MAX_OUTPUT
    ) -> AsyncProcess[Any]:
        attached = RemoteJob.attach(self._sandbox._connection, job, text, max_output)
        await _until(attached, attached.has_started)
        return AsyncProcess(attached)

    async def read_file(self, path: AnyPath, *, max_size: int = MAX_FILE, user: str | None = None) -> bytes:
        job = guest_io.start_read(self._sandbox._connection, path, max_size, user)
        return guest_io.output_of(await _wait_or_kill(job), path, max_size)

    async def write_file(self, path: AnyPath, data: bytes | str, *, user: str | None = None) -> None:
        job = guest_io.start_write(self._sandbox._connection, path, data, user)
        await _until(job, job.has_ended)  # If this is cancelled, the file is still written whole.
        guest_io.output_of(job.result(), path)

    async def upload(self, source: AnyPath, target: AnyPath) -> None:
        transfer = self._sandbox._transfer()
        await _cancellable(partial(transfer.upload, source, target), transfer.cancel)

    async def download(self, source: AnyPath, target: AnyPath) -> None:
        transfer = self._sandbox._transfer()
        await _cancellable(partial(transfer.download, source, target), transfer.cancel)

    async def update(
        self,
        *,
        allow: Sequence[str] = (),
        deny: Sequence[str] = (),
        publish: Sequence[int | str] = (),
        remove: Sequence[int | str] = (),
    ) -> None:
        for warning in await asyncio.wrap_future(self._sandbox._update(allow, deny, publish, remove)):
            say(warning)

    async def fork(self, name: str, *, detach: bool | None = None) -> "AsyncSandbox":
        """The copy is running. `async with` on it only closes it afterwards."""
        copy = AsyncSandbox()
        copy._started = await _create_cancellable(
            partial(self._sandbox.fork, name, detach=detach), Sandbox.stop
        )
        copy._create, copy._undo, copy._is_open = partial(Sandbox.connect, name), Sandbox.close, True
        return copy

    async def stop(self) -> None:
        self._is_open = False
        await asyncio.wrap_future(_in_thread(self._sandbox.stop))

    async def close(self) -> None:
        self._is_open = False
        if self._started:
            await asyncio.wrap_future(_in_thread(self._started.close))

    @property
    def _sandbox(self) -> Sandbox:
        if not self._started:
            raise SandboxError("this sandbox has not started: use it in `async with`")
        return self._started


async def _until(job: RemoteJob, condition: Callable[[], bool], timeout: float | None = None) -> None:
    """Raises TimeoutError. Nothing is awaited between the condition's holding and the return."""
    changed = asyncio.Event()
    watcher = partial(asyncio.get_running_loop().call_soon_threadsafe, changed.set)
    with job.changed:
        job.watchers.add(watcher)
    try:
        async with asyncio.timeout(timeout):
            while not condition():
                await changed.wait()
                changed.clear()
    finally:
        with job.changed:
            job.watchers.discard(watcher)


async def _until_or_kill(job: RemoteJob, condition: Callable[[], bool]) -> None:
    try:
        await _until(job, condition)
    except asyncio.CancelledError:
        job.kill()
        raise


async def _wait_or_kill(job: RemoteJob) -> Result[Any]:
    await _until_or_kill(job, job.has_ended)
    return job.result()


def _in_thread[T](work: Callable[[], T]) -> Future[T]:
    """Not in the default executor, whose few threads the calling program may have used up."""
    future = Future[T]()
    future.set_running_or_notify_cancel()

    def run() -> None:
        try:
            future.set_result(work())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=contextvars.copy_context().run, args=[run]).start()
    return future


async def _cancellable(work: Callable[[], None], cancel: Callable[[], None]) -> None:
    try:
        await asyncio.wrap_future(_in_thread(work))
    except asyncio.CancelledError:
        cancel()
        raise


async def _create_cancellable[T](create: Callable[[], T], undo: Callable[[T], object]) -> T:
    """Call `create` in a thread. A thread cannot be cancelled, so if the task is, `undo` gets the result."""
    future = _in_thread(create)
    try:
        return await asyncio.wrap_future(future)
    except asyncio.CancelledError:
        future.add_done_callback(lambda done: done.exception() or undo(done.result()))
        raise
