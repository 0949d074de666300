import queue
import threading

import pytest

from sandbox import Sandbox, SandboxError
from sandbox.runtime.sandbox_thread import threaded_ask


@pytest.mark.parametrize(
    "fail", [lambda thread: thread.session._abort("a mount was lost"), lambda _: 1 / 0], ids=["guard", "bug"]
)
def test_a_failure_in_the_event_loop_stops_the_sandbox(env, fail):
    with Sandbox() as box:
        process = box.spawn(["cat"])
        assert box.run(["true"]).exit_code == 0
        box._thread._loop.soon(lambda: fail(box._thread))
        for use in (lambda: process.wait(10), lambda: box.run(["true"])):
            with pytest.raises(SandboxError, match="the run was stopped"):
                use()


@pytest.mark.parametrize(("ask", "answer"), [(lambda *_: "once", "once"), (lambda *_: 1 / 0, "no")])
def test_if_the_ask_callback_raises_the_answer_is_no(monkeypatch, ask, answer):
    monkeypatch.setattr(threading, "excepthook", lambda _: None)
    replies = queue.Queue()
    threaded_ask(ask)("a.test", 443, lambda reply: replies.put((reply, threading.current_thread())))
    reply, thread = replies.get(timeout=30)
    thread.join()
    assert reply == answer
