"""The launcher's hold on a record: it opens the run, and closes it."""

import os
import pwd
import re
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING

from sandbox.audit import runs
from sandbox.audit.run_state import RunMarker
from sandbox.audit.signer import Signer
from sandbox.audit.writer import AuditLog, AuditLogError
from sandbox.policy.models import Policy
from sandbox.util import paths, version

if TYPE_CHECKING:
    from sandbox.audit.forwarder_process import ForwarderProcess

_ORIGIN = re.compile(r"^([^/]*//)(?:[^/?#]*@)?([^/?#]*).*", re.DOTALL)


class RunLog:
    def __init__(self, run: str, policy: Policy, workspace: Path, secrets: Iterable[str]) -> None:
        self._policy, self._workspace = policy, workspace
        self._forwarding: ForwarderProcess | None = None
        self._ended = False
        try:
            paths.make_private(runs.folder())
            self._seal = Signer()
            runs.remember_last(workspace, run)
            self._mark = RunMarker(run)
        except OSError as error:
            raise AuditLogError(
                f"cannot keep a record in {paths.state()}: {error.strerror}\n"
                "nothing runs without one; XDG_STATE_HOME names another place"
            ) from None
        try:
            self.audit_log = AuditLog(runs.record_path(run), create=True, secrets=secrets)
        except AuditLogError:
            self._mark.release(sealed=False)
            raise

    def start(self, command: Iterable[str], backend: str) -> None:
        self.audit_log.write(
            "start",
            user=_user(),
            machine=os.uname().nodename,
            workspace=str(self._workspace),
            command=list(command),
            backend=backend,
            policy=_without_values(self._policy.model_dump(mode="json")),
            version=version.VERSION,
        )
        if collectors := self._policy.audit.forward:
            from sandbox.audit.forwarder_process import ForwarderProcess

            self._forwarding = ForwarderProcess(self.audit_log.path, self._mark.path, collectors)

    def end(self, **outcome: object) -> None:
        if self._ended:
            return
        self._ended, sealed = True, False
        try:
            self.audit_log.end(self._seal.sign, **outcome, key=self._seal.public)
            sealed = True
        finally:
            self.audit_log.close()
            self._mark.release(sealed=sealed)
            if self._forwarding:
                self._forwarding.finish()


def _user() -> str:
    try:
        return pwd.getpwuid(os.getuid()).pw_name
    except KeyError:
        return str(os.getuid())


def _without_values(value: object, key: str = "") -> object:
    """Variables, headers and URLs often hold tokens, so only their names and hosts are recorded."""
    if isinstance(value, list):
        return [_without_values(item) for item in value]
    if key.endswith("url") and isinstance(value, str):
        return _ORIGIN.sub(r"\1\2", value)
    if not isinstance(value, dict):
        return value
    if key in ("set", "headers") or (key == "env" and not isinstance(value.get("set"), dict)):
        return dict.fromkeys(value, "[not recorded]")
    return {name: _without_values(item, name) for name, item in value.items()}
