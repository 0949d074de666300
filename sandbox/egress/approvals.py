"""Asks the user whether to allow a host that no rule names."""

import threading
from collections.abc import Callable
from typing import Literal

from sandbox.policy.matcher import host_rule
from sandbox.util.errors import SandboxError
from sandbox.util.text import say

Answer = Literal["once", "run", "always", "no"]
# Takes the host, the port and a callback for the answer, which any thread may call later. It must not block.
Ask = Callable[[str, int, Callable[[Answer], None]], None]


def ask_user(ask: Ask, host: str, port: int, deliver: Callable[[Answer], None]) -> None:
    """Fails closed: an unknown answer, or an error in `ask`, is delivered as a no."""

    def reply(answer: Answer) -> None:
        if answer == "always":
            _save_rule(str(host_rule(host, port)))
        deliver(answer if answer in ("once", "run", "always") else "no")

    try:
        ask(host, port, reply)
    except Exception as error:
        say(f"the question about {host} failed, so the answer is no: {error!r}")
        deliver("no")


def threaded_ask(ask: Callable[[str, int], Answer]) -> Ask:
    """Wrap a blocking callback so that each question gets a thread of its own. If it raises, the answer is no."""

    def respond(host: str, port: int, reply: Callable[[Answer], None]) -> None:
        answer: Answer = "no"
        try:
            answer = ask(host, port)
        finally:
            reply(answer)

    return lambda *question: threading.Thread(target=respond, args=question, daemon=True).start()


def _save_rule(rule: str) -> None:
    from sandbox.policy import editing, layers

    try:
        editing.append(layers.user_file(), "network", "allow", rule)
    except (SandboxError, OSError) as error:
        say(f"{rule} is allowed for this run only, as the answer could not be saved: {error}")
