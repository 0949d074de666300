"""`sandbox images`: list, pull, remove and prune the images that the bubblewrap and gVisor backends have unpacked."""

import os
import sys
from dataclasses import asdict
from datetime import UTC, datetime
from typing import Annotated

from typer import Argument, Option

from sandbox.audit import tables, times
from sandbox.backends.idmap import IdMap
from sandbox.backends.oci import cache, drafts, inventory
from sandbox.cli.options import Workspace
from sandbox.filesystem.grants import real_workspace
from sandbox.policy.layers import load_policy
from sandbox.policy.taint import Taint
from sandbox.policy.units import show_size
from sandbox.util import paths, progress
from sandbox.util.errors import FAILED, SandboxError
from sandbox.util.text import pluralize, say


def command(
    action: Annotated[
        str | None, Argument(metavar="[pull|rm|prune]", autocompletion=lambda: ["pull", "rm", "prune"])
    ] = None,
    names: Annotated[list[str] | None, Argument(metavar="[IMAGE]...")] = None,
    prune: Annotated[bool, Option("--prune", help="The same as `sandbox images prune`.")] = False,
    older_than: Annotated[
        str | None, Option(metavar="AGE", help="With prune, also those unused for this long, such as 30d.")
    ] = None,
    dry_run: Annotated[bool, Option("--dry-run", help="List what would be removed.")] = False,
    as_json: Annotated[bool, Option("--json", help="Print a line of JSON for each.")] = False,
    workspace: Workspace = ".",
) -> int:
    """List the images that are unpacked for bubblewrap and gVisor, or pull or remove some.

    `pull` fetches an image ahead of a run, or a registry's tag again, and prints its digest. `prune` removes those
    that no name leads to any more. One that a run or a named sandbox is using always stays.
    """
    action = _checked(action, prune, names or [], older_than, dry_run)
    folder = str(real_workspace(workspace))
    # As in a run, a cloned project supplies no program or setting. No run has home as its workspace.
    taint = Taint([] if paths.holds_home(folder) else [folder])
    if action == "pull":
        for name in names or ():
            with progress.showing():
                digest = cache.pull(name, taint, os.environ, folder, load_policy(folder).audit)
            if as_json:
                _print([entry for entry in inventory.entries() if entry.digest == digest], as_json)
            else:
                print(digest, flush=True)
        return 0
    entries = inventory.entries()
    if action == "rm":
        digests = [inventory.find(name, folder) for name in names or ()]
        entries = [entry for entry in entries if entry.digest in digests]
    elif action == "prune":
        cutoff = "" if older_than is None else times.parse(older_than, "--older-than")
        entries = [
            entry
            for entry in entries
            if entry.state == "unnamed" or (entry.state == "idle" and _used(entry) <= cutoff)
        ]
    if dry_run or not action:
        _print(entries, as_json)
        return 0
    return _remove(entries, cache.roots_map(taint, os.environ))


def _checked(action: str | None, prune: bool, names: list[str], older_than: str | None, dry_run: bool) -> str:
    if action not in (None, "pull", "rm", "prune"):
        raise SandboxError(f"{action} is not one of pull, rm and prune")
    if prune and action not in (None, "prune"):
        raise SandboxError(f"choose one of {action} and --prune")
    action = "prune" if prune else action or ""
    if bool(names) != (action in ("pull", "rm")):
        raise SandboxError(
            "prune takes no image; use rm" if names else f"{action} needs the name of an image"
        )
    if older_than is not None and action != "prune":
        raise SandboxError("--older-than needs prune")
    if action == "pull" and dry_run:
        raise SandboxError("--dry-run needs rm or prune")
    if action == "pull" and sys.platform != "linux":
        raise SandboxError("images are unpacked only on Linux; for the Docker backend, use `docker pull`")
    return action


def _remove(entries: list[inventory.CachedImage], idmap: IdMap) -> int:
    drafts.sweep(idmap)
    removed = []
    for entry in entries:
        try:
            inventory.remove(entry.digest, idmap)
            removed.append(entry.bytes)
        except SandboxError as error:
            say(f"kept the image {next(iter(entry.names), entry.digest)}: {error}")
    if removed or not entries:
        say(f"removed {pluralize(len(removed), 'image')}" + f" ({show_size(sum(removed))})" * bool(removed))
    return FAILED if len(removed) < len(entries) else 0


def _used(entry: inventory.CachedImage) -> str:
    return times.stamp(datetime.fromtimestamp(entry.used, UTC))


def _print(entries: list[inventory.CachedImage], as_json: bool) -> None:
    if as_json:
        tables.print_json(asdict(entry) | {"used": _used(entry)} for entry in entries)
    elif entries:
        cells = [
            [
                each.digest[7:19],
                each.state,
                times.local(_used(each)),
                show_size(each.bytes),
                ", ".join(each.names),
            ]
            for each in entries
        ]
        tables.print_aligned(("digest", "state", "used", "size", "names"), cells.copy, right=("size",))
    else:
        say("no such images; --backend bubblewrap --image NAME unpacks one")
