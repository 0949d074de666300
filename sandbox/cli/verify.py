"""`sandbox verify`: check audit logs for tampering."""

from collections import Counter
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

from typer import Option

from sandbox.audit import chain, keys, run_state, runs, sources, tables
from sandbox.audit.signer import Signer
from sandbox.cli.options import Many, Workspace
from sandbox.cli.records import Run, one_of
from sandbox.util.errors import SandboxError
from sandbox.util.text import printable, say


def command(
    run: Run = None,
    key: Annotated[Many, Option(metavar="FILE", help="Trust this public key in place of your own.")] = None,
    show_key: Annotated[
        bool, Option("--show-key", help="Print your public key, for --key elsewhere.")
    ] = False,
    format: Annotated[str, Option("--format", metavar="NAME", help="table or json.")] = "table",
    workspace: Workspace = ".",
) -> int:
    """Verify each record's hash chain and signature.

    Exits with 0 if all are intact (sound), 1 if any is tampered with or signed by an unknown key, and otherwise 2:
    some record has no signature, because its run was interrupted or is still running, or it is a truncated copy.
    """
    if show_key:
        print(keys.as_pem(Signer().public), end="")
        return 0
    format = one_of("--format", format, ("table", "json"))
    trusted = {public for file in key for public in keys.load(file)} if key else None
    files = sources.paths(run, Path(workspace))
    if run is None:  # A run's marker reveals an audit log that was deleted by hand.
        files = sorted(
            {*files, *(runs.log_path(marker.stem) for marker in run_state.folder().glob("*.sealed"))}
        )
    if not files:
        raise SandboxError("there are no records to verify: nothing has run yet")
    counts = Counter[str]()
    for path in files:
        finding = chain.check(path, trusted)
        counts[finding.status] += 1
        if format == "json":
            tables.print_json([{"run": path.stem, "file": str(path), **asdict(finding)}])
        else:
            print(
                printable(
                    f"{path.stem if sources.is_own(path) else path}  {finding.status}: {finding.detail}"
                )
            )
    if len(files) > 1:
        say(", ".join(f"{number:,} {status}" for status, number in counts.most_common()))
    if counts["tampered"] or counts["untrusted"]:
        return 1
    return 0 if counts["sound"] == len(files) else 2
