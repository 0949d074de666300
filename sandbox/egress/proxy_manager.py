"""The launcher's side of a sandbox's network. The proxy does not run until something knocks."""

import os
import socket
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial

from sandbox.audit.writer import AuditLog, AuditLogError
from sandbox.egress import build_settings, ca_bundle, control_client, guest_env, netns_client
from sandbox.egress.approvals import Ask, put_question
from sandbox.egress.blocked import ANY_HOST, Blocked, added_up
from sandbox.egress.channel import Message, readable
from sandbox.egress.settings import CertificateAuthority, Placement
from sandbox.filesystem.plan import MountPlan
from sandbox.policy.models import Policy
from sandbox.policy.rules import parse_rule
from sandbox.util import fork
from sandbox.util.errors import PolicyError, SandboxError
from sandbox.util.eventloop import EventLoop
from sandbox.util.text import say


@dataclass(frozen=True)
class HostEndpoint:
    """A way for code on the host to use the sandbox's rules and record."""

    proxy_url: str
    ca_pem: str


class ProxyManager:
    """Attach and close it on the reactor's thread, or while that is not running. Any thread may do the rest."""

    _loop: EventLoop
    _record: AuditLog

    def __init__(
        self, policy: Policy, run: str, mount_plan: MountPlan, environ: Mapping[str, str], ask: Ask | None
    ) -> None:
        self._run, self._ask = run, ask
        self._settings = build_settings.from_policy(
            policy, mount_plan.workspace, environ, asks=ask is not None
        )
        self.secrets = [secret.value for secret in self._settings.secrets] + build_settings.passwords(
            self._settings
        )
        self._proxy_url = f"http://127.0.0.1:{netns_client.PROXY_PORT}"
        self._sockets: netns_client.Sockets = []
        self._namespace: int | None = None
        self._link: control_client.ControlClient | None = None
        self._factory: netns_client.NetnsClient | None = None
        self._attached = False
        self._lock = threading.RLock()
        self._blocked: list[Blocked] = []
        self._failure: Blocked | None = None
        self._calls: list[str] = []

    @property
    def allows_traffic(self) -> bool:
        return bool(self._settings.allow or self._settings.publish or self._ask)

    def guest_env(self, folder: str | os.PathLike[str]) -> guest_env.GuestEnv:
        """What the sandbox needs, given the folder in which it will see the files."""
        if self._settings.allow or self._ask:
            self._authority()
        return guest_env.describe(self._settings, self._proxy_url, os.fspath(folder))

    def start_netns_helper(self) -> netns_client.NetnsClient:
        """Start the helper that `attach_namespace` needs. That takes a while, and may overlap other work."""
        self._factory = self._factory or netns_client.NetnsClient.start()
        return self._factory

    def attach_namespace(self, loop: EventLoop, record: AuditLog, pid: int) -> None:
        """Listen in the network namespace of `pid`, which must not have run a command yet."""
        self._sockets = netns_client.publish(self._settings.publish)
        self._loop, self._record = loop, record
        try:
            self._namespace = os.open(f"/proc/{pid}/ns/net", os.O_RDONLY)
            if os.path.samestat(os.fstat(self._namespace), os.stat("/proc/self/ns/net")):
                raise SandboxError("the sandbox has the host's own network, so nothing was run")
            self._sockets += self.start_netns_helper().enter(self._namespace).prepare(self._settings.allow)
        except OSError as error:
            raise SandboxError(f"cannot set up the sandbox's network: {error.strerror or error}") from None
        loop.later(0.1, self._end_factory)  # Its exit would take a processor from the command's start.
        loop.later(0.11, fork.reap_killed)
        self._watch()

    def attach_port(self, loop: EventLoop, record: AuditLog) -> int:
        """Listen on the host's loopback, for a sandbox with no network of its own. Call this before `inside`.

        Other programs can reach that port too, so the proxy's URL holds a credential.
        """
        listener = socket.create_server(("127.0.0.1", 0), backlog=1024)
        port: int = listener.getsockname()[1]
        self._settings = replace(self._settings, credential=os.urandom(16).hex())
        self._proxy_url = _url(self._settings.credential, port)
        self._loop, self._record, self._sockets = loop, record, [("guarded", listener)]
        self._watch()
        return port

    def attach_started(
        self, loop: EventLoop, record: AuditLog, started: control_client.ProxyProcess, placement: Placement
    ) -> None:
        """Use a proxy that runs elsewhere, such as `python -m proxy` in a container. Call this after `inside`.

        It is listening when this returns, and its events are written here.
        """
        self._loop, self._record, self._attached = loop, record, True
        self._settings = replace(
            self._settings,
            placement=placement,
            trusted=self._settings.trusted + ca_bundle.system_certificates(),
        )
        self._adopt(started)
        self._call("sync")
        if self._failure:
            raise SandboxError(self._failure.reason)

    def mark(self) -> int:
        """A moment, for `blocked`."""
        self._call("sync")
        return len(self._blocked)

    def blocked(self, since: int = 0) -> list[Blocked]:
        """All that has been refused since a mark, up to the last packet that the sandbox has sent."""
        self._call("sync")
        return added_up(self._blocked[since:]) + ([self._failure] if self._failure else [])

    @contextmanager
    def attribute(self, call: str) -> Iterator[None]:
        """Label network events with a tool call. Where calls overlap, the latest has them."""
        self._relabel(partial(self._calls.append, call))
        try:
            yield
        finally:
            self._relabel(partial(self._calls.remove, call))

    @contextmanager
    def open_host_endpoint(
        self, allow: Iterable[str] = (), call: str | None = None
    ) -> Iterator[HostEndpoint]:
        """Only whoever holds the door's URL has its further rules. Denials and the ceiling still hold."""
        try:
            rules = [str(parse_rule(rule)) for rule in allow]
        except ValueError as error:
            raise PolicyError(str(error)) from None
        credential, authority = os.urandom(16).hex(), self._authority()
        self._start()
        reply = self._call("open_door", credential=credential, allow=rules, call=call, authority=authority)
        if reply is None or self._link is None:
            raise SandboxError(self._failure.reason if self._failure else "the sandbox is not running")
        try:
            yield HostEndpoint(
                _url(credential, self._link.started.host_port(reply["port"])), authority.certificate
            )
        finally:
            self._call("close_door", credential=credential)

    def close(self) -> None:
        """Finish the proxy's part of the record. `blocked` still works afterwards."""
        with self._lock:
            self._start_if_wanted()
            self._attached = False
            self._release_sockets()
            if self._link:
                self._loop.forget(self._link.descriptor)
                self._link.close()
                self._link = None
            self._end_factory()

    def _end_factory(self) -> None:
        if self._factory:
            self._factory.close()
            self._factory = None

    def _authority(self) -> CertificateAuthority:
        with self._lock:
            if self._settings.authority is None:
                from sandbox.egress import ca

                self._settings = replace(self._settings, authority=ca.create(self._run))
            assert self._settings.authority
            return self._settings.authority

    def _watch(self) -> None:
        self._attached = True
        for _, listener in self._sockets:
            self._loop.on_readable(listener.fileno(), self._start)

    def _start_if_wanted(self) -> None:
        with self._lock:
            if not self._link and readable([listener.fileno() for _, listener in self._sockets]):
                self._start()

    def _start(self) -> None:
        with self._lock:
            if self._link or self._failure or not self._attached:
                return
            sockets = [(role, listener.fileno()) for role, listener in self._sockets]
            sockets += [] if self._namespace is None else [("namespace", self._namespace)]
            self._settings = replace(self._settings, sockets=sockets, record=str(self._record.path))
            try:
                self._adopt(control_client.start_child([descriptor for _, descriptor in sockets]))
            except OSError as error:
                self._handle({"op": "failed", "error": f"it could not be started ({error.strerror})"})
                self._loop.soon(self._release_sockets)

    def _adopt(self, started: control_client.ProxyProcess) -> None:
        self._link = control_client.ControlClient(started, self._handle)
        self._link.send(
            "settings", settings=vars(self._settings), call=self._calls[-1] if self._calls else None
        )
        self._loop.soon(self._listen)

    def _listen(self) -> None:
        """From here on only the proxy holds the listeners, so that its death refuses every client."""
        self._release_sockets()
        if held := self._link:
            self._loop.on_readable(held.descriptor, partial(self._read, held))

    def _read(self, held: control_client.ControlClient) -> None:
        held.read()
        if not held.alive:
            self._loop.forget(held.descriptor)

    def _release_sockets(self) -> None:
        with self._lock:
            sockets, self._sockets = self._sockets, []
            for _, listener in sockets:
                if hasattr(self, "_loop"):
                    self._loop.forget(listener.fileno())
                listener.close()
            if self._namespace is not None:
                os.close(self._namespace)
                self._namespace = None

    def _call(self, op: str, /, **fields: object) -> Message | None:
        self._start_if_wanted()
        held = self._link
        return held.call(op, **fields) if held else None

    def _relabel(self, change: Callable[[], None]) -> None:
        with self._lock:
            self._start_if_wanted()
            change()
            self._call("attribute", call=self._calls[-1] if self._calls else None)

    def _handle(self, message: Message) -> None:
        held = self._link
        if message["op"] == "reply":
            self._blocked += [Blocked(*fields) for fields in message["blocked"]]
        elif message["op"] == "failed":
            reason = f"the proxy failed, and nothing gets out without it: {message['error']}"
            self._failure = Blocked(ANY_HOST, None, reason)
            say(reason)
        elif message["op"] == "question" and held and self._ask:
            place = message["host"], message["port"]
            deliver = partial(_answer, held, *place)
            self._loop.soon(partial(put_question, self._ask, *place, deliver))
        elif message["op"] == "record" and held:
            try:
                self._record.write(message["type"], **message["fields"])
                failure = None
            except AuditLogError as error:
                failure = str(error)
            if message["confirm"]:
                held.send("recorded", error=failure)


def _answer(held: control_client.ControlClient, name: str, port: int, answer: str) -> None:
    held.send("answer", host=name, port=port, answer=answer)


def _url(credential: str | None, port: int) -> str:
    return f"http://sandbox:{credential}@127.0.0.1:{port}"
