"""The sealed audit log of something for which no sandbox starts, such as a refused run or a pull."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from sandbox.audit import runs
from sandbox.audit.run_log import RunLog
from sandbox.discovery import known_credentials
from sandbox.policy.audit_table import Audit
from sandbox.policy.layers import merge
from sandbox.policy.models import Policy
from sandbox.policy.system_policy import SystemPolicy
from sandbox.policy.taint_store import NO_BACKEND
from sandbox.util.errors import FAILED


def audit_table(audit: Audit) -> dict[str, Any]:
    """`audit` with what the system policy imposes, such as its labels and collectors."""
    return merge(audit.model_dump(exclude_unset=True), SystemPolicy.load().layer.tables.get("audit", {}))


class NoBackendLog(RunLog):
    """It grants nothing, and never becomes the run called `last`. Give its policy an `audit_table`."""

    def __init__(
        self, policy: Policy, workspace: str | Path, environ: Mapping[str, str], cwd: Path | None = None
    ) -> None:
        known = known_credentials.of_policy(policy, environ)
        super().__init__(runs.new_id(), policy, Path(workspace), known, cwd, is_last=False)

    def begin(self, command: Iterable[str], name: str | None = None) -> None:
        more = {
            key: value for key, value in {"name": name, "labels": self._policy.audit.labels}.items() if value
        }
        self.start(command, NO_BACKEND, {"read": [], "write": [], "sockets": []}, **more)

    def seal(self, error: str | None, seconds: float) -> None:
        code, duration = 0 if error is None else FAILED, round(seconds, 6)
        self.end(exit_code=code, signal=None, timed_out=False, error=error, duration=duration, quarantined=[])
