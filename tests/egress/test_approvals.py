import queue
import threading
import tomllib

import pytest
from support.origins import Origin

from sandbox import Policy, Sandbox
from sandbox.egress.approvals import ask_user, threaded_ask


@pytest.fixture
def origin(env):
    return Origin(env)


@pytest.mark.parametrize(
    ("answer", "questions", "requests"), [("once", 2, 2), ("run", 1, 2), ("no", 1, 0), ("maybe", 1, 0)]
)
def test_a_callback_decides_about_an_unlisted_host(origin, answer, questions, requests):
    asked = []
    network = origin.network | {"allow": [], "deny": ["denied.test"]}
    with Sandbox(Policy(network=network), ask=lambda *target: asked.append(target) or answer) as box:
        for url in (origin.url, "https://denied.test", origin.url):
            box.run(["curl", "-s", url])
    assert (asked, len(origin.requests)) == ([(origin.name, origin.port)] * questions, requests)


def test_anything_but_a_yes_is_delivered_as_a_no():
    delivered = []
    for answer in ("once", "run", "yes", True, None):
        ask_user(lambda host, port, reply, answer=answer: reply(answer), "a.test", 443, delivered.append)
    ask_user(lambda *_: 1 / 0, "a.test", 443, delivered.append)
    assert delivered == ["once", "run", "no", "no", "no", "no"]


def test_always_is_asked_on_the_terminal_and_kept_in_the_users_config(env, origin):
    terminal = env.terminal(*env.exec_args("curl", "-s", origin.url, flags=[*origin.unlisted, "--ask"]))
    terminal.expect(f"allow {origin.authority}?")
    assert origin.connections == 0
    terminal.type("always\n")
    terminal.expect("hello")
    assert terminal.wait() == 0
    config = tomllib.loads((env.home / ".config/sandbox/config.toml").read_text())
    assert config == {"network": {"allow": [origin.authority]}}


def test_with_no_terminal_the_answer_is_no(env, origin):
    result = env.run("curl", "-s", origin.url, flags=[*origin.unlisted, "--ask"], start_new_session=True)
    assert origin.connections == 0 and f"--allow {origin.authority}" in result.stderr


@pytest.mark.parametrize(("ask", "answer"), [(lambda *_: "once", "once"), (lambda *_: 1 / 0, "no")])
def test_if_the_ask_callback_raises_the_answer_is_no(monkeypatch, ask, answer):
    monkeypatch.setattr(threading, "excepthook", lambda _: None)
    replies = queue.Queue()
    threaded_ask(ask)("a.test", 443, lambda reply: replies.put((reply, threading.current_thread())))
    reply, thread = replies.get(timeout=30)
    thread.join()
    assert reply == answer
