"""Accepts connections on the proxy's listeners, and dispatches each by its listener's role."""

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
from .access_log import TransferOutcome
from .dns import DnsServer
from .enforcer import Enforcer, ProxyError
from .relay import relay
from .sniff import ProtocolSniffer
from .sockets import AsyncSocket

_ITERATIONS_TO_A_VERDICT = 6  # Iterations of the event loop between a packet's arrival and its refusal.


class ProxyServer:
    def __init__(self, enforcer: Enforcer) -> None:
        self._enforcer, self._loop = enforcer, asyncio.get_running_loop()
        self._dns = DnsServer(enforcer, self._listen_in_sandbox, self._unlisten_in_sandbox)
        self._roles: dict[socket.socket, str] = {}
        self._direct_listeners: dict[str, dict[int, socket.socket]] = {}
        self._connections: set[asyncio.Task[None]] = set()
        self._at_capacity = False
        settings = enforcer.settings
        self._namespace = dict(settings.sockets).get("namespace")
        sockets = [(role, socket.socket(fileno=fd)) for role, fd in settings.sockets if role != "namespace"]
        if settings.placement.netns_helper_path:
            sockets += self._netns.prepare(settings.allow)
            sockets += netns_client.publish(settings.publish, settings.placement.listen_address)
        for role, listener in sockets:
            self._add(role, listener)

    @cached_property
    def host_endpoint_port(self) -> int:
        placement = self._enforcer.settings.placement
        listener = socket.create_server((placement.listen_address, placement.host_endpoint_port))
        self._add("authenticated", listener)
        return int(listener.getsockname()[1])

    async def wait_until_checked(self) -> None:
        """Wait until what the sandbox has sent so far has been checked, or for one second."""
        deadline = time.monotonic() + 1
        while True:
            for _ in range(_ITERATIONS_TO_A_VERDICT):
                await asyncio.sleep(0)
            listeners = [listener.fileno() for listener in self._roles]
            if self._at_capacity or time.monotonic() > deadline or not readable(listeners):
                return

    async def drain(self, seconds: float) -> None:
        """Give connections whose client has just gone the time to end by themselves."""
        if self._connections:
            await asyncio.wait(self._connections, timeout=seconds)

    @cached_property
    def _netns(self) -> netns_client.NetnsClient:
        if self._namespace is not None:
            return netns_client.NetnsClient.start().enter(self._namespace)
        assert self._enforcer.settings.placement.netns_helper_path
        return netns_client.NetnsClient.connect(self._enforcer.settings.placement.netns_helper_path)

    def _listen_in_sandbox(self, address: str, ports: Iterable[int]) -> None:
        bound = self._direct_listeners.setdefault(address, {})
        for port in set(ports) - set(bound):
            with suppress(OSError):  # A server in the sandbox has this port on 0.0.0.0, and gets the client.
                bound[port] = self._netns.make_socket("listener", address, port)
                self._add("direct", bound[port])

    def _unlisten_in_sandbox(self, address: str) -> None:
        for listener in self._direct_listeners.pop(address, {}).values():
            self._loop.remove_reader(listener)
            del self._roles[listener]
            listener.close()

    def _add(self, role: str, listener: socket.socket) -> None:
        listener.setblocking(False)
        self._roles[listener] = role
        handlers = {"dns": self._dns.on_query, "resets": self._dns.on_reset}
        self._loop.add_reader(listener, handlers.get(role, self._accept), listener)

    def _accept(self, listener: socket.socket) -> None:
        try:
            if len(self._connections) >= limits.MAX_CONNECTIONS:
                raise OSError
            connection = listener.accept()[0]
        except (BlockingIOError, ConnectionError):
            return
        except OSError:  # At our limit or the system's. Clients wait in the kernel's queue.
            self._at_capacity = True
            self._loop.remove_reader(listener)
            self._loop.call_later(0.02, self._resume, listener)
            return
        task = asyncio.create_task(self._serve(self._roles[listener], AsyncSocket(connection)))
        self._connections.add(task)
        task.add_done_callback(self._connections.discard)

    def _resume(self, listener: socket.socket) -> None:
        self._at_capacity = False
        if listener in self._roles:
            self._add(self._roles[listener], listener)

    async def _serve(self, role: str, sock: AsyncSocket) -> None:
        """Fails closed: on any error the connection is closed, and never continues unchecked."""
        with closing(sock):
            try:
                if role == "published":
                    await self._serve_published(sock)
                elif role == "direct":
                    await self._serve_direct(sock)
                else:
                    await self._serve_proxied(sock, needs_credential=role == "authenticated")
            except (ProxyError, *exchange.CONNECTION_ERRORS):
                pass
            except Exception as error:
                self._enforcer.refuse_malformed(
                    "tcp", f"the proxy met an error of its own ({type(error).__name__})"
                )

    async def _serve_proxied(self, sock: AsyncSocket, needs_credential: bool) -> None:
        timeout = None if self._enforcer.settings.may_ask else limits.HANDSHAKE_TIMEOUT_SECONDS
        async with asyncio.timeout(timeout):
            request = await handshake.read_handshake(
                self._enforcer, sock, needs_credential, self._dns.name_of
            )
        if request and request.target:
            await ProtocolSniffer(self._enforcer, request.context, sock, *request.target).run()
        elif request:
            await http_server.serve_http1(self._enforcer, request.context, sock, None)

    async def _serve_direct(self, sock: AsyncSocket) -> None:
        """Serve a client that ignores the proxy variables. The address that it connected to names its target."""
        address, port = sock.socket.getsockname()[:2]
        host, context = self._dns.name_of(hostnames.normalise(address)), self._enforcer.sandbox_context()
        host = hostnames.canonical(host)
        await self._enforcer.require_connection(context, host, port)
        await ProtocolSniffer(self._enforcer, context, sock, host, port).run()

    async def _serve_published(self, client: AsyncSocket) -> None:
        """Relay a client on the host to a published port in the sandbox."""
        port = client.socket.getsockname()[1]
        for address in ("127.0.0.1", "::1"):
            server = AsyncSocket(self._netns.make_socket("client", address))
            with closing(server), suppress(ConnectionRefusedError):
                await self._loop.sock_connect(server.socket, (address, port))
                await relay(server, client, TransferOutcome(0), lambda _: True)
                return
