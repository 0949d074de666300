"""Reports the quarantine scan's findings: new files from a run that the host might execute or trust."""

import os
from collections.abc import Iterator
from typing import Any

from sandbox.audit import runs
from sandbox.audit.writer import AuditLog
from sandbox.filesystem.quarantine import Baseline, QuarantineResult, quarantine_new_metadata
from sandbox.util.pathnames import within

_MAX_SHOWN = 10


def messages(result: QuarantineResult, workspace: str) -> Iterator[str]:
    """The warnings to show when a run ends."""

    def listing(paths: list[str]) -> str:
        names = [os.path.relpath(path, workspace) if within(path, workspace) else path for path in paths]
        more = f" and {len(names) - _MAX_SHOWN:,} more" if len(names) > _MAX_SHOWN else ""
        return ", ".join(names[:_MAX_SHOWN]) + more

    if result.quarantined:
        folder = os.path.dirname(next(iter(result.quarantined.values())))
        names = listing(list(result.quarantined))
        yield f"quarantined new git metadata that could run a program: {names}\nit is in {folder}"
    if result.stuck:
        yield f"could not quarantine {listing(result.stuck)}\nremove that before you use git there"
    if result.reported:
        yield f"the run made {listing(result.reported)}, which the host may run or trust: read before you go on"


def after_kill(baseline: dict[str, Any], run: str) -> None:
    """The cleanup watchdog's task: scan after a killed launcher. With no user to warn, it writes to the audit log."""
    result = quarantine_new_metadata(Baseline(**baseline), run)
    for action, paths in (
        ("quarantined", result.quarantined),
        ("not quarantined", result.stuck),
        ("new", result.reported),
    ):
        for path in paths:
            audit_log = AuditLog(runs.log_path(run))
            audit_log.write("guard", path=path, action=action)
            audit_log.close()
