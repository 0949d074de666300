"""Owns a run's proxy and its listeners. The proxy starts on the first connection or DNS query, and again if it dies."""

import hashlib
import os
import socket
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial

from sandbox.audit.writer import AuditLog, AuditLogError
from sandbox.egress import attempts, build_settings, control_client, guest_env, netns_client
from sandbox.egress.approvals import Ask, ask_user
from sandbox.egress.blocked import ANY_HOST, Blocked, merge_counts
from sandbox.egress.capture_file import CaptureFile
from sandbox.egress.channel import Message, readable
from sandbox.egress.control_client import ControlClient, ProxyProcess
from sandbox.egress.proxy_requests import ProxyRequests
from sandbox.egress.settings import CertificateAuthority, ProxyPlacement
from sandbox.filesystem.plan import MountPlan
from sandbox.policy import hostnames
from sandbox.policy.models import Policy
from sandbox.policy.rules import parse_rule
from sandbox.util import fork
from sandbox.util.errors import PolicyError, SandboxError
from sandbox.util.eventloop import EventLoop
from sandbox.util.text import say

_MAX_DEATHS_A_MINUTE = 10


@dataclass(frozen=True)
class HostEndpoint:
    """An authenticated proxy port through which host code uses the run's rules and audit log."""

    proxy_url: str
    ca_pem: str


