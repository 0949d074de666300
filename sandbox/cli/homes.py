"""`sandbox homes`: list, reset and prune the homes that `--keep-home` keeps."""

import os
import stat
from contextlib import suppress
from datetime import UTC, datetime
from typing import Annotated, Any

from typer import Option

from sandbox.audit import reader, runs, tables, times
from sandbox.cli.options import Workspace
from sandbox.filesystem.grants import real_workspace
from sandbox.filesystem.kept_home import KeptHome
from sandbox.filesystem.program_home import HomeFile, ProgramHome, login_file, shares_login
from sandbox.policy import profiles
from sandbox.policy.models import Policy
from sandbox.policy.units import show_size
from sandbox.util import names, paths
from sandbox.util.errors import FAILED, SandboxError
from sandbox.util.pathnames import ancestors
from sandbox.util.text import pluralize, say


def command(
    reset: Annotated[bool, Option("--reset", help="Remove this workspace's kept homes.")] = False,
    prune: Annotated[bool, Option("--prune", help="Remove those whose project is gone.")] = False,
    older_than: Annotated[
        str | None, Option(metavar="AGE", help="With --prune, also those unused for this long, such as 30d.")
    ] = None,
    profile: Annotated[
        str | None,
        Option(
            "-p",
            "--profile",
            metavar="NAME",
            autocompletion=profiles.complete,
            help="Only this profile's; --reset removes all, and its login.",
        ),
    ] = None,
    dry_run: Annotated[bool, Option("--dry-run", help="List what would be removed.")] = False,
    as_json: Annotated[bool, Option("--json", help="Print a line of JSON for each.")] = False,
    workspace: Workspace = ".",
) -> int:
    """List the homes that --keep-home and profiles keep, or remove some. One that a run is using always stays."""
    if reset and prune:
        raise SandboxError("choose one of --reset and --prune")
    if older_than is not None and not prune:
        raise SandboxError("--older-than needs --prune")
    cutoff = "" if older_than is None else times.parse(older_than, "--older-than")
    programs = set() if profile is None else _programs_of(profile)
    homes = _nearest(workspace) if reset and not programs else KeptHome.all()
    rows = {home: _row(home) for home in homes if not programs or programs.intersection(home.programs)}
    if prune:
        rows = {
            home: row for home, row in rows.items() if row["state"] == "project gone" or row["used"] <= cutoff
        }
    if dry_run or not (reset or prune):
        _print([row | {"bytes": _size(home)} for home, row in rows.items()], as_json)
        return 0
    failures = 0
    for home, row in rows.items():
        try:
            home.remove()
        except SandboxError as error:
            say(f"kept the home of {row['workspace']}: {error}")
            failures += 1
    removed = pluralize(len(rows) - failures, "kept home")
    if reset and not programs:
        removed = f"{'the kept home' if len(rows) == 1 else removed} of {row['workspace']}"
    elif reset and failures:
        removed += ", and kept the login"
    elif reset:
        _remove_logins(programs)
        removed += f" and the login of {', '.join(sorted(programs))}"
    if len(rows) > failures or not (reset and failures):
        say(f"removed {removed}")
    return FAILED if failures else 0


def _remove_logins(programs: set[str]) -> None:
    """With the copies in named sandboxes' own homes, which a stopped one would keep until its next start."""
    from sandbox.runtime.named import NamedSandbox

    homes = []
    for named in map(NamedSandbox, names.existing()):
        with suppress(SandboxError):
            home, policy = named.home(state := named.load()), state.saved.policy
            files = [
                HomeFile(program, path, rules, None, {}, has_key=False)
                for program in programs & policy.programs.keys()
                for path, rules in policy.programs[program].files.items()
            ]
            if home and home.sync_state.exists():
                homes.append(ProgramHome(home, files, shares=shares_login(policy)))
    for each in homes:  # Otherwise a change that a killed one had not passed on would bring the login back.
        each.sync()
    for program in programs:
        login_file(program).unlink(missing_ok=True)
    for each in homes:
        each.sync()


def _programs_of(name: str) -> set[str]:
    found = profiles.resolve(Policy(profiles=name).profiles)
    if not (programs := {program for each in found for program in each.layer.tables.get("programs", ())}):
        raise SandboxError(f"the profile {found[-1].name} keeps no home")
    return programs


def _nearest(workspace: str) -> list[KeptHome]:
    """The homes of this folder, or else of the project above it."""
    start, homes = str(real_workspace(workspace)), KeptHome.all()
    for folder in (start, *ancestors(start)):
        if found := [home for home in homes if home.folder.name == paths.hashed(folder)]:
            return found
        if os.path.lexists(f"{folder}/.git"):
            break
    raise SandboxError(
        f"{real_workspace(workspace)} has no kept home; `sandbox homes` lists those that exist"
    )


def _row(home: KeptHome) -> dict[str, Any]:
    workspace = home.manifest().get("workspace") or _logged_workspace(home)
    is_gone = workspace is not None and not home.belongs_to(workspace)
    return {
        "workspace": workspace,
        "state": "in use" if home.is_in_use() else "project gone" if is_gone else "idle",
        "used": times.stamp(datetime.fromtimestamp(home.last_used, UTC)),
        "path": home.files,
        "programs": home.programs,
    }


def _logged_workspace(home: KeptHome) -> str | None:
    """A home that has no manifest is known by the latest run in its workspace."""
    with suppress(OSError, SandboxError):
        return reader.text(runs.start_event(os.readlink(home.folder / "last")).get("workspace"))
    return None


def _size(home: KeptHome) -> int:
    size, pending = 0, [home.files, home.layers]
    while pending:
        with suppress(OSError), os.scandir(pending.pop()) as entries:
            for entry in entries:
                status = entry.stat(follow_symlinks=False)
                pending += [entry.path] if stat.S_ISDIR(status.st_mode) else []
                size += status.st_size if stat.S_ISREG(status.st_mode) else 0
    return size


def _print(rows: list[dict[str, Any]], as_json: bool) -> None:
    if as_json:
        tables.print_json(rows)
    elif rows:
        cells = (
            [
                (row["workspace"] or "unknown") + "".join(f" ({program})" for program in row["programs"]),
                row["state"],
                times.local(row["used"]),
                show_size(row["bytes"]),
                row["path"],
            ]
            for row in rows
        )
        tables.print_aligned(
            ("workspace", "state", "used", "size", "path"), list(cells).copy, right=("size",)
        )
    else:
        say("no such kept homes; --keep-home makes one")
