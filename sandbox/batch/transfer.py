"""What travels to a cluster's node and back: a workspace one way, a record and held changes the other."""

import io
import json
import os
import tarfile
import tempfile
from pathlib import Path
from typing import NamedTuple

from sandbox.audit import runs
from sandbox.audit.signer import Signer
from sandbox.audit.writer import AuditLog
from sandbox.filesystem.plan import build_mount_plan
from sandbox.policy.models import Policy
from sandbox.review import store
from sandbox.util import paths
from sandbox.util.errors import PolicyError, SandboxError

LARGEST_WORKSPACE = 1 << 30


class Returned(NamedTuple):
    record: bytes
    changes: bytes | None


def pack_workspace(folder: Path, policy: Policy) -> bytes:
    """What a sandbox here could not read does not leave this machine."""
    mount_plan, buffer = build_mount_plan(policy.filesystem, folder, os.environ), io.BytesIO()
    if sum(mount.role == "workspace" for mount in mount_plan.mounts) > 1:
        raise PolicyError(f"{folder} is a linked worktree, which cannot be sent without its repository")

    def choose(entry: tarfile.TarInfo) -> tarfile.TarInfo | None:
        if buffer.tell() + entry.size > LARGEST_WORKSPACE:
            raise PolicyError(f"{folder} is over the limit of {LARGEST_WORKSPACE >> 30} GiB for a cluster")
        entry.uname = entry.gname = ""  # So that the files become those of the node's own user.
        return (
            entry
            if mount_plan.mounts.shows(os.path.normpath(folder / entry.name)) and not entry.isdev()
            else None
        )

    with tarfile.open(fileobj=buffer, mode="w") as archive:
        archive.add(folder, ".", filter=choose)
    return buffer.getvalue()


def unpack_workspace(parcel: bytes, folder: Path) -> None:
    with tarfile.open(
        fileobj=io.BytesIO(parcel)
    ) as archive:  # Whoever submits a job runs code on the node anyway.
        archive.extractall(folder, filter=lambda entry, _: entry.replace(uid=os.getuid(), gid=os.getgid()))


def collect(run: str, held: bool, scratch: Path) -> Returned:
    if held:
        store.pack(run, scratch / "changes")
    return Returned(runs.record_path(run).read_bytes(), (scratch / "changes").read_bytes() if held else None)


def receive(run: str, returned: Returned, folder: Path) -> None:
    """A node's key lasts for one task, so the record is sealed again here, by the user who submitted it."""
    if not (run.isascii() and run.isalnum()) or runs.record_path(run).exists():
        raise SandboxError(f"a node gave the unusable run id {run[:50]!r}")
    *earlier, last = returned.record.splitlines(keepends=True)
    ending = json.loads(last)
    fields = {
        key: value for key, value in ending.items() if key not in ("v", "seq", "time", "run", "type", "prev")
    }
    del fields["signature"]
    paths.replace_file(runs.record_path(run), b"".join(earlier))
    record, seal = AuditLog(runs.record_path(run)), Signer()
    try:
        record.end(seal.sign, **fields | {"key": seal.public, "node_key": ending["key"]})
    finally:
        record.close()
    runs.remember_last(folder, run)
    if returned.changes:
        with tempfile.NamedTemporaryFile(dir=paths.state()) as file:
            file.write(returned.changes)
            file.flush()
            store.unpack(file.name, run, folder)
