import asyncio
import threading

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
