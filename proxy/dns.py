"""The sandbox's DNS. An allowed name gets an address of its own, at which we listen. Nothing is forwarded."""

import asyncio
import itertools
import os
import socket
import struct
from collections.abc import Callable, Iterable
from contextlib import suppress
from ipaddress import IPv4Address

from mitmproxy import dns
from mitmproxy.net.dns import op_codes, response_codes, types

from sandbox.egress.netns_helper import OWN_ADDRESS
from sandbox.policy import hostnames
from sandbox.policy.matcher import UNLISTED, Verdict
from sandbox.policy.rules import WEB_PORTS

from . import limits
from .access_log import Attempt
from .enforcer import Enforcer, ProxyError

_LONGEST_QUERY = 1232
_ADDRESSES = 65000
_TTL = 30


class DnsServer:
    def __init__(
        self, enforcer: Enforcer, listen: Callable[[str, Iterable[int]], None], forget: Callable[[str], None]
    ) -> None:
        self._enforcer, self._listen, self._forget = enforcer, listen, forget
        self._addresses: dict[str, str] = {}  # The least recently asked for is first.
        self._names: dict[str, str] = {}
        self._numbers = (1 + number % _ADDRESSES for number in itertools.count())
        self._last_refused = ""
        self._answering: set[asyncio.Task[None]] = set()

    def name_of(self, address: str) -> str:
        return self._names.get(address, address)

    def on_query(self, server: socket.socket) -> None:
        with suppress(OSError):
            packet, arrival, _, client = server.recvmsg(_LONGEST_QUERY, 64)
            # The answer must come from the address that was asked, which `arrival` holds last.
            source = [(level, kind, bytes(4) + data[8:12] + bytes(4)) for level, kind, data in arrival]

            async def reply() -> None:
                with suppress(OSError):
                    if answer := await self.answer(packet):
                        server.sendmsg([answer], source, 0, client)

            if len(self._answering) < limits.NAMES:
                self._answering.add(task := asyncio.create_task(reply()))
                task.add_done_callback(self._answering.discard)

    def on_reset(self, watcher: socket.socket) -> None:
        """The kernel has refused a dial to a place where we do not listen."""
        with suppress(OSError, struct.error):
            packet = watcher.recv(128)
            host = self.name_of(socket.inet_ntoa(packet[12:16]))
            (port,) = struct.unpack_from("!H", packet, (packet[0] & 15) * 4)
            verdict = self._enforcer.rules.connection(host, port)
            if verdict.allowed:
                verdict = Verdict(
                    False, "it was dialled by address, which needs a rule for that very address"
                )
            if host != OWN_ADDRESS:
                self._enforcer.refuse(Attempt("tcp", host, port), verdict)

    async def answer(self, packet: bytes) -> bytes | None:
        try:
            query = dns.DNSMessage.unpack(packet)
            query.packed  # noqa: B018  Some names can be read and not written back.
        except Exception:  # The parser has errors of many types.
            return None
        if not query.query:
            return None
        if query.op_code != op_codes.QUERY or not (question := query.question):
            return query.fail(response_codes.NOTIMP).packed
        address = await self._address(question)
        if not address:
            refusal = query.fail(response_codes.NXDOMAIN)
            refusal.recursion_available = True
            return refusal.packed
        record = dns.ResourceRecord.A(question.name, IPv4Address(address), ttl=_TTL)
        return query.succeed([record] if question.type == types.A else []).packed

    async def _address(self, question: dns.Question) -> str | None:
        enforcer = self._enforcer
        try:
            name = hostnames.normalise(question.name.encode("idna").decode())
        except ValueError:
            enforcer.malformed("dns", "a lookup was for something that is not a host name")
            return None
        if name.endswith(".arpa") or hostnames.is_address(name):
            return None
        own = name.endswith(".localhost") or name == os.uname().nodename.lower()
        if name == "localhost" or (own and not enforcer.rules.allow.for_host(name)):
            return "127.0.0.1"
        verdict = enforcer.rules.lookup(name)
        if not verdict.allowed and not (enforcer.settings.asks and verdict.reason == UNLISTED):
            if question.type == types.A or name != self._last_refused:  # One lookup is several queries.
                enforcer.refuse(Attempt("dns", name, None), verdict)
            self._last_refused = name
            return None
        address = self._addresses.pop(name, None)
        self._addresses[name] = address or self._assign(name)
        ports = {port for rule in enforcer.rules.allow.for_host(name) for port in rule.allowed_ports}
        self._listen(self._addresses[name], ports.union(WEB_PORTS if enforcer.settings.asks else ()))
        found = self._addresses[name]
        if verdict.allowed and not address:
            with suppress(ProxyError):  # Nothing leaves for a lookup, and the connection will be refused.
                await enforcer.enter(Attempt("dns", name, None), verdict)
        return found

    def _assign(self, name: str) -> str:
        if len(self._addresses) >= limits.NAMES:
            oldest = self._addresses.pop(next(iter(self._addresses)))
            del self._names[oldest]
            self._forget(oldest)
        candidates = (str(IPv4Address(OWN_ADDRESS) + number) for number in self._numbers)
        address = next(each for each in candidates if each not in self._names)
        self._names[address] = name
        return address
