"""Ways to get held changes: from a real run, from a layer written directly, or from an archive."""

import errno
import json
import os
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

import pytest

from sandbox import Changes, Policy, Sandbox, SandboxError
from sandbox.filesystem.plan import build_mount_plan
from sandbox.review.archive import unpack
from sandbox.review.entries import Entry
from sandbox.review.staged_workspace import StagedWorkspace
from sandbox.review.store import ChangeStore
from sandbox.review.writer import WorkspaceWriter

BLOB = "0" * 20
FILE = Entry("file", 0o644, 3, blob=BLOB)


def under_review(workspace, script, *, check=True, **filesystem):
    """The changes that a shell script makes in a real sandbox."""
    with Sandbox(Policy(filesystem={"review": True, **filesystem}), workspace) as box:
        result = box.run(["sh", "-ec" if check else "-c", script])
    assert not check or result.exit_code == 0, result.stderr
    return box.changes


@contextmanager
def copy_layer(workspace, run, resume=None, **filesystem):
    """A run's layer with no sandbox around it, so that a test can do what the mounts would prevent."""
    mount_plan = build_mount_plan(Policy(filesystem=filesystem).filesystem, workspace, os.environ)
    staged = StagedWorkspace(mount_plan, run, overlay=False, resume=resume)
    staged.prepare()
    try:
        yield Path(ChangeStore(run).layer(0))
    finally:
        staged.finish()


def from_archive(env, changes, *, root=0, content=b"new", **header):
    """Unpack an archive with these changes as the run "abc". Its one blob is the content of `FILE`."""
    header = {"v": 1, "changes": [(root, change) for change in changes], "blobs": {BLOB: 3}} | header
    (env.root / "archive").write_bytes(json.dumps(header).encode() + b"\n" + content)
    unpack(env.root / "archive", "abc", env.work)
    return Changes("abc")


def interrupt(operation):
    """Run an apply or an undo that fails at its first file, as on a full disk."""
    error = OSError(errno.ENOSPC, "No space left on device")
    with (
        patch.object(WorkspaceWriter, "_put", side_effect=error),
        pytest.raises(SandboxError, match="nothing is lost"),
    ):
        operation()


def flags(changes):
    return {flag["path"]: flag["reason"] for flag in changes.summary()["flagged"]}


def beside(env, first, on_host, second="true"):
    """The changes of a run during which the user does something."""
    process = env.start(f"set -e; {first}; echo; read _; {second}")
    env.host(on_host)
    _, errors = process.communicate("\n")
    assert process.returncode == 0, errors
    return Changes("last")
