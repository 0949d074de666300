"""Send a workspace to a cluster's node, and bring back the run's audit log and held changes."""

import io
import json
import os
import tarfile
import tempfile
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from sandbox.audit import chain, forwarder_process, run_state, runs, sequence
from sandbox.audit.reader import Reader
from sandbox.audit.signer import Signer
from sandbox.audit.writer import AuditLog
from sandbox.filesystem.plan import build_mount_plan
from sandbox.policy.audit_table import Collector
from sandbox.policy.models import Policy
from sandbox.review.archive import pack, unpack
from sandbox.util import paths
from sandbox.util.errors import PolicyError, SandboxError

MAX_WORKSPACE_BYTES = 1 << 30


class Artifacts(NamedTuple):
    """What a node sends back besides the result."""

    audit_log: bytes
    changes: bytes | None


def pack_workspace(folder: Path, policy: Policy) -> bytes:
    """Return the workspace as a tar archive. What a sandbox here could not read is left out."""
    mount_plan, buffer = build_mount_plan(policy.filesystem, folder, os.environ), io.BytesIO()
    if sum(mount.role == "workspace" for mount in mount_plan.mounts) > 1:
        raise PolicyError(f"{folder} is a linked worktree, which cannot be sent without its repository")

    def filter_entry(entry: tarfile.TarInfo) -> tarfile.TarInfo | None:
        if buffer.tell() + entry.size > MAX_WORKSPACE_BYTES:
            raise PolicyError(f"{folder} is over the limit of {MAX_WORKSPACE_BYTES >> 30} GiB for a cluster")
        entry.uname = entry.gname = ""  # So that the files become those of the node's own user.
        visible = mount_plan.mounts.is_visible(os.path.normpath(folder / entry.name))
        return entry if visible and not entry.isdev() else None

    with tarfile.open(fileobj=buffer, mode="w") as archive:
        archive.add(folder, ".", filter=filter_entry)
    return buffer.getvalue()


def unpack_workspace(content: bytes, folder: Path) -> None:
    # The archive is trusted, since whoever can submit a Ray job can run code on the node anyway.
    with tarfile.open(fileobj=io.BytesIO(content)) as archive:
        archive.extractall(folder, filter=lambda entry, _: entry.replace(uid=os.getuid(), gid=os.getgid()))


def pack_artifacts(run: str, held: bool, scratch: Path) -> Artifacts:
    if held:
        pack(run, scratch / "changes")
    return Artifacts(runs.log_path(run).read_bytes(), (scratch / "changes").read_bytes() if held else None)


def _verify_node_log(run: str, content: bytes) -> None:
    """Refuse a damaged or edited log, which a new signature could make look sound.

    The log itself names the node's key, so this does not detect a forgery by a compromised node.
    """
    with tempfile.TemporaryDirectory(dir=paths.make_private(paths.state())) as scratch:
        (path := Path(scratch, f"{run}.jsonl")).write_bytes(content)
        finding, _ = chain.check_content(Reader(path))
    if finding.status != "sound":
        raise SandboxError(f"a node's record of run {run} does not verify: {finding.detail}")


def store_artifacts(
    run: str, artifacts: Artifacts, folder: Path, collectors: Sequence[Collector] = ()
) -> None:
    """Store a node's audit log and held changes as those of a run in the workspace `folder`.

    A node's key lasts for one task, so the log's last event is signed again with this user's key. The
    `collectors` get the log from here, and the node has sent them no seal of its own.
    """
    # The id becomes a file name: refuse path traversal, and the overwriting of another run's log.
    if not (run.isascii() and run.isalnum()) or runs.log_path(run).exists():
        raise SandboxError(f"a node gave the unusable run id {run[:50]!r}")
    _verify_node_log(run, artifacts.audit_log)
    *earlier, last = artifacts.audit_log.splitlines(keepends=True)
    end_event = json.loads(last)
    fields = {
        key: value
        for key, value in end_event.items()
        if key not in ("v", "seq", "time", "run", "type", "prev")
    }
    del fields["signature"]
    paths.replace_file(runs.log_path(run), b"".join(earlier))
    audit_log, signer = AuditLog(runs.log_path(run)), Signer()
    try:
        with sequence.next_position(signer, run) as position:
            keys = {"key": signer.public, "node_key": end_event["key"], "sequence": position}
            audit_log.end(signer.sign, **fields | keys)
    finally:
        audit_log.close()
    if collectors:
        marker = run_state.folder() / f"{run}.open"  # There is none, which means that the run has ended.
        forwarder = forwarder_process.ForwarderProcess(audit_log.path, marker, collectors)
        threading.Thread(target=forwarder.finish).start()  # The next result need not wait for its report.
    runs.remember_last(folder, run)
    if artifacts.changes:
        with tempfile.NamedTemporaryFile(dir=paths.state()) as file:
            file.write(artifacts.changes)
            file.flush()
            unpack(file.name, run, folder)
