"""Puts a refusal by the system policy on record: a sealed audit log of a run that never started."""

import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from sandbox.audit import runs
from sandbox.audit.run_log import RunLog
from sandbox.discovery import known_credentials
from sandbox.policy.audit_table import Audit
from sandbox.policy.layers import merge
from sandbox.policy.system_policy import CeilingError, SystemPolicy
from sandbox.policy.taint_store import NO_BACKEND
from sandbox.runtime.run_config import RunConfig
from sandbox.util.errors import FAILED, SandboxError
from sandbox.util.text import say


class RefusalLog:
    """One log for any number of refusals, such as a batch's. With none, it writes nothing.

    Nothing runs either way, so a log that cannot be written gets a warning, and the refusal stays the error.
    """

    def __init__(self, run_config: RunConfig) -> None:
        self._run_config, self._start_time = run_config, time.monotonic()
        self._run_log: RunLog | None = None
        self._first_reason: str | None = None
        self._has_failed = False

    def add(self, reason: str) -> None:
        self._first_reason = self._first_reason or reason
        if not self._has_failed:
            with self._warning():
                (self._run_log or self._start()).audit_log.write("ceiling", reason=reason)

    def close(self) -> None:
        if self._run_log:
            outcome = {"exit_code": FAILED, "signal": None, "timed_out": False, "error": self._first_reason}
            duration = round(time.monotonic() - self._start_time, 6)
            with self._warning():
                self._run_log.end(**outcome, duration=duration, quarantined=[])

    def _start(self) -> RunLog:
        config, policy = self._run_config, self._run_config.policy
        imposed = SystemPolicy.load().layer.tables.get("audit", {})
        audit = Audit(**merge(policy.audit.model_dump(exclude_unset=True), imposed))
        policy = policy.model_copy(update={"audit": audit})
        known = known_credentials.of_policy(policy, config.environ)
        self._run_log = run_log = RunLog(
            runs.new_id(), policy, Path(config.workspace), known, config.cwd, is_last=False
        )
        more = {key: value for key, value in {"name": config.name, "labels": audit.labels}.items() if value}
        run_log.start(config.command, NO_BACKEND, {"read": [], "write": [], "sockets": []}, **more)
        return run_log

    @contextmanager
    def _warning(self) -> Iterator[None]:
        try:
            yield
        except (SandboxError, OSError) as error:
            if not self._has_failed:
                say(f"warning: the refusal could not be put on record: {error}")
            self._has_failed = True


def record(run_config: RunConfig, error: CeilingError) -> None:
    """One way in may lead through another, so an error is recorded only once."""
    if not error.is_recorded:
        error.is_recorded = True
        with closing(RefusalLog(run_config)) as log:
            log.add(error.reason)


def record_error(run_config: RunConfig, error: str) -> str:
    """Seal a log that holds only the command and an error, and return its run. Raises if that cannot be done."""
    log = RefusalLog(run_config)._start()
    log.end(exit_code=FAILED, signal=None, timed_out=False, error=error, duration=0, quarantined=[])
    return log.audit_log.run


@contextmanager
def recorded(run_config: RunConfig) -> Iterator[None]:
    try:
        yield
    except CeilingError as error:
        record(run_config, error)
        raise
