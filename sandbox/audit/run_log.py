"""The launcher's side of the audit log: create it, write the `start` event, and sign the `end` event."""

import os
import pwd
from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from sandbox.audit import runs, sequence
from sandbox.audit.run_state import RunMarker
from sandbox.audit.signer import Signer
from sandbox.audit.writer import AuditLog
from sandbox.policy.models import Policy
from sandbox.util import paths, version
from sandbox.util.errors import AuditLogError

if TYPE_CHECKING:
    from sandbox.audit.forwarder_process import ForwarderProcess


class RunLog:
    """Owns a run's audit log, run marker, signing key and forwarder. Nothing runs without one."""

    def __init__(
        self,
        run: str,
        policy: Policy,
        workspace: Path,
        secrets: Iterable[str],
        cwd: Path | None = None,
        *,
        is_last: bool = True,
    ) -> None:
        """With `is_last`, the name `last` comes to mean this run."""
        self._policy, self._workspace, self._cwd = policy, workspace, cwd or workspace
        self._forwarder: ForwarderProcess | None = None
        self._ended = False
        try:
            paths.make_private(runs.folder())
            self._signer = Signer()
            if is_last:
                runs.remember_last(workspace, run, cwd)
            self._marker = RunMarker(run)
        except OSError as error:
            raise AuditLogError(
                f"cannot keep a record in {paths.state()}: {error.strerror}\n"
                "nothing runs without one; XDG_STATE_HOME names another place"
            ) from None
        try:
            self.audit_log = AuditLog(runs.log_path(run), create=True, secrets=secrets)
        except AuditLogError:
            self._marker.release(signed=False)
            raise

    def prepare(self) -> None:
        """Do the slow part of `start` ahead, while the sandbox is starting."""
        _ = self._signer.public, self._dumped_policy

    @cached_property
    def _dumped_policy(self) -> dict[str, object]:
        return self._policy.model_dump(mode="json")

    def start(
        self, command: Iterable[str], backend: str, grants: Mapping[str, list[str]], **more: object
    ) -> None:
        with sequence.next_position(self._signer, self.audit_log.path.stem) as position:
            self.audit_log.write(
                "start",
                user=user_name(),
                machine=os.uname().nodename,
                workspace=str(self._workspace),
                cwd=str(self._cwd),
                command=list(command),
                backend=backend,
                policy=self._dumped_policy,
                grants=grants,
                version=version.VERSION,
                sequence=position,
                **more,
            )
        if collectors := self._policy.audit.forward:
            from sandbox.audit.forwarder_process import ForwarderProcess

            self._forwarder = ForwarderProcess(self.audit_log.path, self._marker.path, collectors)

    def checkpoint(self) -> None:
        """Sign the log so far, so that it verifies up to here even if the run never ends properly."""
        with suppress(AuditLogError):  # Then no request can be logged either, so none is allowed.
            self.audit_log.checkpoint(self._signer.sign, key=self._signer.public)

    def end(self, **outcome: object) -> None:
        """Write the signed last event and release everything. Later calls do nothing."""
        if self._ended:
            return
        self._ended, signed = True, False
        try:
            self.audit_log.end(self._signer.sign, **outcome, key=self._signer.public)
            signed = True
        finally:
            self.audit_log.close()
            self._marker.release(signed=signed)
            if self._forwarder:
                self._forwarder.finish()


def user_name() -> str:
    try:
        return pwd.getpwuid(os.getuid()).pw_name
    except KeyError:
        return str(os.getuid())
