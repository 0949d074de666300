"""Telling of what a run left behind that the host would run."""

import os
from collections.abc import Iterator
from typing import Any

from sandbox.audit import runs
from sandbox.audit.writer import AuditLog
from sandbox.filesystem.mounts import within
from sandbox.filesystem.quarantine import Baseline, QuarantineResult, quarantine_new_metadata

_MOST_SHOWN = 10


def messages(left: QuarantineResult, workspace: str) -> Iterator[str]:
    def listing(paths: list[str]) -> str:
        names = [os.path.relpath(path, workspace) if within(path, workspace) else path for path in paths]
        more = f" and {len(names) - _MOST_SHOWN:,} more" if len(names) > _MOST_SHOWN else ""
        return ", ".join(names[:_MOST_SHOWN]) + more

    if left.quarantined:
        where = os.path.dirname(next(iter(left.quarantined.values())))
        names = listing(list(left.quarantined))
        yield f"quarantined new git metadata that could run a program: {names}\nit is in {where}"
    if left.stuck:
        yield f"could not quarantine {listing(left.stuck)}\nremove that before you use git there"
    if left.named:
        yield f"the run made {listing(left.named)}, which the host may run or trust: read before you go on"


def after_kill(baseline: dict[str, Any], run: str) -> None:
    """The janitor's sweep. With nobody left to tell, it goes on record."""
    left = quarantine_new_metadata(Baseline(**baseline), run)
    for action, paths in (
        ("quarantined", left.quarantined),
        ("not quarantined", left.stuck),
        ("new", left.named),
    ):
        for path in paths:
            record = AuditLog(runs.record_path(run))
            record.write("guard", path=path, action=action)
            record.close()
