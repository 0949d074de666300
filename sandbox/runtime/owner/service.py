"""Runs a session, and answers its clients' requests. Each `op_` method handles the message of that name."""

import inspect
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from dataclasses import asdict, replace
from itertools import count
from typing import Any

from sandbox.backends import registry
from sandbox.discovery import known_credentials
from sandbox.egress import blocked
from sandbox.egress.approvals import Answer
from sandbox.filesystem import environment, scratch
from sandbox.filesystem.kept_home import KeptHome
from sandbox.policy.layers import extended
from sandbox.policy.models import Policy
from sandbox.policy.system_policy import CeilingError, SystemPolicy
from sandbox.policy.updates import KEYS, Update
from sandbox.runtime import hints, protocol
from sandbox.runtime.owner.job import Job, JobRequest
from sandbox.runtime.owner.jobs import JobTable
from sandbox.runtime.owner.model_calls import ModelCalls
from sandbox.runtime.owner.peers import Peer
from sandbox.runtime.protocol import Message
from sandbox.runtime.run_config import RunConfig
from sandbox.runtime.session import Session
from sandbox.util.errors import AuditLogError, PolicyError, SandboxError
from sandbox.util.eventloop import EventLoop
from sandbox.util.version import VERSION

_CLIENT_EVENTS = ("model", "tool", "permission", "tool_result", "ceiling")
_STOP_GRACE_SECONDS = 2
_LATER = object()  # From an `op_` method whose replies come later.


