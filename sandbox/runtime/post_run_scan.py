"""Reports the quarantine scan's findings: new files from a run that the host might execute or trust."""

import os
from collections.abc import Iterator
from typing import Any

from sandbox.audit import runs
from sandbox.audit.writer import AuditLog
from sandbox.filesystem.quarantine import Baseline, QuarantineResult, quarantine_new_metadata
from sandbox.util.text import listing


def messages(result: QuarantineResult, workspace: str) -> Iterator[str]:
    """The warnings to show when a run ends."""
    if result.quarantined:
        folder = os.path.dirname(next(iter(result.quarantined.values())))
        names = listing(list(result.quarantined), workspace)
        yield f"quarantined new files that the host would run or obey: {names}\nthey are in {folder}"
    if result.stuck:
        yield f"could not quarantine {listing(result.stuck, workspace)}\nremove that before you use git there"
    for succeeded, ending in ((True, "they were put back"), (False, "put them back before the next run")):
        if links := [link for link, restored in result.restored.items() if restored == succeeded]:
            yield f"symlinks that decide what is guarded were changed: {listing(links, workspace)}\n{ending}"
    if result.reported:
        names = listing(result.reported, workspace)
        yield f"the run made {names}, which the host may run or trust: read before you go on"


def after_kill(baseline: dict[str, Any], run: str) -> None:
    """The cleanup watchdog's task: scan after a killed launcher. With no user to warn, it writes to the audit log."""
    result = quarantine_new_metadata(Baseline(**baseline), run)
    for action, paths in (
        ("quarantined", result.quarantined),
        ("not quarantined", result.stuck),
        ("new", result.reported),
        ("restored", [link for link, restored in result.restored.items() if restored]),
        ("not restored", [link for link, restored in result.restored.items() if not restored]),
    ):
        for path in paths:
            audit_log = AuditLog(runs.log_path(run))
            audit_log.write("guard", path=path, action=action)
            audit_log.close()
