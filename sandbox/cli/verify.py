"""`sandbox verify`: check that records have not been touched."""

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
    """Check each record's chain of hashes and its seal.

    Exits with 0 if all are sound, 1 if any is tampered with or sealed by an unknown key, and otherwise 2:
    some run is interrupted or still running.
    """
    if show_key:
        print(keys.as_pem(Signer().public), end="")
        return 0
    format = one_of("--format", format, ("table", "json"))
    trusted = {each for typed in key for each in keys.named(typed)} if key else None
    files = sources.paths(run, Path(workspace))
    if run is None:  # A mark outlasts a record that was removed by hand.
        files = sorted(
            {*files, *(runs.record_path(mark.stem) for mark in run_state.folder().glob("*.sealed"))}
        )
    if not files:
        raise SandboxError("there are no records to verify: nothing has run yet")
    found = Counter[str]()
    for path in files:
        finding = chain.check(path, trusted)
        found[finding.status] += 1
        if format == "json":
            tables.print_json([{"run": path.stem, "file": str(path), **asdict(finding)}])
        else:
            print(
                printable(
                    f"{path.stem if sources.is_own(path) else path}  {finding.status}: {finding.detail}"
                )
            )
    if len(files) > 1:
        say(", ".join(f"{number:,} {status}" for status, number in found.most_common()))
    if found["tampered"] or found["untrusted"]:
        return 1
    return 0 if found["sound"] == len(files) else 2
