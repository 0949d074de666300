"""Accepts connections on the proxy's listeners, and dispatches each by its listener's role."""

import asyncio
import socket
import time
from collections.abc import Coroutine, Iterable, Sequence
from contextlib import ExitStack, closing, suppress

from sandbox.egress import attempts, netns_client
from sandbox.egress.channel import readable
from sandbox.egress.senders import SocketId
from sandbox.policy import hostnames
from sandbox.policy.matcher import Verdict
from sandbox.util.errors import SandboxError

from . import handshake, http_server, limits
from .access_log import Attempt
from .connections import ClientSocket, current_client
from .dns import DnsServer
from .enforcer import Enforcer
from .relay import relay_and_count
from .sniff import ProtocolSniffer
from .socket_diag import SocketDiag
from .sockets import AsyncSocket

_ITERATIONS_TO_A_VERDICT = 6  # Iterations of the event loop between a packet's arrival and its refusal.


class ProxyServer:
    """The constructor does what a confined process cannot. Nothing is read from a client until `start`."""

    def __init__(self, enforcer: Enforcer) -> None:
        self._enforcer, self._loop = enforcer, asyncio.get_running_loop()
        self._dns = DnsServer(enforcer, self._listen_in_sandbox, self._unlisten_in_sandbox)
        self._roles: dict[socket.socket, str] = {}
        self._direct_listeners: dict[str, dict[int, socket.socket]] = {}
        self._connections: set[asyncio.Task[None]] = set()
        self._attempt_checks: set[asyncio.Task[None]] = set()
        self._observed_ports = 0
        self._max_connections, self._at_capacity = limits.connections(), False
        self._host_endpoint: socket.socket | None = None
        self._netns: netns_client.NetnsClient | None = None
        settings, placement = enforcer.settings, enforcer.settings.placement
        for role, descriptor in settings.sockets:
            if role == "helper":
                self._netns = netns_client.NetnsClient(socket.socket(fileno=descriptor))
            elif role != "namespace":
                self._roles[socket.socket(fileno=descriptor)] = role
        if placement.netns_helper_path:
            self._netns = netns_client.NetnsClient.connect(placement.netns_helper_path)
            made = self._netns.prepare(settings.allow) + netns_client.publish(
                dict(settings.publish), placement.listen_address
            )
            self._roles |= {listener: role for role, listener in made}
        for netlink in [sock for sock, role in self._roles.items() if role == "diag"]:
            del self._roles[netlink]
            enforcer.diag = SocketDiag(netlink)
        if placement.host_loopback:
            placement = placement._replace(host_loopback=socket.gethostbyname(placement.host_loopback))
            enforcer.settings = settings._replace(placement=placement)

    def start(self) -> None:
        for listener, role in list(self._roles.items()):
            self._add(role, listener)
        self._dns.restore()
        settings = self._enforcer.settings
        # The listeners that an update added have ended with any earlier proxy.
        if settings.is_updatable and (error := self.listen(settings.allow, dict(settings.publish))):
            self._enforcer.launcher.warn(error)

    def listen(self, allow: Sequence[str], published: Iterable[int]) -> str | None:
        """Open the listeners that these settings need. That allows nothing yet. Returns any error's message."""
        if not self._netns:
            return None
        try:
            for address, port in netns_client.literal_targets(allow):
                every = "::" if ":" in address else "0.0.0.0"
                if self._listeners("direct").keys().isdisjoint({(address, port), (every, port)}):
                    for (other, other_port), listener in self._listeners("direct").items():
                        if (address, port) == (every, other_port) and (":" in other) == (":" in every):
                            self._remove(listener)
                    for role, listener in self._netns.listen_directly(address, port):
                        self._add(role, listener)
            new = set(published) - {port for _, port in self._listeners("published")}
            for role, listener in netns_client.publish(new, self._enforcer.settings.placement.listen_address):
                self._add(role, listener)
        except SandboxError as error:
            return str(error)
        return None

    def settle(self) -> None:
        """After an update: close the listeners that nothing needs, and open those for names that were looked up."""
        settings = self._enforcer.settings
        for (_, port), listener in self._listeners("published").items():
            if port not in dict(settings.publish):
                self._remove(listener)
        wanted = netns_client.literal_targets(settings.allow)
        ports = {port for _, port in wanted}
        for (address, port), listener in self._listeners("direct").items():
            is_wanted = port in ports if address in ("0.0.0.0", "::") else (address, port) in wanted
            if not is_wanted and address not in self._direct_listeners:
                self._remove(listener)
        self.listen(settings.allow, ())
        self._dns.listen_for_all()

    def open_host_endpoint(self, port: int | None) -> int:
        """Returns the port. It is given if a dead proxy's clients already have it."""
        if not self._host_endpoint:
            placement = self._enforcer.settings.placement
            self._host_endpoint = socket.create_server(
                (placement.listen_address, port or placement.host_endpoint_port)
            )
            self._add("host_endpoint", self._host_endpoint)
        return int(self._host_endpoint.getsockname()[1])

    async def wait_until_checked(self) -> None:
        """Wait until what the sandbox has sent so far has been checked, or for one second."""
        deadline = time.monotonic() + 1
        while True:
            was_identifying = self._enforcer.identifying
            for _ in range(_ITERATIONS_TO_A_VERDICT):
                await asyncio.sleep(0)
            listeners = [listener.fileno() for listener in self._roles]
            is_waiting = self._attempt_checks or was_identifying or self._enforcer.identifying
            is_busy = is_waiting or (readable(listeners) and not self._at_capacity)
            if not is_busy or time.monotonic() > deadline:
                return

    async def drain(self, seconds: float) -> None:
        """Give connections whose client has just gone the time to end by themselves."""
        if self._connections:
            await asyncio.wait(self._connections, timeout=seconds)

    def _listen_in_sandbox(self, address: str, ports: Iterable[int]) -> None:
        bound = self._direct_listeners.setdefault(address, {})
        for port in set(ports) - set(bound):
            assert self._netns
            with suppress(OSError):  # A server in the sandbox has this port on 0.0.0.0, and gets the client.
                bound[port] = self._netns.make_socket("listener", address, port)
                self._add("direct", bound[port])

    def _unlisten_in_sandbox(self, address: str) -> None:
        for listener in list(self._direct_listeners.get(address, {}).values()):
            self._remove(listener)
        self._direct_listeners.pop(address, None)

    def _listeners(self, role: str) -> dict[tuple[str, int], socket.socket]:
        return {sock.getsockname()[:2]: sock for sock in self._roles if self._roles[sock] == role}

    def _remove(self, listener: socket.socket) -> None:
        address, port = listener.getsockname()[:2]
        self._direct_listeners.get(address, {}).pop(port, None)
        self._loop.remove_reader(listener)
        del self._roles[listener]
        with listener, suppress(OSError):
            listener.shutdown(socket.SHUT_RD)  # The launcher may have a copy, which would go on listening.

    def _add(self, role: str, listener: socket.socket) -> None:
        listener.setblocking(False)
        self._roles[listener] = role
        handlers = {"dns": self._dns.on_query, "attempts": self._on_attempt}
        self._loop.add_reader(listener, handlers.get(role, self._accept), listener)

    def _on_attempt(self, raw_socket: socket.socket) -> None:
        """Log a datagram, or a connection that the kernel refused because nothing listens at its address and port."""
        with suppress(OSError):
            seen = attempts.receive(raw_socket)
            attempt = Attempt(seen.protocol, self._dns.name_of(hostnames.normalise(seen.address)), seen.port)
            has_room = len(self._attempt_checks) < limits.MAX_QUESTIONS
            if seen.is_localhost and has_room:
                self._check_later(self._refuse_if_hosts_port(seen.port))
            elif not (seen.is_localhost or seen.is_internal):
                verdict = self._why_unheard(seen, attempt.host)
                if seen.source and has_room:
                    sender = SocketId("udp", seen.source, (seen.address, seen.port))
                    self._check_later(self._refuse_with_sender(attempt, verdict, sender))
                else:
                    self._enforcer.refuse(attempt, verdict)

    def _why_unheard(self, seen: attempts.UnheardAttempt, host: str) -> Verdict:
        if seen.protocol == "udp":
            return Verdict(False, "UDP is never forwarded")
        verdict = self._enforcer.rules.connection(host, seen.port)
        if not verdict.allowed:
            return verdict
        if not verdict.observed:
            return Verdict(False, "it was dialled by address, which needs a rule for that very address")
        reason = "it did not use the proxy, so it could not be observed"
        if not hostnames.is_address(host) and self._observed_ports < limits.MAX_OBSERVED_PORTS:
            self._observed_ports += 1
            self._listen_in_sandbox(seen.address, [seen.port])
            reason += "; a second try can be" * (seen.port in self._direct_listeners[seen.address])
        return Verdict(False, reason, fix=verdict.fix)

    def _check_later(self, check: Coroutine[None, None, None]) -> None:
        self._attempt_checks.add(task := asyncio.create_task(check))
        task.add_done_callback(self._attempt_checks.discard)

    async def _refuse_with_sender(self, attempt: Attempt, verdict: Verdict, sender: SocketId) -> None:
        current_client.set(ClientSocket(None, sender))
        await self._enforcer.identify_sender()
        self._enforcer.refuse(attempt, verdict)

    async def _refuse_if_hosts_port(self, port: int) -> None:
        """Otherwise the command was only looking for a server of its own."""
        enforcer = self._enforcer
        is_ours = port in dict(enforcer.settings.publish)
        if not is_ours and await enforcer.launcher.ask("host_listens_on", port=port):
            verdict = enforcer.rules.connection("localhost", port)
            reason = "the host has a server on that port, but the sandbox's localhost is its own"
            enforcer.refuse(Attempt("tcp", "localhost", port), verdict._replace(allowed=False, reason=reason))

    def _accept(self, listener: socket.socket) -> None:
        try:
            if len(self._connections) >= self._max_connections:
                raise OSError
            connection, peer = listener.accept()
        except (BlockingIOError, ConnectionError):
            return
        except OSError:  # At our limit or the system's. Clients wait in the kernel's queue.
            self._at_capacity = True
            self._loop.remove_reader(listener)
            self._loop.call_later(0.02, self._resume, listener)
            return
        task = asyncio.create_task(self._serve(self._roles[listener], AsyncSocket(connection), peer[:2]))
        self._connections.add(task)
        task.add_done_callback(self._connections.discard)

    def _resume(self, listener: socket.socket) -> None:
        self._at_capacity = False
        if listener in self._roles:
            self._add(self._roles[listener], listener)

    async def _serve(self, role: str, sock: AsyncSocket, peer: tuple[str, int]) -> None:
        """Fails closed: on any error the connection is closed, and never continues unchecked."""
        is_inside = role in ("proxy", "direct")
        current_client.set(client := ClientSocket(asyncio.current_task(), None))
        with closing(sock), self._enforcer.failing_closed():
            if is_inside or role == "authenticated":
                client.socket = SocketId("tcp", peer, sock.socket.getsockname()[:2])
                await self._enforcer.identify_sender()
            if self._netns and is_inside:
                netns = self._netns
                sock.peer_is_there = lambda: netns.is_held(sock.socket)
            if role == "published":
                await self._serve_published(sock)
            elif role == "direct":
                await self._serve_direct(sock)
            else:
                await self._serve_proxied(sock, needs_credential=role != "proxy")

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
        """Relay a client on the host to a published port. What the sandbox sends it counts as an upload."""
        enforcer, host_port = self._enforcer, client.socket.getsockname()[1]
        port = dict(enforcer.settings.publish).get(host_port, host_port)
        attempt = Attempt("tcp", "localhost", port, inbound=True)

        def check() -> Verdict:
            is_published = dict(enforcer.settings.publish).get(host_port) == port
            return Verdict(
                is_published, "the port is published" if is_published else "the port is not published"
            )

        verdict = enforcer.keep_checking("published", attempt, check)
        outcome = await enforcer.log_and_allow(attempt, verdict, tunnelled=True)
        outcome.address = client.socket.getpeername()[0]
        assert self._netns
        with enforcer.access_log.track(outcome):
            for address in ("127.0.0.1", "::1"):
                with ExitStack() as cleanup:
                    try:
                        server = cleanup.enter_context(
                            closing(AsyncSocket(self._netns.make_socket("client", address)))
                        )
                        await self._loop.sock_connect(server.socket, (address, port))
                    except OSError:
                        continue
                    await relay_and_count(enforcer, attempt, server, client, outcome)
                    return
            outcome.error = "nothing listens on that port in the sandbox"
