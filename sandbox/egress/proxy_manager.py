"""Owns a run's proxy and its listeners. The proxy starts on the first connection or DNS query."""

import hashlib
import os
import socket
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress

from sandbox.audit.writer import AuditLog
from sandbox.egress import attempts, build_settings, control_client, guest_env, netns_client, senders
from sandbox.egress.approvals import Ask
from sandbox.egress.attachment import Attachment, InContainer, InNamespace, OnHostPort
from sandbox.egress.blocked import Blocked, merge_counts, observed_notice
from sandbox.egress.capture_file import CaptureFile
from sandbox.egress.channel import readable
from sandbox.egress.control_client import ProxyProcess
from sandbox.egress.placeholders import Placeholders
from sandbox.egress.proxy_requests import ProxyRequests
from sandbox.egress.restarts import Launch, RestartingProxy
from sandbox.egress.settings import UPDATABLE, CertificateAuthority, HostEndpoint, ProxySettings
from sandbox.filesystem.plan import MountPlan
from sandbox.policy.models import Network, Policy
from sandbox.policy.rules import parse_rule
from sandbox.util import fork
from sandbox.util.errors import PolicyError, SandboxError
from sandbox.util.eventloop import EventLoop

# More than a socket holds. A flood must not keep the launcher from its other work.
_MAX_ATTEMPTS_AT_ONCE = 1000


