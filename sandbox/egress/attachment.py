"""The ways in which a backend can lead its sandbox's traffic to the proxy. See `ProxyManager.attach`."""

import socket
from collections.abc import Callable, Iterable
from typing import NamedTuple

from sandbox.egress.control_client import ProxyProcess
from sandbox.egress.senders import SenderFinder
from sandbox.egress.settings import ProxyPlacement


class InNamespace(NamedTuple):
    """The proxy listens in the network namespace of this process, which must not have run a command yet."""

    pid: int
    # For a sandbox with a network stack of its own, which must copy the listeners there after each change. It takes
    # the published ports, and returns the addresses and ports that a server inside has. No sender can be named.
    mirror: Callable[[Iterable[int]], list[tuple[str, int]]] | None = None


class OnHostPort(NamedTuple):
    """For a sandbox with no network of its own. Other programs can reach the port too, so it needs a credential.

    Attach it before calling `guest_env`.
    """

    listener: socket.socket
    senders: SenderFinder | None = None


class InContainer(NamedTuple):
    """`start` runs the proxy in a container, where it makes its own listeners. Attach it after `guest_env`."""

    start: Callable[[], ProxyProcess]
    placement: ProxyPlacement
    senders: SenderFinder | None = None


Attachment = InNamespace | OnHostPort | InContainer
