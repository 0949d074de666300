"""The sockets on which the proxy listens, and the life of each connection that arrives on one."""

import asyncio
import socket
import time
from collections.abc import Iterable
from contextlib import closing, suppress
from functools import cached_property

from sandbox.egress import netns_client
from sandbox.egress.channel import readable
from sandbox.policy import hostnames

from . import exchange, handshake, http_server, limits
from .access_log import Attempt, TransferOutcome
from .dns import DnsServer
from .enforcer import Enforcer, ProxyError
from .relay import relay
from .sniff import Route
from .sockets import AsyncSocket

_STEPS_TO_A_VERDICT = 6  # Turns of the event loop between a packet's arrival and its refusal.


class ProxyServer:
    def __init__(self, enforcer: Enforcer) -> None:
        self._enforcer, self._loop = enforcer, asyncio.get_running_loop()
        self._names = DnsServer(enforcer, self._listen_inside, self._forget_inside)
        self._roles: dict[socket.socket, str] = {}
        self._inside: dict[str, dict[int, socket.socket]] = {}
        self._connections: set[asyncio.Task[None]] = set()
        self._full = False
        settings = enforcer.settings
        self._namespace = dict(settings.sockets).get("namespace")
        sockets = [
            (role, socket.socket(fileno=each)) for role, each in settings.sockets if role != "namespace"
        ]
        if settings.placement.factory:
            sockets += self._network.prepare(settings.allow)
            sockets += netns_client.publish(settings.publish, settings.placement.address)
        for role, each in sockets:
            self._add(role, each)

    @cached_property
    def door_port(self) -> int:
        placement = self._enforcer.settings.placement
        self._add("guarded", listener := socket.create_server((placement.address, placement.door_port)))
        return int(listener.getsockname()[1])

    async def settle(self) -> None:
        """Wait until what the sandbox has sent so far has been judged."""
        deadline = time.monotonic() + 1
        while True:
            for _ in range(_STEPS_TO_A_VERDICT):
                await asyncio.sleep(0)
            if self._full or time.monotonic() > deadline or not readable([s.fileno() for s in self._roles]):
                return

    async def drain(self, seconds: float) -> None:
        """Give connections whose client has just gone the time to end by themselves."""
        if self._connections:
            await asyncio.wait(self._connections, timeout=seconds)

    @cached_property
    def _network(self) -> netns_client.NetnsClient:
        if self._namespace is not None:
            return netns_client.NetnsClient.start().enter(self._namespace)
        assert self._enforcer.settings.placement.factory
        return netns_client.NetnsClient.at_path(self._enforcer.settings.placement.factory)

    def _listen_inside(self, address: str, ports: Iterable[int]) -> None:
        bound = self._inside.setdefault(address, {})
        for port in set(ports) - set(bound):
            with suppress(OSError):  # A server inside has the port on every address, and gets the client.
                bound[port] = self._network.make("listener", address, port)
                self._add("direct", bound[port])

    def _forget_inside(self, address: str) -> None:
        for listener in self._inside.pop(address, {}).values():
            self._loop.remove_reader(listener)
            del self._roles[listener]
            listener.close()

    def _add(self, role: str, listener: socket.socket) -> None:
        listener.setblocking(False)
        self._roles[listener] = role
        handlers = {"dns": self._names.on_query, "resets": self._names.on_reset}
        self._loop.add_reader(listener, handlers.get(role, self._accept), listener)

    def _accept(self, listener: socket.socket) -> None:
        try:
            if len(self._connections) >= limits.CONNECTIONS:
                raise OSError
            connection = listener.accept()[0]
        except (BlockingIOError, ConnectionError):
            return
        except OSError:  # At our limit or the system's. Clients wait in the kernel's queue.
            self._full = True
            self._loop.remove_reader(listener)
            self._loop.call_later(0.02, self._resume, listener)
            return
        task = asyncio.create_task(self._serve(self._roles[listener], AsyncSocket(connection)))
        self._connections.add(task)
        task.add_done_callback(self._connections.discard)

    def _resume(self, listener: socket.socket) -> None:
        self._full = False
        if listener in self._roles:
            self._add(self._roles[listener], listener)

    async def _serve(self, role: str, sock: AsyncSocket) -> None:
        """Whatever goes wrong, the connection is closed. There is no path on which it goes on unjudged."""
        with closing(sock):
            try:
                if role == "published":
                    await self._publish(sock)
                elif role == "direct":
                    await self._direct(sock)
                else:
                    await self._proxied(sock, guarded=role == "guarded")
            except (ProxyError, *exchange.BROKEN):
                pass
            except Exception as error:
                self._enforcer.malformed("tcp", f"the proxy met an error of its own ({type(error).__name__})")

    async def _proxied(self, sock: AsyncSocket, guarded: bool) -> None:
        patience = None if self._enforcer.settings.asks else limits.GREETING_SECONDS
        async with asyncio.timeout(patience):
            wish = await handshake.greet(self._enforcer, sock, guarded, self._names.name_of)
        if wish and wish.target:
            await Route(self._enforcer, wish.context, sock, *wish.target).follow()
        elif wish:
            await http_server.serve_http1(self._enforcer, wish.context, sock, None)

    async def _direct(self, sock: AsyncSocket) -> None:
        address, port = sock.socket.getsockname()[:2]
        host, context = self._names.name_of(hostnames.normalise(address)), self._enforcer.context()
        host = hostnames.canonical(host)
        verdict = await self._enforcer.connection(context, host, port)
        if not verdict.allowed:
            raise self._enforcer.refuse(Attempt("tcp", host, port), verdict)
        await Route(self._enforcer, context, sock, host, port).follow()

    async def _publish(self, context: AsyncSocket) -> None:
        port = context.socket.getsockname()[1]
        for address in ("127.0.0.1", "::1"):
            server = AsyncSocket(self._network.make("client", address))
            with closing(server), suppress(ConnectionRefusedError):
                await self._loop.sock_connect(server.socket, (address, port))
                await relay(server, context, TransferOutcome(0), lambda _: True)
                return