class ProxyManager:
    """Call `attach_*` and `close` on the event loop's thread, or while it is stopped. The rest is thread-safe."""

    _loop: EventLoop
    _audit_log: AuditLog
    _requests: ProxyRequests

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
        self._client: ControlClient | None = None
        self._start_process: Callable[[], ProxyProcess] = self._start_on_host
        self._netns: netns_client.NetnsClient | None = None
        self._attached = self._has_begun = self._was_ready = self._is_awaited = False
        self._deaths: list[float] = []
        # A new proxy must be told these again.
        self._answers: list[tuple[str, int, str]] = []
        self._endpoints: dict[str, Message] = {}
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
        self._attach(loop, audit_log)
        try:
            self._namespace = os.open(f"/proc/{pid}/ns/net", os.O_RDONLY)
            if os.path.samestat(os.fstat(self._namespace), os.stat("/proc/self/ns/net")):
                raise SandboxError("the sandbox has the host's own network, so nothing was run")
            self._sockets += self.start_netns_helper().enter(self._namespace).prepare(self._settings.allow)
        except OSError as error:
            raise SandboxError(f"cannot set up the sandbox's network: {error.strerror or error}") from None
        if not self.allows_traffic:  # Otherwise the proxy will need it.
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
        self._sockets = [("authenticated", listener)]
        self._attach(loop, audit_log)
        self._start_on_demand()
        return port

    def attach_container(
        self,
        loop: EventLoop,
        audit_log: AuditLog,
        start: Callable[[], ProxyProcess],
        placement: ProxyPlacement,
    ) -> None:
        """Use a proxy that `start` runs in a container, and wait until it listens. Call this after `guest_env`."""
        self._settings, self._start_process = replace(self._settings, placement=placement), start
        self._attach(loop, audit_log)
        self._attached = True
        self._start_and_wait()

    def begin(self, warn: Callable[[str], None], capture: CaptureFile | None) -> None:
        """Call this after the `start` event, and before any command. Raises if an addon does not load."""
        self._requests.warn, self._requests.capture, self._has_begun = warn, capture, True
        for path, source in self._settings.addons:
            self._audit_log.write(
                "addon", path=path, sha256=hashlib.sha256(source.encode("latin-1")).hexdigest()
            )
        if self._settings.addons:
            self._start_and_wait()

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
        fields = {"credential": credential, "allow": rules, "call": call, "ca": run_ca}
        reply, client = self._call("open_host_endpoint", **fields), self._client
        if reply is None or client is None:
            raise SandboxError(
                self._failure.reason if self._failure else "the sandbox's proxy is not running"
            )
        self._endpoints[credential] = {"port": reply["port"], **fields}
        try:
            yield HostEndpoint(_url(credential, client.process.host_port(reply["port"])), run_ca.certificate)
        finally:
            del self._endpoints[credential]
            self._call("close_host_endpoint", credential=credential)

    def close(self) -> None:
        """Let the proxy write its last events, and stop it. `blocked` still works afterwards."""
        with self._lock:
            self._start_if_pending()
            self._attached = False
            self._release_sockets()
            self._close_client()
            self._stop_netns_helper()

    def _attach(self, loop: EventLoop, audit_log: AuditLog) -> None:
        self._loop, self._audit_log, self._requests = loop, audit_log, ProxyRequests(audit_log, self.secrets)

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

    # Starting the proxy.

    def _start_on_demand(self) -> None:
        self._attached = True
        for _, listener in self._sockets:
            self._loop.on_readable(listener.fileno(), self._start_if_pending)

    def _start_if_pending(self) -> None:
        with self._lock:
            if not self._client and any(self._is_pending(*entry) for entry in self._sockets):
                self._start()

    def _is_pending(self, role: str, listener: socket.socket) -> bool:
        """A command that polls its own server until it is up needs no proxy."""
        while role == "attempts" and readable([listener.fileno()]):
            attempt = attempts.receive(listener, socket.MSG_PEEK)
            if not attempt.is_internal and (
                not attempt.is_localhost or attempts.host_listens_on(attempt.port)
            ):
                return True
            attempts.receive(listener)
        return role != "attempts" and readable([listener.fileno()])

    def _start_and_wait(self) -> None:
        self._is_awaited = True  # A failure is raised, and not also printed.
        self._start()
        self._call("sync")
        self._is_awaited = False
        if self._failure:
            raise SandboxError(self._failure.reason)

    def _start(self) -> None:
        with self._lock:
            if self._client or self._failure or not self._attached:
                return
            try:
                process = self._start_process()
            except (OSError, SandboxError) as error:
                self._give_up(f"it could not be started ({getattr(error, 'strerror', None) or error})")
                return
            self._client = client = ControlClient(process, self._on_message)
            inherited = {"uploaded": self._requests.uploaded, "names": dict(self._requests.names)}
            settings = vars(build_settings.for_proxy(self._settings)) | inherited
            call = self._calls[-1] if self._calls else None
            client.send("settings", settings=settings, call=call, answers=self._answers)
            for fields in list(self._endpoints.values()):
                client.send("open_host_endpoint", serial=0, **fields)
            self._loop.soon(partial(self._watch, client))

    def _start_on_host(self) -> ProxyProcess:
        """The launcher keeps the listeners too, so while no proxy runs, clients wait in the kernel's queue."""
        sockets = [(role, listener.fileno()) for role, listener in self._sockets]
        if self._namespace is not None:
            sockets.append(("namespace", self._namespace))
            if self.allows_traffic:
                helper = self._netns or self.start_netns_helper().enter(self._namespace)
                sockets.append(("helper", helper.connection.fileno()))
        self._settings = replace(self._settings, sockets=sockets, audit_log_path=str(self._audit_log.path))
        return control_client.start_proxy([fd for _, fd in sockets], bool(self._settings.addons))

    def _watch(self, client: ControlClient) -> None:
        if client is self._client:
            for _, listener in self._sockets:
                self._loop.forget(listener.fileno())
            self._loop.on_readable(client.descriptor, partial(self._read, client))

    def _read(self, client: ControlClient) -> None:
        client.read()
        if not client.alive:
            self._loop.forget(client.descriptor)

    # Its end.

    def _on_death(self, error: str) -> None:
        now = time.monotonic()
        self._deaths = [*(moment for moment in self._deaths if moment > now - 60), now]
        if self._failure or not (self._was_ready and self._has_begun):
            self._give_up(error)
        elif len(self._deaths) >= _MAX_DEATHS_A_MINUTE:
            self._give_up(f"it died {_MAX_DEATHS_A_MINUTE} times in a minute; the last time, {error}")
        else:
            self._log("died", error)
            self._requests.warn(
                f"the proxy failed ({error}); its connections were cut, and nothing got out until a new one was up"
            )
            self._loop.soon(self._restart)

    def _restart(self) -> None:
        with self._lock:
            if not self._attached:
                return
            self._close_client()
            self._stop_netns_helper()  # It may owe the dead proxy a reply.
            if self._requests.capture:
                self._requests.capture.drop_unfinished()
            self._settings = replace(self._settings, restarts=self._settings.restarts + 1)
            self._start()

    def _give_up(self, error: str) -> None:
        """Close the network for the rest of the run."""
        if self._failure:
            return
        self._failure = Blocked(ANY_HOST, None, f"the proxy failed, and nothing gets out without it: {error}")
        self._log("failed", error)
        if not self._is_awaited:
            say(self._failure.reason)
        self._loop.soon(self._release_sockets)

    def _log(self, state: str, error: str | None) -> None:
        with suppress(AuditLogError):  # Then no request can be logged either, so none is allowed.
            if self._has_begun:
                self._audit_log.write("proxy", state=state, error=error)

    def _close_client(self) -> None:
        if self._client:
            self._loop.forget(self._client.descriptor)
            self._client.close()
            self._client = None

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

    # Talking to it.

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
        """Called by whichever thread reads the channel. Raises KeyError, TypeError or ValueError if it is malformed."""
        client = self._client
        assert client
        match message["op"]:
            case "reply":
                self._blocked += map(self._checked, message["blocked"])
            case "ready":
                self._was_ready = True
                if self._settings.restarts:
                    self._log("restarted", None)
            case "failed":
                self._on_death(self._requests.redact(message["error"]))
            case "question" if self._ask:
                target = hostnames.normalise(message["host"]), int(message["port"])
                self._loop.soon(partial(ask_user, self._ask, *target, partial(self._answer, *target)))
            case _:
                try:
                    self._requests.handle(message, partial(_respond, client, message.get("id")))
                except SandboxError as error:  # Traffic must not go on without its capture.
                    self._give_up(str(error))
                    client.fail(str(error))

    def _checked(self, fields: list[object]) -> Blocked:
        host, port, reason, fix, count = fields
        if not (isinstance(port, int | None) and isinstance(count, int)):
            raise TypeError
        redact = self._requests.redact
        is_safe = fix and redact(str(fix)) == fix  # A hint that would leak a secret is dropped.
        return Blocked(redact(str(host)), port, redact(str(reason)), str(fix) if is_safe else None, count)

    def _answer(self, host: str, port: int, answer: str) -> None:
        if answer != "once":
            self._answers.append((host, port, answer))
        if client := self._client:
            client.send("answer", host=host, port=port, answer=answer)


def _respond(client: ControlClient, request_id: object, result: object) -> None:
    if request_id is not None:
        client.send("result", id=request_id, result=result)


def _url(credential: str | None, port: int) -> str:
    return f"http://sandbox:{credential}@127.0.0.1:{port}"
