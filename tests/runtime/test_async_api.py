import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from support.env import put
from support.named import Named

from sandbox import AsyncSandbox
from sandbox.runtime.async_api import _create_cancellable


def test_what_a_thread_creates_for_a_cancelled_task_is_undone():
    async def main():
        proceed, undone = threading.Event(), asyncio.Queue()
        assert await _create_cancellable(lambda: "kept", undone.put_nowait) == "kept"
        task = asyncio.create_task(
            _create_cancellable(lambda: proceed.wait(30) and "late", undone.put_nowait)
        )
        await asyncio.sleep(0)
        task.cancel()
        await asyncio.wait([task])
        proceed.set()
        assert await asyncio.wait_for(undone.get(), 10) == "late"

    asyncio.run(main())


@pytest.mark.parametrize("name", [None, "dev"])
def test_waiting_takes_no_thread_and_a_cancelled_read_loses_nothing(env, name):
    Named(env)

    async def main():
        asyncio.get_running_loop().set_default_executor(executor := ThreadPoolExecutor())
        executor.shutdown()
        async with AsyncSandbox(name=name) as box:
            processes = [await box.spawn(["cat"]) for _ in range(40)]
            threads = threading.active_count()
            reads = [asyncio.create_task(process.read(None)) for process in processes]
            assert (await box.run(["echo"])).stdout == b"\n" and threading.active_count() <= threads
            reads[0].cancel()
            for process in processes:
                await process.write("first")
                await process.close_stdin()
            assert await asyncio.gather(*reads[1:]) == [(b"first", b"")] * 39
            assert (await processes[0].wait()).stdout == b"first"

    asyncio.run(main())


def test_every_call_on_a_named_sandbox_has_a_coroutine(env):
    box, copy = Named(env).up("--review"), Named(env, "copy")
    put(env.root / "data/f", "x")

    async def main():
        async with AsyncSandbox.connect("dev") as joined:
            await joined.upload(env.root / "data", "data")
            await joined.update(deny=["a.test"])
            shell = await joined.spawn(["sh", "-c", "read _; stty size"], pty=True)
            reader = await joined.attach(shell.id)
            await shell.resize(40, 120)
            await shell.write("\n")
            assert b"40 120" in (await reader.wait(30)).stdout
            async with await joined.fork("copy") as other:
                await other.download("data", env.root / "back")
        await (await AsyncSandbox.connect("copy")).stop()

    asyncio.run(main())
    assert (env.root / "back/f").read_text() == "x" and copy.events("start")[0]["policy"]["network"]["deny"]
    assert (box.row["state"], copy.row["state"]) == ("running", "stopped")
