"""`sandbox prune`: remove old runs from the state folder."""

from datetime import UTC, datetime
from typing import Annotated

from typer import Option

from sandbox.audit import times
from sandbox.review import store
from sandbox.runtime import prune
from sandbox.util.errors import FAILED, SandboxError
from sandbox.util.text import pluralize, say


def command(
    older_than: Annotated[str, Option(metavar="AGE", help="An age such as 30d, or a date.")],
    held: Annotated[
        bool, Option("--held", help="Also remove runs with held changes, which are lost.")
    ] = False,
    dry_run: Annotated[bool, Option("--dry-run", help="List the runs and remove nothing.")] = False,
) -> int:
    """Remove old runs: their records, conversations, quarantined and rescued files, and the means to undo an apply.

    Runs that are going on or half applied are always kept, and so is the latest run of each named sandbox.
    """
    cutoff = times.parse(older_than, "--older-than")
    if cutoff > times.stamp(datetime.now(UTC)):
        raise SandboxError(f"--older-than: {times.local(cutoff)} is in the future; 0s means every run")
    removed, kept, status = set(), [], 0
    for old_run in prune.older_than(cutoff):
        if old_run.held_bytes is not None and not held:
            kept.append(old_run.run)
            continue
        try:
            if dry_run:
                store.check_removable(store.ChangeStore(old_run.run))
                print(old_run.run)
            else:
                prune.remove(old_run)
            removed.add(old_run.run)
        except (SandboxError, OSError) as error:
            say(f"kept run {old_run.run}: {error}")
            status = FAILED
    if not dry_run:
        prune.remove_last_links(removed)
    done = "would remove" if dry_run else "removed"
    say(f"{done} {pluralize(len(removed), 'run')} from before {times.local(cutoff)}")
    if kept:
        names = ", ".join(kept[:5]) + (", ..." if len(kept) > 5 else "")
        say(
            f"kept {pluralize(len(kept), 'run')} with held changes: {names}\n"
            "apply or discard them, or add --held"
        )
    return status