class ProxyManager:
    """Call `attach`, `update`, `watch`, `set_ask`, `stop_until_needed` and `close` on the event loop's thread, or
    while it is stopped. The rest is thread-safe.
    """

    _loop: EventLoop
    _audit_log: AuditLog

    def __init__(
        self,
        policy: Policy,
        run: str,
        mount_plan: MountPlan,
        environ: Mapping[str, str],
        ask: Ask | None,
        *,
        is_updatable: bool = False,
        ca: CertificateAuthority | None = None,
        placeholders: Placeholders | None = None,
        scopes: Mapping[str, list[str]] | None = None,
    ) -> None:
        self._run, self._ask = run, ask
        settings = build_settings.from_policy(
            policy, mount_plan.workspace, environ, may_ask=ask is not None, placeholders=placeholders
        )
        secrets = [each._replace(scope=(scopes or {}).get(each.name, ())) for each in settings.secrets]
        self._settings = settings._replace(is_updatable=is_updatable, ca=ca, secrets=secrets)
        self.secrets = [secret.value for secret in self._settings.secrets]
        self.secrets += build_settings.upstream_passwords(self._settings)
        self._proxy_url = f"http://127.0.0.1:{netns_client.PROXY_PORT}"
        self._sockets: netns_client.Sockets = []
        self._namespace: int | None = None
        self._netns: netns_client.NetnsClient | None = None
        self._is_netns_shared = False  # With a proxy.
        self._mirror: Callable[[Iterable[int]], list[tuple[str, int]]] | None = None
        self._proxy: RestartingProxy | None = None
        self._ca_lock = threading.Lock()

    @property
    def allows_traffic(self) -> bool:
        settings = self._settings
        return bool(settings.allow or settings.publish or settings.may_ask or settings.observe)

    @property
    def is_running(self) -> bool:
        return bool(self._proxy and self._proxy.client)

    def guest_env(self, folder: str | os.PathLike[str]) -> guest_env.GuestEnv:
        """What the sandbox needs, given the folder in which it will see the files."""
        if self._settings.allow or self._settings.observe or self._ask or self._settings.is_updatable:
            self._ensure_ca()
        return guest_env.build(self._settings, self._proxy_url, os.fspath(folder))

    def start_netns_helper(self) -> netns_client.NetnsClient:
        """Start the helper that `InNamespace` needs. That takes a while, and may overlap other work."""
        self._netns = self._netns or netns_client.NetnsClient.start()
        return self._netns

    def attach(self, loop: EventLoop, audit_log: AuditLog, attachment: Attachment) -> None:
        """Give the sandbox its only way out. A proxy on the host starts on demand, and one in a container now."""
        self._loop, self._audit_log = loop, audit_log
        match attachment:
            case InNamespace(pid, mirror):
                self._mirror = mirror
                self._sockets = netns_client.publish(dict(self._settings.publish))
                in_proc = senders.ProcFinder(lambda: senders.open_proc_of(pid))
                self._use(self._launch_on_host, None if mirror else in_proc)
                self._listen_in_namespace(pid)
            case OnHostPort(listener, finder):
                self._settings = self._settings._replace(credential=os.urandom(16).hex())
                self._proxy_url = _url(self._settings.credential, listener.getsockname()[1])
                self._sockets = [("authenticated", listener)]
                self._use(self._launch_on_host, finder)
            case InContainer(start, placement, finder):
                self._settings = self._settings._replace(placement=placement)
                self._use(
                    lambda: (start(), build_settings.for_proxy(self._settings)), finder
                ).start_and_wait()
        self._start_on_demand()

    def _listen_in_namespace(self, pid: int) -> None:
        try:
            self._namespace = os.open(f"/proc/{pid}/ns/net", os.O_RDONLY)
            if os.path.samestat(os.fstat(self._namespace), os.stat("/proc/self/ns/net")):
                raise SandboxError("the sandbox has the host's own network, so nothing was run")
            self._sockets += self.start_netns_helper().enter(self._namespace).prepare(self._settings.allow)
        except OSError as error:
            raise SandboxError(f"cannot set up the sandbox's network: {error.strerror or error}") from None
        # Otherwise the proxy will need it soon. A sandbox that can be updated may well be idle for long.
        if not self.allows_traffic or self._settings.is_updatable:
            # Not at once: the helper's exit would compete for a CPU with the command's start.
            self._loop.later(0.1, self._stop_unused_netns_helper)
            self._loop.later(0.11, fork.reap_killed)

    def begin(self, warn: Callable[[str], None], capture: CaptureFile | None) -> None:
        """Call this after the `start` event, and before any command. Raises if an addon does not load."""
        assert self._proxy
        self._proxy.requests.warn, self._proxy.requests.capture, self._proxy.has_begun = warn, capture, True
        for path, source in self._settings.addons:
            self._audit_log.write(
                "addon", path=path, sha256=hashlib.sha256(source.encode("latin-1")).hexdigest()
            )
        if self._settings.addons:
            self._proxy.start_and_wait()
        if capture:
            capture.begin()

    def mark(self) -> int:
        """A position in the list of refusals, to pass to `blocked`."""
        self._call("sync")
        return self._proxy.forgotten + len(self._proxy.blocked) if self._proxy else 0

    def blocked(self, since: int = 0) -> list[Blocked]:
        """All that has been refused since a mark, up to the last packet that the sandbox has sent."""
        self._call("sync")
        if not (proxy := self._proxy):
            return []
        return [
            *merge_counts(proxy.blocked[max(0, since - proxy.forgotten) :]),
            *filter(None, [proxy.failure]),
        ]

    def notices(self) -> list[str]:
        """What only --observe has let through. It is complete after `close`."""
        observed = list(self._proxy.requests.observed) if self._proxy else []
        return [observed_notice(observed, self._run)] if observed else []

    def watch(self, variable: str, on_refusal: Callable[[Blocked, str | None], object]) -> None:
        """Report each refusal as it happens, with the value that `variable` has for its sender, if that is known."""
        assert self._proxy
        self._proxy.requests.marker_variable, self._proxy.requests.on_refusal = variable, on_refusal
        self._send(self._settings._replace(is_watched=True))

    def set_ask(self, ask: Ask | None, network: Network) -> None:
        """Begin or stop asking about unlisted hosts."""
        assert self._proxy
        self._proxy.ask = ask or self._proxy.ask  # A question may be on its way.
        self._send(build_settings.updated(self._settings, network, may_ask=ask is not None))

    def update(self, network: Network, record: Callable[[], object]) -> None:
        """Change the rules and ports, once `record` has returned. If anything raises, nothing changes."""
        proxy = self._proxy
        assert proxy
        before = after = self._settings
        wanted = build_settings.updated(before, network, may_ask=before.may_ask)
        if set(wanted.publish) - set(before.publish) and before.placement.host_loopback:
            raise PolicyError("this Docker engine cannot publish a port of a running container")
        listeners = (
            (netns_client.literal_targets(settings.allow), settings.publish) for settings in (before, wanted)
        )
        with proxy.lock:
            try:
                if next(listeners) != next(listeners):
                    proxy.start()
                    reply = proxy.call("listen", allow=wanted.allow, published=list(network.ports))
                    if error := reply.get("error") if reply else "the proxy is not running":
                        raise SandboxError(proxy.requests.redact(str(error)))
                    self._mirror_listeners(before, wanted)
                record()
                after = wanted
            finally:
                self._send(after)
                with suppress(
                    SandboxError
                ):  # What is left leads to no listener, or to one that checks the rules.
                    self._mirror_listeners(after, after)

    def update_redaction(self) -> None:
        """Call this when the audit log has more values to redact."""
        assert self._proxy
        with self._proxy.lock:
            self._proxy.call("redact", beginnings=self._audit_log.redactor.beginnings)

    def stop_until_needed(self) -> None:
        """For a sandbox with no process. The proxy stays if it has anything that the next one would lack."""
        settings, proxy = self._settings, self._proxy
        if not (proxy and proxy.client and self._sockets) or proxy.endpoints:
            return
        held = [
            listener.getsockname()[:2] for role, listener in self._sockets if role in ("direct", "published")
        ]
        needed = [
            *netns_client.literal_targets(settings.allow),
            *(("127.0.0.1", port) for port, _ in settings.publish),
        ]
        if set(needed) <= set(held) and not (
            settings.addons or settings.capture or settings.upload_limit is not None
        ):
            with proxy.lock:
                proxy.retire()
                self._stop_netns_helper()
                self._is_netns_shared = False
                self._start_on_demand()

    def _mirror_listeners(self, before: ProxySettings, wanted: ProxySettings) -> None:
        if self._mirror:
            taken = self._mirror({port for _, port in (*before.publish, *wanted.publish)})
            for address, port in set(taken).intersection(netns_client.literal_targets(wanted.allow)):
                raise netns_client.port_taken(address, port)

    def _send(self, settings: ProxySettings) -> None:
        """If the proxy dies meanwhile, its connections end with it, and the next one starts with these settings."""
        assert self._proxy
        with self._proxy.lock:
            self._proxy.forget_answers(approvals_too=not set(self._settings.allow) <= set(settings.allow))
            self._settings = settings
            changed = {name: getattr(settings, name) for name in UPDATABLE}
            self._proxy.call("update", settings=changed, secrets=build_settings.for_proxy(settings).secrets)
            for entry in [entry for entry in self._sockets if _was_shut_down(*entry)]:
                self._loop.forget(entry[1].fileno())
                self._sockets.remove(entry)
                entry[1].close()

    @contextmanager
    def attribute(self, call: str) -> Iterator[None]:
        """Label network events with a tool call. Where calls overlap, the latest is used."""
        self._relabel(lambda calls: calls.append(call))
        try:
            yield
        finally:
            self._relabel(lambda calls: calls.remove(call))

    @contextmanager
    def open_host_endpoint(
        self, allow: Iterable[str] = (), call: str | None = None
    ) -> Iterator[HostEndpoint]:
        """Only the holder of the URL gets the extra `allow` rules. Deny rules and the system policy still hold."""
        try:
            rules = [str(parse_rule(rule)) for rule in allow]
        except ValueError as error:
            raise PolicyError(str(error)) from None
        credential, run_ca, proxy = os.urandom(16).hex(), self._ensure_ca(), self._proxy
        fields: dict[str, object] = {"credential": credential, "allow": rules, "call": call, "ca": run_ca}
        fields["process"] = senders.own_process()
        if proxy:
            proxy.start()
        if not (proxy and (reply := proxy.call("open_host_endpoint", **fields)) and (client := proxy.client)):
            raise SandboxError(
                proxy.failure.reason if proxy and proxy.failure else "the sandbox is not running"
            )
        proxy.endpoints[credential] = {"port": reply["port"], **fields}
        try:
            yield HostEndpoint(_url(credential, client.process.host_port(reply["port"])), run_ca.certificate)
        finally:
            del proxy.endpoints[credential]
            proxy.call("close_host_endpoint", credential=credential)

    def close(self) -> None:
        """Let the proxy write its last events, and stop it. `blocked` still works afterwards."""
        if self._proxy:
            with self._proxy.lock:
                self._start_if_pending()
                self._release_sockets()
                self._proxy.close()
                if self._proxy.requests.senders:
                    self._proxy.requests.senders.close()
        self._stop_netns_helper()

    def _use(self, launch: Launch, finder: senders.SenderFinder | None) -> RestartingProxy:
        requests = ProxyRequests(self._audit_log, self.secrets)
        requests.senders = finder
        self._proxy = RestartingProxy(self._loop, self._audit_log, requests, self._ask, launch)
        self._proxy.on_failure = self._release_sockets
        return self._proxy

    def _stop_unused_netns_helper(self) -> None:
        assert self._proxy
        with self._proxy.lock:
            if not self._is_netns_shared:
                self._stop_netns_helper()

    def _stop_netns_helper(self) -> None:
        if self._netns:
            self._netns.close()
            self._netns = None

    def _ensure_ca(self) -> CertificateAuthority:
        with self._ca_lock:
            if self._settings.ca is None:
                from sandbox.egress import ca

                self._settings = self._settings._replace(ca=ca.create(self._run))
            assert self._settings.ca
            return self._settings.ca

    def _start_on_demand(self) -> None:
        for role, listener in self._sockets:
            if role != "diag":
                self._loop.on_readable(listener.fileno(), self._start_if_pending)

    def _start_if_pending(self) -> None:
        if proxy := self._proxy:
            with proxy.lock:
                if not proxy.client and any(_is_pending(*entry) for entry in self._sockets):
                    proxy.start()

    def _launch_on_host(self) -> tuple[ProxyProcess, ProxySettings]:
        """The launcher keeps the listeners too, so while no proxy runs, clients wait in the kernel's queue."""
        self._loop.soon(self._stop_watching)
        sockets = [(role, listener.fileno()) for role, listener in self._sockets]
        if self._namespace is not None:
            sockets.append(("namespace", self._namespace))
            if self._is_netns_shared:  # It may owe the dead proxy a reply.
                self._stop_netns_helper()
            if self.allows_traffic or self._settings.is_updatable:
                may_fork = not self._settings.is_updatable
                self._netns = helper = self._netns or netns_client.NetnsClient.start(may_fork=may_fork).enter(
                    self._namespace
                )
                sockets.append(("helper", helper.connection.fileno()))
                self._is_netns_shared = True
        settings = self._settings._replace(sockets=sockets, audit_log_path=str(self._audit_log.path))
        settings = settings._replace(redacted_beginnings=self._audit_log.redactor.beginnings)
        process = control_client.start_proxy([fd for _, fd in sockets], bool(settings.addons))
        return process, build_settings.for_proxy(settings)

    def _stop_watching(self) -> None:
        for _, listener in self._sockets:
            self._loop.forget(listener.fileno())

    def _release_sockets(self) -> None:
        """From here on, a client is refused at once unless a proxy is running."""
        assert self._proxy
        with self._proxy.lock:
            self._stop_watching()
            sockets, self._sockets = self._sockets, []
            for _, listener in sockets:
                listener.close()
            if self._namespace is not None:
                os.close(self._namespace)
                self._namespace = None

    def _call(self, op: str, /, **fields: object) -> None:
        self._start_if_pending()
        if self._proxy:
            self._proxy.call(op, **fields)

    def _relabel(self, change: Callable[[list[str]], None]) -> None:
        assert self._proxy
        with self._proxy.lock:
            self._start_if_pending()
            change(self._proxy.calls)
            self._proxy.call("attribute", call=self._proxy.current_call)


def _is_pending(role: str, listener: socket.socket) -> bool:
    """Whether something waits for the proxy. A command that polls its own server until it is up needs none."""
    if role != "attempts":
        return role != "diag" and readable([listener.fileno()])
    for _ in range(_MAX_ATTEMPTS_AT_ONCE):
        if not readable([listener.fileno()]):
            break
        attempt = attempts.receive(listener, socket.MSG_PEEK)
        if not attempt.is_internal and (not attempt.is_localhost or attempts.host_listens_on(attempt.port)):
            return True
        attempts.receive(listener)
    return False


def _was_shut_down(role: str, listener: socket.socket) -> bool:
    """The proxy does that to a listener that an update has taken away."""
    return role in ("direct", "published") and not listener.getsockopt(
        socket.SOL_SOCKET, socket.SO_ACCEPTCONN
    )


def _url(credential: str | None, port: int) -> str:
    return f"http://sandbox:{credential}@127.0.0.1:{port}"
