"""Asking the user about a host that no rule names."""

from collections.abc import Callable
from typing import Literal

from sandbox.policy.matcher import host_rule
from sandbox.util.errors import SandboxError
from sandbox.util.text import say

Answer = Literal["once", "run", "always", "no"]
# Gets the host, the port and a function for the answer, which any thread may call later. It must not block.
Ask = Callable[[str, int, Callable[[Answer], None]], None]


def put_question(ask: Ask, host: str, port: int, deliver: Callable[[Answer], None]) -> None:
    """Whatever is not plainly a yes is a no, an error in `ask` included."""

    def reply(answer: Answer) -> None:
        if answer == "always":
            _remember(str(host_rule(host, port)))
        deliver(answer if answer in ("once", "run", "always") else "no")

    try:
        ask(host, port, reply)
    except Exception as error:
        say(f"the question about {host} failed, so the answer is no: {error!r}")
        deliver("no")


def _remember(rule: str) -> None:
    from sandbox.policy import editing, layers

    try:
        editing.append(layers.user_file(), "network", "allow", rule)
    except (SandboxError, OSError) as error:
        say(f"{rule} is allowed for this run only, as the answer could not be saved: {error}")