class Owner:
    """The constructor starts nothing. Call all else in one thread, which must outlive the sandbox."""

    jobs: JobTable
    _model_calls: ModelCalls
    _thaw: Callable[[], None]

    def __init__(self, loop: EventLoop, run_config: RunConfig, own_home: KeptHome | None = None) -> None:
        self.session = Session(replace(run_config, ask=self._ask if run_config.ask else None), own_home)
        self.peers: list[Peer] = []
        self.requested = run_config.policy  # With its updates, and without the system policy.
        self.fixed_denials: tuple[str, ...] = ()
        self.on_update: Callable[[Policy], object] = lambda _: None
        self.asks_by_default = False  # Whether the terminals that join should answer questions about hosts.
        self._loop, self._is_over = loop, False
        self._outcome: Message = {}  # Fields for the audit log's `end` event.
        self._askers: list[Peer] = []
        self._questions: dict[int, tuple[Peer, Callable[[Answer], None]]] = {}
        self._question_ids = count()
        self._freezes = 0
        self._after_thaw: list[tuple[Peer, Message]] = []

    def open(self, lock: int | None = None) -> None:
        self.session.open(self._loop, lock=lock)
        self._model_calls = ModelCalls(self.session.run_log.audit_log)
        try:
            self.jobs = JobTable(self._loop, self.session, self.take_warnings)
        except BaseException as error:
            self.session.close(error=str(error))
            raise
        self.session.on_failure = self.stop
        if self.session.failure:
            self.stop()

    def greeting(self) -> Message:
        session, plan = self.session, self.session.mount_plan
        return {
            "op": "hello",
            "v": protocol.VERSION,
            "release": VERSION,
            "run": session.run,
            "name": session.run_config.name,
            "backend": session.backend,
            "host_tools": session.capabilities.host_tools,
            "mounts": session.capabilities.mounts,
            "image": vars(image) if (image := session.instance.image) else None,
            "workspace": str(session.workspace),
            "workspace_at": plan.workspace_at,
            "cwd": str(session.cwd),
            "home": plan.home,
            "home_on_host": plan.kept_home.files
            if plan.kept_home
            else scratch.host_folder(session.run, plan.home),
            "writable": list(plan.taint.current),
            "review": bool(session.staged),
            "sandbox_pid": session.instance.pid,
            "timeout": session.policy.limits.timeout,
            "secrets": list(session.policy.secrets),
            "asks": self.asks_by_default,
        }

    def serve(self) -> Message:
        """Run until stopped, and close the sandbox. Returns the `closed` message, which `leave` sends."""
        session, jobs = self.session, self.jobs
        try:
            self._loop.run_until(lambda: self._is_over and not jobs.starting)
        except Exception as error:  # Fail closed: without the event loop, nothing monitors the mounts.
            session.failure = f"the run was stopped by an internal error: {error!r}"
            jobs.is_stopping = True
        self._model_calls.abandon("the run ended")
        had_failed = bool(session.failure)
        try:
            session.close(**self._outcome)
        except Exception as error:
            session.warn(protocol.error_message(None, error)["text"])
        if session.failure and not had_failed:  # No command is left to raise it.
            session.warn(session.failure)
        jobs.abandon()
        return {
            "op": "closed",
            "failure": session.failure,
            "notices": session.notices,
            "warnings": self.take_warnings(),
            "blocked": list(map(asdict, session.blocked)),
        }

    def leave(self, closed: Message) -> None:
        for peer in self.peers:
            peer.send(closed)
            peer.close()

    def stop(self, *, gently: bool = False) -> None:
        """With `gently`, every process gets SIGTERM, and a moment to end by itself."""
        was_stopping, self.jobs.is_stopping = self.jobs.is_stopping, True
        if not gently:
            self._is_over = True
        elif not was_stopping:
            self.jobs.ask_to_end()
            self._stop_when_empty(time.monotonic() + _STOP_GRACE_SECONDS)

    def _stop_when_empty(self, deadline: float) -> None:
        if self.jobs.is_empty() or time.monotonic() > deadline:
            self.stop()
        else:
            self._loop.later(0.02, lambda: self._stop_when_empty(deadline))

    def take_warnings(self) -> list[str]:
        """Each is given once, and again only if it happens again."""
        warnings = self.session.warnings.copy()
        self.session.warnings.clear()
        return warnings

    def handle(self, peer: Peer, message: Message) -> None:
        """A request that fails, whatever the cause, gets an error and leaves the sandbox running."""
        fields = dict(message)
        op, request_id = fields.pop("op", None), fields.pop("id", None)
        try:
            try:
                result = getattr(self, f"op_{op}")(peer, request_id, **fields)
            except (AttributeError, TypeError):
                self._check_known(op, fields)
                raise
        except Exception as error:
            if isinstance(error, CeilingError):  # Such as an update.
                with suppress(AuditLogError):
                    self.session.run_log.audit_log.write("ceiling", reason=error.reason)
                self.session.run_log.checkpoint()
            peer.send(protocol.error_message(request_id, error))
        else:
            if request_id is not None and result is not _LATER:
                peer.send({"op": "reply", "id": request_id, "result": result})

    def forget(self, peer: Peer) -> None:
        """The client has left."""
        self.peers.remove(peer)
        self.jobs.forget(peer)
        self._model_calls.abandon("the client left", peer)
        for request_id in list(peer.leases):
            self.op_release(peer, None, request_id)
        for number in [number for number, (asked, _) in self._questions.items() if asked is peer]:
            self.op_answer(peer, None, number, "no")
        if peer in self._askers:
            self._askers.remove(peer)
            if not self._askers:
                self.session.proxy.set_ask(None, self.session.policy.network)

    def _check_known(self, op: object, fields: Message) -> None:
        try:
            method = JobRequest if op == "spawn" else getattr(self, f"op_{op}")
            inspect.signature(method).bind(*([] if op == "spawn" else [None, None]), **fields)
        except (AttributeError, TypeError):
            name = self.session.run_config.name
            raise SandboxError(
                f"sandbox {name} was started by release {VERSION}, which cannot do this\n"
                f"restart it: sandbox stop {name} && sandbox up {name}"
            ) from None

    # Commands.

    def op_spawn(self, peer: Peer, request_id: int, **fields: Any) -> object:
        if self._freezes:
            self._after_thaw.append((peer, {"op": "spawn", "id": request_id, **fields}))
        else:
            request = JobRequest(**fields)
            self.session.redact(known_credentials.of_variables(request.env.items()))
            self.jobs.start(request, (peer, request_id))
        return _LATER

    def op_attach(self, peer: Peer, request_id: int, job: int | None) -> object:
        self.jobs.attach(job, (peer, request_id))
        return _LATER

    def op_write(self, peer: Peer, request_id: int, job: int, data: bytes = b"") -> object:
        def reply(is_written: bool) -> None:
            error = protocol.error_message(request_id, BrokenPipeError("the command's stdin is closed"))
            peer.send({"op": "reply", "id": request_id, "result": None} if is_written else error)

        running = self.jobs.running.get(job)
        running.write(data, reply) if running else reply(False)
        return _LATER

    def op_close_stdin(self, peer: Peer, _: object, job: int) -> None:
        for running in self._running(job):
            running.write(None, bool)

    def op_close_output(self, peer: Peer, _: object, job: int, stream: int) -> None:
        for running in self._running(job):
            running.close_output(stream)

    def op_signal(self, peer: Peer, _: object, job: int, number: int, group: bool = False) -> None:
        for running in self._running(job):
            running.handle.signal(number, group=group)

    def op_kill(self, peer: Peer, _: object, job: int) -> None:
        for running in self._running(job):
            running.handle.kill()

    def op_resize(self, peer: Peer, _: object, job: int, rows: int, columns: int) -> None:
        for running in self._running(job):
            running.resize(rows, columns)

    def _running(self, job: int) -> list[Job]:
        return [self.jobs.running[job]] if job in self.jobs.running else []

    # The policy.

    def op_policy(self, peer: Peer, _: object) -> Message:
        return {
            "requested": self.requested.model_dump(mode="json", exclude_unset=True),
            "effective": self.session.policy.model_dump(mode="json", exclude_unset=True),
        }

    def op_update(self, peer: Peer, _: object, **fields: Any) -> list[str]:
        """Returns warnings. The change is on record, and saved, before it takes effect."""
        session, update = self.session, Update(**fields)
        requested, policy = (
            update.applied_to(each, session.workspace, self.fixed_denials)
            for each in (self.requested, session.policy)
        )
        imposed = SystemPolicy.load().value("network", "deny") or ()  # It may have gained some.
        policy = extended(policy, {"network": {"deny": imposed}})
        registry.load(session.backend).check(policy)
        if policy.network.ports != session.policy.network.ports and not session.capabilities.own_network:
            raise PolicyError(f"{session.backend} cannot change the published ports of a running sandbox")

        def record() -> None:
            changed = {key: list(map(str, items)) for key, items in vars(update).items()}
            network = policy.network.model_dump(include={*KEYS})
            session.run_log.audit_log.write("policy", **changed, network=network)
            self.on_update(requested)

        session.proxy.update(policy.network, record)
        self.requested, session.policy = requested, policy
        session.run_log.checkpoint()
        return list(update.warnings(policy, session.run_config.name))

    def op_ask(self, peer: Peer, _: object) -> None:
        """From now on this client is asked about unlisted hosts, unless a later one has offered to be."""
        if not (self._askers or self.session.run_config.ask):
            self.session.proxy.set_ask(self._ask, self.session.policy.network)
        self._askers = [*(other for other in self._askers if other is not peer), peer]

    def op_answer(self, peer: Peer, _: object, question: int, answer: Answer) -> None:
        if found := self._questions.pop(question, None):
            found[1](answer)

    def _ask(self, host: str, port: int, reply: Callable[[Answer], None]) -> None:
        if not self._askers:
            reply("no")
            return
        self._questions[number := next(self._question_ids)] = self._askers[-1], reply
        self._askers[-1].send({"op": "question", "question": number, "host": host, "port": port})

    # What the agent and `cp` need besides.

    def op_mark(self, peer: Peer, _: object) -> None:
        peer.blocked_mark = self.session.proxy.mark()

    def op_blocked(self, peer: Peer, _: object) -> list[Message]:
        return list(map(asdict, self.session.proxy.blocked(peer.blocked_mark)))

    def op_hints(
        self, peer: Peer, _: object, stderr: str, cwd: str, argv: list[str], status: int
    ) -> list[str]:
        name = self.session.run_config.name
        return [
            blocked.hint_for(hint, name)
            for hint in hints.for_failure(self.session, stderr, cwd, argv, status)
        ]

    def op_guest_path(self, peer: Peer, _: object, path: str) -> str:
        return self.session.instance.to_guest_path(path)

    def op_restrictions(self, peer: Peer, _: object) -> Message:
        """Where commands see something else than the host's file, and what they cannot write."""
        mounts = [mount for mount in self.jobs.restrictions if mount.role != "anti-rename"]
        return {
            "masked": [mount.path for mount in mounts if mount.access != "read"],
            "read_only": [mount.path for mount in mounts if mount.access == "read"],
            "git_configs": list(self.session.mount_plan.git_configs),
        }

    def op_log(self, peer: Peer, _: object, type: str, fields: Message) -> None:
        if type not in _CLIENT_EVENTS:
            raise PolicyError(f"only the sandbox itself writes {type} events")
        self.session.run_log.audit_log.write(type, **fields)

    def op_redact(self, peer: Peer, _: object, secret: str) -> None:
        self.session.redact([secret])

    def op_model_call(self, peer: Peer, _: object, fields: Message, size: int) -> int:
        return self._model_calls.begin(peer, fields, size)

    def op_model_outcome(self, peer: Peer, _: object, call: int, fields: Message) -> None:
        self._model_calls.end(call, fields)

    def op_has_variable(self, peer: Peer, _: object, names: list[str], values: list[str]) -> bool:
        policy = self.session.policy
        given = environment.requested_variables(policy.env, self.session.run_config.environ)
        passed = ((name, text) for name, text in given.items() if name not in policy.secrets)
        return any(name in names or any(value in text for value in values) for name, text in passed)

    def op_outcome(self, peer: Peer, _: object, fields: Message) -> None:
        self._outcome = fields

    def op_stop(self, peer: Peer, _: object, gently: bool = False) -> None:
        self.stop(gently=gently)

    # Each of these holds until a `release` with its request's id.

    def op_attribute(self, peer: Peer, request_id: int, call: str) -> None:
        _hold(peer, request_id, self.session.proxy.attribute(call))

    def op_host_endpoint(self, peer: Peer, request_id: int, allow: list[str], call: str | None) -> list[str]:
        return list(_hold(peer, request_id, self.session.proxy.open_host_endpoint(allow, call)))

    def op_freeze(self, peer: Peer, request_id: int) -> None:
        _hold(peer, request_id, self._frozen())

    def op_release(self, peer: Peer, _: object, request: int) -> None:
        if lease := peer.leases.pop(request, None):
            lease.close()

    @contextmanager
    def _frozen(self) -> Iterator[None]:
        if not self._freezes:
            self._thaw = (lambda: None) if self.jobs.is_empty() else self.session.instance.freeze()
        self._freezes, self.jobs.is_frozen = self._freezes + 1, True
        try:
            self.session.instance.reclaim_files()  # A fork's copy would leave out what it cannot read.
            yield
        finally:
            self._freezes -= 1
            if not self._freezes:
                self._thaw()
                self.jobs.is_frozen = False
                waiting, self._after_thaw = self._after_thaw, []
                for peer, message in waiting:
                    if peer.is_open:
                        self.handle(peer, message)


def _hold[T](peer: Peer, request_id: int, context: AbstractContextManager[T]) -> T:
    lease = ExitStack()
    value = lease.enter_context(context)
    peer.leases[request_id] = lease
    return value
