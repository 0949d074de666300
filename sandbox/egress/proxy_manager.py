"""Owns a run's proxy and its listeners. The proxy starts on the first connection or DNS query."""

import os
import socket
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial

from sandbox.audit.writer import AuditLog, AuditLogError
from sandbox.egress import build_settings, ca_bundle, control_client, guest_env, netns_client
from sandbox.egress.approvals import Ask, ask_user
from sandbox.egress.blocked import ANY_HOST, Blocked, merge_counts
from sandbox.egress.channel import Message, readable
from sandbox.egress.settings import CertificateAuthority, ProxyPlacement
from sandbox.filesystem.plan import MountPlan
from sandbox.policy.models import Policy
from sandbox.policy.rules import parse_rule
from sandbox.util import fork
from sandbox.util.errors import PolicyError, SandboxError
from sandbox.util.eventloop import EventLoop
from sandbox.util.text import say


@dataclass(frozen=True)
class HostEndpoint:
    """An authenticated proxy port through which host code uses the run's rules and audit log."""

    proxy_url: str
    ca_pem: str


class ProxyManager:
    """Call `attach_*` and `close` on the event loop's thread, or while it is stopped. The rest is thread-safe."""

    _loop: EventLoop
    _audit_log: AuditLog

    def __init__(
        self, policy: Policy, run: str, mount_plan: MountPlan, environ: Mapping[str, str], ask: Ask | None
    ) -> None:
        self._run, self._ask = run, ask
        self._settings = build_settings.from_policy(
            policy, mount_plan.workspace, environ, may_ask=ask is not None
        )
        self.secrets = [secret.value for secret in self._settings.secrets]
        self.secrets += build_settings.upstream_passwords(self._settings)
        self._proxy_url = f"http://127.0.0.1:{netns_client.PROXY_PORT}"
        self._sockets: netns_client.Sockets = []
        self._namespace: int | None = None
        self._client: control_client.ControlClient | None = None
        self._netns: netns_client.NetnsClient | None = None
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
            self._ensure_ca()
        return guest_env.build(self._settings, self._proxy_url, os.fspath(folder))

    def start_netns_helper(self) -> netns_client.NetnsClient:
        """Start the helper that `attach_namespace` needs. That takes a while, and may overlap other work."""
        self._netns = self._netns or netns_client.NetnsClient.start()
        return self._netns

    def attach_namespace(self, loop: EventLoop, audit_log: AuditLog, pid: int) -> None:
        """Listen in the network namespace of `pid`, which must not have run a command yet."""
        self._sockets = netns_client.publish(self._settings.publish)
        self._loop, self._audit_log = loop, audit_log
        try:
            self._namespace = os.open(f"/proc/{pid}/ns/net", os.O_RDONLY)
            if os.path.samestat(os.fstat(self._namespace), os.stat("/proc/self/ns/net")):
                raise SandboxError("the sandbox has the host's own network, so nothing was run")
            self._sockets += self.start_netns_helper().enter(self._namespace).prepare(self._settings.allow)
        except OSError as error:
            raise SandboxError(f"cannot set up the sandbox's network: {error.strerror or error}") from None
        # Not at once: the helper's exit would compete for a CPU with the command's start.
        loop.later(0.1, self._stop_netns_helper)
        loop.later(0.11, fork.reap_killed)
        self._start_on_demand()

    def attach_port(self, loop: EventLoop, audit_log: AuditLog) -> int:
        """Listen on the host's loopback, for a sandbox with no network of its own. Call this before `guest_env`.

        Other programs can reach that port too, so the proxy's URL holds a credential.
        """
        listener = socket.create_server(("127.0.0.1", 0), backlog=1024)
        port: int = listener.getsockname()[1]
        self._settings = replace(self._settings, credential=os.urandom(16).hex())
        self._proxy_url = _url(self._settings.credential, port)
        self._loop, self._audit_log, self._sockets = loop, audit_log, [("authenticated", listener)]
        self._start_on_demand()
        return port

    def attach_started(
        self,
        loop: EventLoop,
        audit_log: AuditLog,
        process: control_client.ProxyProcess,
        placement: ProxyPlacement,
    ) -> None:
        """Use a proxy that is already running, as in a container. Call this after `guest_env`.

        It is listening when this returns, and its events are written here.
        """
        self._loop, self._audit_log, self._attached = loop, audit_log, True
        self._settings = replace(
            self._settings,
            placement=placement,
            upstream_ca_pem=self._settings.upstream_ca_pem + ca_bundle.system_certificates(),
        )
        self._take_over(process)
        self._call("sync")
        if self._failure:
            raise SandboxError(self._failure.reason)

    def mark(self) -> int:
        """A position in the list of refusals, to pass to `blocked`."""
        self._call("sync")
        return len(self._blocked)

    def blocked(self, since: int = 0) -> list[Blocked]:
        """All that has been refused since a mark, up to the last packet that the sandbox has sent."""
        self._call("sync")
        return merge_counts(self._blocked[since:]) + ([self._failure] if self._failure else [])

    @contextmanager
    def attribute(self, call: str) -> Iterator[None]:
        """Label network events with a tool call. Where calls overlap, the latest is used."""
        self._relabel(partial(self._calls.append, call))
        try:
            yield
        finally:
            self._relabel(partial(self._calls.remove, call))

    @contextmanager
    def open_host_endpoint(
        self, allow: Iterable[str] = (), call: str | None = None
    ) -> Iterator[HostEndpoint]:
        """Only the holder of the URL gets the extra `allow` rules. Deny rules and the system policy still hold."""
        try:
            rules = [str(parse_rule(rule)) for rule in allow]
        except ValueError as error:
            raise PolicyError(str(error)) from None
        credential, run_ca = os.urandom(16).hex(), self._ensure_ca()
        self._start()
        reply = self._call("open_host_endpoint", credential=credential, allow=rules, call=call, ca=run_ca)
        if reply is None or self._client is None:
            raise SandboxError(self._failure.reason if self._failure else "the sandbox is not running")
        try:
            yield HostEndpoint(
                _url(credential, self._client.process.host_port(reply["port"])), run_ca.certificate
            )
        finally:
            self._call("close_host_endpoint", credential=credential)

    def close(self) -> None:
        """Let the proxy write its last events, and stop it. `blocked` still works afterwards."""
        with self._lock:
            self._start_if_pending()
            self._attached = False
            self._release_sockets()
            if self._client:
                self._loop.forget(self._client.descriptor)
                self._client.close()
                self._client = None
            self._stop_netns_helper()

    def _stop_netns_helper(self) -> None:
        if self._netns:
            self._netns.close()
            self._netns = None

    def _ensure_ca(self) -> CertificateAuthority:
        with self._lock:
            if self._settings.ca is None:
                from sandbox.egress import ca

                self._settings = replace(self._settings, ca=ca.create(self._run))
            assert self._settings.ca
            return self._settings.ca

    def _start_on_demand(self) -> None:
        self._attached = True
        for _, listener in self._sockets:
            self._loop.on_readable(listener.fileno(), self._start)

    def _start_if_pending(self) -> None:
        with self._lock:
            if not self._client and readable([listener.fileno() for _, listener in self._sockets]):
                self._start()

    def _start(self) -> None:
        with self._lock:
            if self._client or self._failure or not self._attached:
                return
            sockets = [(role, listener.fileno()) for role, listener in self._sockets]
            sockets += [] if self._namespace is None else [("namespace", self._namespace)]
            self._settings = replace(
                self._settings, sockets=sockets, audit_log_path=str(self._audit_log.path)
            )
            try:
                self._take_over(control_client.start_proxy([descriptor for _, descriptor in sockets]))
            except OSError as error:
                self._on_message({"op": "failed", "error": f"it could not be started ({error.strerror})"})
                self._loop.soon(self._release_sockets)

    def _take_over(self, process: control_client.ProxyProcess) -> None:
        self._client = control_client.ControlClient(process, self._on_message)
        self._client.send(
            "settings", settings=vars(self._settings), call=self._calls[-1] if self._calls else None
        )
        self._loop.soon(self._hand_over_listeners)

    def _hand_over_listeners(self) -> None:
        """From here on only the proxy holds the listeners, so that its death refuses every client."""
        self._release_sockets()
        if client := self._client:
            self._loop.on_readable(client.descriptor, partial(self._read, client))

    def _read(self, client: control_client.ControlClient) -> None:
        client.read()
        if not client.alive:
            self._loop.forget(client.descriptor)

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
        self._start_if_pending()
        client = self._client
        return client.call(op, **fields) if client else None

    def _relabel(self, change: Callable[[], None]) -> None:
        with self._lock:
            self._start_if_pending()
            change()
            self._call("attribute", call=self._calls[-1] if self._calls else None)

    def _on_message(self, message: Message) -> None:
        client = self._client
        if message["op"] == "reply":
            self._blocked += [Blocked(*fields) for fields in message["blocked"]]
        elif message["op"] == "failed":
            reason = f"the proxy failed, and nothing gets out without it: {message['error']}"
            self._failure = Blocked(ANY_HOST, None, reason)
            say(reason)
        elif message["op"] == "question" and client and self._ask:
            target = message["host"], message["port"]
            deliver = partial(_send_answer, client, *target)
            self._loop.soon(partial(ask_user, self._ask, *target, deliver))
        elif message["op"] == "log" and client:
            try:
                self._audit_log.write(message["type"], **message["fields"])
                failure = None
            except AuditLogError as error:
                failure = str(error)
            if message["confirm"]:
                client.send("logged", error=failure)


def _send_answer(client: control_client.ControlClient, host: str, port: int, answer: str) -> None:
    client.send("answer", host=host, port=port, answer=answer)


def _url(credential: str | None, port: int) -> str:
    return f"http://sandbox:{credential}@127.0.0.1:{port}"
