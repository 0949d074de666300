"""The launcher's side of a trace: starts the tracer, writes its events to the record, and ends the run if it fails."""

import errno
import json
import os
import pickle
import signal
import socket
import sys
import threading
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Any

from sandbox.backends.base import Monitor, RunContext
from sandbox.backends.bubblewrap.trace import calls, tracer
from sandbox.filesystem import explain, refusals
from sandbox.filesystem.changed_files import valid_unicode
from sandbox.filesystem.mounts import Mount
from sandbox.filesystem.plan import MountPlan
from sandbox.util import fork
from sandbox.util.errors import SandboxError
from sandbox.util.imports import python_arguments
from sandbox.util.processes import PidFd

_TIMEOUT_SECONDS = 30
_CAUSES = {
    errno.EINVAL: "it needs Linux 5.19 or later",
    errno.EBUSY: "this host already has a seccomp listener on every process, and there can be only one",
}


def listener_from(ready: bytes, descriptor: bytes | None) -> int:
    """The supervisor's first message has the listener, or else the number of an error."""
    if not descriptor:
        raise _setup_error(_CAUSES.get(ready[0]) or f"seccomp failed: {os.strerror(ready[0])}")
    return int.from_bytes(descriptor[:4], sys.byteorder)


def _setup_error(cause: str) -> SandboxError:
    return SandboxError(f"--trace cannot be set up, so nothing was run: {cause}")


class TraceClient:
    """A thread reads the events, since the sandbox waits for that, and the event loop may wait for the sandbox.

    The caller keeps `listener` open until the sandbox has ended. If the tracer dies, calls then wait to be killed,
    where they would otherwise fail with ENOSYS, and a process could install a listener of its own.
    """

    def __init__(
        self,
        listener: int,
        init: PidFd,
        mount_plan: MountPlan,
        context: RunContext,
        *,
        has_image: bool = False,
    ) -> None:
        self.refused = 0
        self._mount_plan = mount_plan._replace(mounts=mount_plan.mounts.copy())
        self._context, self._init = context, init
        copies = set(mount_plan.user_settings(host_tools=not has_image).copies)
        moved = (mount_plan.workspace, mount_plan.workspace_at) if mount_plan.workspace_at else None
        judge = refusals.Refusals(
            f"/proc/{init.pid}/root", self._mount_plan.mounts, mount_plan.home, copies, moved, has_image
        )
        self._channel, tracer_end = socket.socketpair()
        with tracer_end:
            keep = tracer_end.fileno(), listener
            arguments = python_arguments(f"import {tracer.__name__} as t; t.main{keep}")
            self._end_tracer = fork.start(lambda: tracer.main(*keep), arguments, keep)
        self._lines = self._channel.makefile("rb")
        self._channel.settimeout(_TIMEOUT_SECONDS)
        try:
            self._send(tracer.Setup(init.pid, calls.table(), judge))
            first = self._lines.readline()
        except OSError:
            first = b""
        self._channel.settimeout(None)
        if first != b"\n":
            self._release()
            raise _setup_error(json.loads(first)["error"] if first else "the tracer did not start")
        self._reader = threading.Thread(target=self._read, daemon=True)
        self._reader.start()

    def add(self, mounts: Sequence[Mount]) -> None:
        """Restrictions that were not in the plan."""
        for mount in mounts:
            self._mount_plan.mounts.add(mount)
        with suppress(OSError):  # The reader reports that.
            self._send(mounts)

    def close(self) -> None:
        """Every process of the sandbox must be dead. Waits for the last events."""
        with suppress(OSError):
            self._channel.shutdown(socket.SHUT_WR)
        self._reader.join(_TIMEOUT_SECONDS)
        if self._reader.is_alive():
            self._channel.shutdown(socket.SHUT_RD)
            self._reader.join()
        self._release()

    def _release(self) -> None:
        self._end_tracer()
        self._lines.close()
        self._channel.close()

    def _send(self, message: object) -> None:
        data = pickle.dumps(message)
        self._channel.sendall(tracer.LENGTH.pack(len(data)) + data)

    def _read(self) -> None:
        failure = "the tracer died"
        try:
            for line in self._lines:
                if line == b"\n":
                    return
                if "error" in (event := json.loads(line)):
                    failure = f"the tracer failed: {event['error']}"
                    break
                self._record(event)
        except Exception as error:
            failure = str(error)
        self._context.abort(f"--trace could not go on: {failure}")
        self._init.signal(signal.SIGKILL)

    def _record(self, event: dict[str, Any]) -> None:
        if operation := event.pop("operation", None):
            reason, fix = explain.refusal(
                self._mount_plan, self._mount_plan.to_host(event["path"]), operation
            )
            fix = fix if fix and valid_unicode(fix) == fix else None
            event |= {"access": refusals.ACCESS[operation], "reason": reason, "fix": fix}
        if event["type"] == "file":
            self.refused += event.get("count", 1)
        self._context.log_event(event.pop("type"), **_as_text(event))


class TracedMonitor:
    """A monitor that tells the tracer of the restrictions that it adds."""

    def __init__(self, monitor: Monitor, client: TraceClient) -> None:
        self._monitor, self._client = monitor, client

    def pause(self) -> None:
        self._monitor.pause()

    def resume(self) -> None:
        self._monitor.resume()

    def add(self, mounts: Iterable[Mount]) -> bool:
        self._client.add(added := list(mounts))
        return self._monitor.add(added)


def _as_text(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _as_text(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_as_text, value))
    return valid_unicode(value) if isinstance(value, str) else value
