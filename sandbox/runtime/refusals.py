"""Puts a refusal by the system policy on record: a sealed audit log of a run that never started."""

import time
from collections.abc import Iterator
from contextlib import closing, contextmanager

from sandbox.backends.no_backend import NoBackendLog, audit_table
from sandbox.policy.audit_table import Audit
from sandbox.policy.system_policy import CeilingError
from sandbox.runtime.run_config import RunConfig
from sandbox.util.errors import SandboxError
from sandbox.util.text import say


class RefusalLog:
    """One log for any number of refusals, such as a batch's. With none, it writes nothing.

    Nothing runs either way, so a log that cannot be written gets a warning, and the refusal stays the error.
    """

    def __init__(self, run_config: RunConfig) -> None:
        self._run_config, self._start_time = run_config, time.monotonic()
        self._run_log: NoBackendLog | None = None
        self._first_reason: str | None = None
        self._has_failed = False

    def add(self, reason: str) -> None:
        self._first_reason = self._first_reason or reason
        if not self._has_failed:
            with self._warning():
                (self._run_log or self._start()).audit_log.write("ceiling", reason=reason)

    def close(self) -> None:
        if self._run_log:
            with self._warning():
                self._run_log.seal(self._first_reason, time.monotonic() - self._start_time)

    def _start(self) -> NoBackendLog:
        config = self._run_config
        policy = config.policy.model_copy(update={"audit": Audit(**audit_table(config.policy.audit))})
        self._run_log = run_log = NoBackendLog(policy, config.workspace, config.environ, config.cwd)
        run_log.begin(config.command, config.name)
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
    log.seal(error, 0)
    return log.audit_log.run


@contextmanager
def recorded(run_config: RunConfig) -> Iterator[None]:
    try:
        yield
    except CeilingError as error:
        record(run_config, error)
        raise
