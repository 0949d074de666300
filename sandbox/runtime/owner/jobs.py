"""The commands of one sandbox: starts them, tells each of its own refusals, and reports their ends."""

import os
import signal
import stat
import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict
from functools import partial
from itertools import count

from sandbox.backends.base import JOB_VARIABLE
from sandbox.egress import blocked
from sandbox.egress.blocked import Blocked
from sandbox.filesystem.mounts import Mount
from sandbox.runtime import protocol
from sandbox.runtime.owner.job import Job, JobRequest, Reader
from sandbox.runtime.owner.peers import Peer
from sandbox.runtime.owner.upkeep import Upkeep
from sandbox.runtime.protocol import Message
from sandbox.runtime.session import Session
from sandbox.util.errors import PolicyError, SandboxError
from sandbox.util.eventloop import EventLoop

_MAX_ENDED = 16  # Of the jobs that one can attach to, this many are kept after their end.


class JobTable:
    """Use it in the event loop's thread. `take_warnings` returns those that no user has been shown."""

    def __init__(self, loop: EventLoop, session: Session, take_warnings: Callable[[], list[str]]) -> None:
        self.running: dict[int, Job] = {}
        self.starting = 0
        self.is_stopping = self.is_frozen = False
        self._loop, self._session, self._take_warnings = loop, session, take_warnings
        self._ended: dict[int, Job] = {}
        self._draining: list[Job] = []  # Their background processes may still write to their output.
        self._numbers = count(1)
        self._upkeep = Upkeep(loop, session) if session.run_config.name else None
        if self._upkeep:
            session.proxy.watch(JOB_VARIABLE, self._on_refusal)

    def start(self, request: JobRequest, starter: Reader) -> None:
        session, peer = self._session, starter[0]
        descriptor = peer.descriptors.popleft() if request.stdin == "descriptor" else None
        try:
            # Through /proc/self/fd, a command could reopen a regular file in any mode.
            if descriptor is not None and not stat.S_ISFIFO(os.fstat(descriptor).st_mode):
                raise PolicyError("only a pipe can be passed to a command")
            timeouts = (request.timeout, session.policy.limits.timeout)
            timeout = min((float(seconds) for seconds in timeouts if seconds is not None), default=None)
            if self._upkeep and not self.is_stopping:
                self._upkeep.before_command()
            if self.is_stopping or session.failure:
                raise SandboxError(session.failure or "this sandbox is closed")
            if request.user:
                session.check_user(request.user)
            if request.logged:
                session.log_command(request.argv, request.user)
            marker = os.urandom(8).hex() if self._upkeep else ""
            job = Job(self._loop, next(self._numbers), request, starter, marker)
            job.blocked_mark = session.proxy.mark()
        except BaseException:
            if descriptor is not None:
                os.close(descriptor)
            self._after_command()
            raise

        def launch() -> Callable[[], None]:
            try:
                job.launch(session.instance, descriptor)
            except Exception as error:
                return partial(self._not_started, starter, error)
            return partial(self._started, job, timeout)

        self.starting += 1
        if session.capabilities.quick_spawn:
            launch()()
        else:
            threading.Thread(target=lambda: self._loop.soon(launch()), daemon=True).start()

    def attach(self, number: int | None, reader: Reader) -> None:
        """With no number: to the latest lasting job that is running, or else the latest that has ended."""
        lasting = self._ended | {n: job for n, job in self.running.items() if job.request.lasting}
        if not (job := lasting.get(next(reversed(lasting), 0) if number is None else number)):
            lines = [f"\n{n}: {' '.join(job.request.argv):.100}" for n, job in sorted(lasting.items())]
            raise SandboxError(
                f"there is no detached job {number}; these are:{''.join(lines)}"
                if lines
                else "this sandbox has no detached job"
            )
        self._introduce(job, reader)
        job.add_reader(reader)

    def pump(self) -> None:
        for job in self.running.values():
            job.pump()

    def forget(self, peer: Peer) -> None:
        """A command ends with its client, unless it is a lasting one."""
        for job in self.running.values():
            job.remove_readers(peer)
            if job.starter[0] is peer and not job.request.lasting:
                job.handle.kill()

    def ask_to_end(self) -> None:
        has_reached_all = self.is_empty() or self._session.instance.terminate_processes()
        for job in self.running.values():
            if not has_reached_all:
                job.handle.signal(signal.SIGTERM, group=True)
            if job.request.for_user and job.request.has_terminal:  # An interactive shell ignores SIGTERM.
                job.handle.signal(signal.SIGHUP, group=True)

    def is_empty(self) -> bool:
        """Whether it is certain that no process is left."""
        return not (self.running or self.starting) and self._session.instance.is_empty()

    @property
    def restrictions(self) -> list[Mount]:
        return [
            *self._session.mount_plan.mounts.restrictions(),
            *(self._upkeep.added if self._upkeep else ()),
        ]

    def abandon(self) -> None:
        """After the sandbox has closed. A command that was still running counts as killed."""
        for job in list(self.running.values()):
            self._end(job, -9)
        for job in self._draining:
            job.release()

    def _introduce(self, job: Job, reader: Reader) -> None:
        reader[0].send(
            {"op": "started", "id": reader[1], "job": job.number, "terminal": job.request.has_terminal}
        )

    def _not_started(self, starter: Reader, error: Exception) -> None:
        self.starting -= 1
        cause = SandboxError(failure) if (failure := self._session.failure) else error
        starter[0].send(protocol.error_message(starter[1], cause))
        self._after_command()

    def _started(self, job: Job, timeout: float | None) -> None:
        self.starting -= 1
        self.running[job.number] = job
        self._introduce(job, job.starter)
        job.add_reader(job.starter)
        job.begin(timeout, partial(self._on_event, job))
        if not job.starter[0].is_open:
            self.forget(job.starter[0])

    def _on_event(self, job: Job) -> None:
        if (code := job.handle.poll()) is not None:
            self._end(job, code)
        elif job.handle.stopped:
            job.handle.stopped = False
            if not self.is_frozen:
                job.tell_readers({"op": "stopped"})

    def _end(self, job: Job, code: int) -> None:
        session, refused = self._session, list[Message]()
        job.end(code)
        with suppress(SandboxError):  # This also brings in the notices of its last refusals.
            refused = list(map(asdict, session.proxy.blocked(job.blocked_mark)))
        del self.running[job.number]
        self._draining = [each for each in (*self._draining, job) if not each.is_released]
        limits_met = [] if self.is_stopping else session.check_limits()
        self._after_command()
        is_shown = job.request.for_user and job.has_readers and not self.is_stopping
        warnings = self._take_warnings() if is_shown else []
        job.report(
            blocked=refused,
            warnings=warnings,
            limits_met=limits_met,
            failure=session.failure,
            stopped=self.is_stopping,
        )
        if job.request.lasting:
            self._ended[job.number] = job
            if len(self._ended) > _MAX_ENDED:
                del self._ended[next(iter(self._ended))]

    def _after_command(self) -> None:
        if self._upkeep and not (self.is_stopping or self._session.failure):
            self._upkeep.after_command(is_last=not (self.running or self.starting))

    def _on_refusal(self, refusal: Blocked, marker: str | None) -> None:
        """If there is no telling whose it was, each is told."""
        [text] = blocked.summary([refusal], self._session.run_config.name)
        for job in self._watched():
            if marker in (None, job.marker):
                job.notify(text)

    def _watched(self) -> list[Job]:
        return [job for job in self.running.values() if job.request.for_user or job.request.lasting]
