import asyncio
import selectors

import pytest
from sandbox_first_proxy import event_loop


def test_an_idle_loop_stops_polling(monkeypatch):
    timeouts = []
    select = selectors.DefaultSelector.select
    monkeypatch.setattr(
        selectors.DefaultSelector,
        "select",
        lambda self, timeout: timeouts.append(timeout) or select(self, timeout),
    )
    with event_loop._PollingSelector() as selector:
        selector._is_busy = True
        selector.select(0.01)
        assert set(timeouts[:-1]) <= {0}
        timeouts.clear()
        selector.select(0.01)
    assert timeouts == [0.01]


def test_a_resumed_task_runs_at_once_and_a_waiting_one_can_be_cancelled():
    async def main():
        loop, order = asyncio.get_running_loop(), []
        first, second = event_loop.Readiness(), event_loop.Readiness()

        async def wait():
            await first
            order.append("task")
            await second

        task = asyncio.create_task(wait())
        loop.call_soon(lambda: (first.resume(), order.append("callback"), task.cancel()))
        with pytest.raises(asyncio.CancelledError):
            await task
        return order

    assert asyncio.run(main(), loop_factory=event_loop.new_event_loop) == ["task", "callback"]
