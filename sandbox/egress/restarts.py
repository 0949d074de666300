"""Keeps a run's proxy going: starts it, takes its messages, and starts another if it dies."""

import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from sandbox.audit.writer import AuditLog
from sandbox.egress.approvals import Ask, ask_user
from sandbox.egress.blocked import ANY_HOST, Blocked
from sandbox.egress.channel import Message
from sandbox.egress.control_client import ControlClient, ProxyProcess
from sandbox.egress.proxy_requests import ProxyRequests
from sandbox.egress.settings import ProxySettings
from sandbox.policy import hostnames
from sandbox.util.errors import AuditLogError, SandboxError
from sandbox.util.eventloop import EventLoop
from sandbox.util.text import say

Launch = Callable[[], tuple[ProxyProcess, ProxySettings]]
_MAX_DEATHS_A_MINUTE = 10
_MAX_UNCONFIRMED = 1000
_MAX_BLOCKED = 10_000  # A named sandbox may run for weeks.


class RestartingProxy:
    """Call `close` on the event loop's thread, or while it is stopped. The rest is thread-safe."""

    def __init__(
        self, loop: EventLoop, audit_log: AuditLog, requests: ProxyRequests, ask: Ask | None, launch: Launch
    ) -> None:
        self.requests, self.lock = requests, threading.RLock()
        self.client: ControlClient | None = None
        self.blocked: list[Blocked] = []
        self.forgotten = 0  # How many have been dropped from the start of that list.
        self.failure: Blocked | None = None  # Why the network is closed for the rest of the run.
        self.on_failure: Callable[[], object] = lambda: None
        self.has_begun = False  # Whether the audit log has its `start` event.
        # A new proxy must be told these again.
        self.calls: list[str] = []
        self.endpoints: dict[str, Message] = {}
        self._answers: list[tuple[str, int, str]] = []
        self._loop, self._audit_log, self.ask, self._launch = loop, audit_log, ask, launch
        self._was_ready = self._is_awaited = self._is_closed = self._has_died = False
        self._unconfirmed: deque[Blocked] = deque(maxlen=_MAX_UNCONFIRMED)  # Refusals since the last reply.
        self._restarts = 0
        self._cause = ""
        self._deaths: list[float] = []

    def start(self) -> None:
        """Unless it is running, or has failed for good."""
        with self.lock:
            if self.client or self.failure or self._is_closed:
                return
            try:
                process, settings = self._launch()
            except (OSError, SandboxError) as error:
                self._give_up(f"it could not be started ({getattr(error, 'strerror', None) or error})")
                return
            self.client = client = ControlClient(process, self._on_message)
            inherited = {
                "restarts": self._restarts,
                "uploaded": self.requests.uploaded,
                "names": dict(self.requests.names),
            }
            client.send(
                "settings",
                settings=settings._asdict() | inherited,
                call=self.current_call,
                answers=self._answers,
            )
            for fields in list(self.endpoints.values()):
                client.send("open_host_endpoint", serial=0, **fields)
            self._loop.soon(partial(self._watch, client))

    def start_and_wait(self) -> None:
        """Raises SandboxError if it does not get ready."""
        self._is_awaited = True
        self.start()
        self.call("sync")
        self._is_awaited = False
        if self.failure:
            raise SandboxError(f"nothing was run, as the proxy did not start: {self._cause}")

    @property
    def current_call(self) -> str | None:
        return self.calls[-1] if self.calls else None

    def call(self, op: str, /, **fields: object) -> Message | None:
        """Returns None if no proxy is running."""
        client = self.client
        return client.call(op, **fields) if client else None

    def retire(self) -> None:
        """End it in good order. `start` starts another."""
        self._close_client()
        self._restarts += 1

    def forget_answers(self, *, approvals_too: bool) -> None:
        self._answers = [entry for entry in self._answers if entry[2] != "no" and not approvals_too]

    def close(self) -> None:
        with self.lock:
            self._is_closed = True
            self._close_client()

    def _watch(self, client: ControlClient) -> None:
        def read() -> None:
            client.read()
            if not client.alive:
                self._loop.forget(client.descriptor)

        if client is self.client:
            self._loop.on_readable(client.descriptor, read)

    def _on_message(self, message: Message) -> None:
        """Called by whichever thread reads the channel. Raises KeyError, TypeError or ValueError if it is malformed."""
        client = self.client
        assert client
        match message["op"]:
            case "reply":
                self.blocked += map(self.requests.checked_refusal, message["blocked"])
                self._unconfirmed.clear()
                if len(self.blocked) > 2 * _MAX_BLOCKED:
                    self.blocked, self.forgotten = self.blocked[_MAX_BLOCKED:], self.forgotten + _MAX_BLOCKED
            case "refused":
                self._unconfirmed.append(self.requests.checked_refusal(message["fields"]))
            case "ready":
                self._was_ready = True
                if self._has_died:
                    self._has_died = False
                    self._log("restarted", None)
            case "failed":
                self._on_death(self.requests.redact(message["error"]))
            case "question" if self.ask:
                target = hostnames.normalise(message["host"]), int(message["port"])
                self._loop.soon(partial(ask_user, self.ask, *target, partial(self._answer, *target)))
            case _:
                try:
                    self.requests.handle(message, partial(_respond, client, message.get("id")))
                except SandboxError as error:  # Traffic must not go on without its capture.
                    self._give_up(str(error))
                    client.fail(str(error))

    def _answer(self, host: str, port: int, answer: str) -> None:
        if answer != "once":
            self._answers.append((host, port, answer))
        if client := self.client:
            client.send("answer", host=host, port=port, answer=answer)

    def _on_death(self, error: str) -> None:
        self.blocked += self._unconfirmed
        self._unconfirmed.clear()
        now = time.monotonic()
        self._deaths = [*(moment for moment in self._deaths if moment > now - 60), now]
        if self.failure or not (self._was_ready and self.has_begun):
            self._give_up(error)
        elif len(self._deaths) >= _MAX_DEATHS_A_MINUTE:
            self._give_up(f"it died {_MAX_DEATHS_A_MINUTE} times in a minute; the last time, {error}")
        else:
            self._log("died", error)
            self.requests.warn(
                f"the proxy failed ({error}); its connections were cut, and nothing got out until a new one was up"
            )
            self._loop.soon(self._restart)

    def _restart(self) -> None:
        with self.lock:
            self._close_client()
            if self.requests.capture:
                self.requests.capture.drop_unfinished()
            self._restarts, self._has_died = self._restarts + 1, True
            self.start()

    def _give_up(self, error: str) -> None:
        if not self.failure:
            self._cause = error
            self.failure = Blocked(
                ANY_HOST, None, f"the proxy failed, and nothing gets out without it: {error}"
            )
            self._log("failed", error)
            if not self._is_awaited:
                say(self.failure.reason)
            self._loop.soon(self.on_failure)

    def _log(self, state: str, error: str | None) -> None:
        with suppress(AuditLogError):  # Then no request can be logged either, so none is allowed.
            if self.has_begun:
                self._audit_log.write("proxy", state=state, error=error)

    def _close_client(self) -> None:
        if self.client:
            self._loop.forget(self.client.descriptor)
            self.client.close()
            self.client = None


def _respond(client: ControlClient, request_id: object, result: object) -> None:
    if request_id is not None:
        client.send("result", id=request_id, result=result)
