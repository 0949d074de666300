"""Reports the quarantine scan's findings: new files from a run that the host might execute or trust."""

import json
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from sandbox.audit import run_state, runs
from sandbox.audit.writer import AuditLog
from sandbox.filesystem.quarantine import Baseline, QuarantineResult, quarantine_new_metadata
from sandbox.util import paths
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


def set_idle(run: str, idle: bool) -> None:
    """While a named sandbox is idle, it has been scanned, and all that changes in its folders is the user's doing."""
    _state_file(run, "idle").touch(0o600) if idle else _state_file(run, "idle").unlink(missing_ok=True)


def is_idle(run: str) -> bool:
    return _state_file(run, "idle").exists()


def save_baseline(run: str, baseline: Baseline) -> None:
    """For the watchdog, in place of the one that it was given at the start."""
    paths.replace_file(_state_file(run, "baseline"), json.dumps(vars(baseline)).encode())


def forget(run: str) -> None:
    for kind in ("idle", "baseline"):
        _state_file(run, kind).unlink(missing_ok=True)


def _state_file(run: str, kind: str) -> Path:
    return run_state.folder() / f"{run}.{kind}"


def after_kill(baseline: dict[str, Any], run: str) -> None:
    """The cleanup watchdog's task: scan after a killed launcher. With no user to warn, it writes to the audit log."""
    with suppress(FileNotFoundError):
        baseline = json.loads(_state_file(run, "baseline").read_bytes())
    result = quarantine_new_metadata(Baseline.empty() if is_idle(run) else Baseline(**baseline), run)
    forget(run)
    for action, found in (
        ("quarantined", result.quarantined),
        ("not quarantined", result.stuck),
        ("new", result.reported),
        ("restored", [link for link, restored in result.restored.items() if restored]),
        ("not restored", [link for link, restored in result.restored.items() if not restored]),
    ):
        for path in found:
            audit_log = AuditLog(runs.log_path(run))
            audit_log.write("guard", path=path, action=action)
            audit_log.close()
