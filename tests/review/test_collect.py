import os
import shutil

import pytest
from review.helpers import copy_layer, under_review
from support.env import SECRET, put

from sandbox import Changes, SandboxError
from sandbox.review.store import ChangeStore


def listed(changes):
    return {file["path"]: file["status"] for file in changes.summary()["files"]}


def test_hidden_and_read_only_paths_never_become_changes(env):
    for name in ("sub/.env", "sub/a", "locked"):
        put(env.work / name, SECRET)
    with copy_layer(env.work, "abc", protect=["locked"]) as layer:
        shutil.rmtree(layer / "sub")
        put(layer / "locked", "evil")
    assert [change.path for change in ChangeStore("abc").load().changes] == [f"{env.work}/sub/a"]


def test_a_fifo_is_not_held(review_env):
    put(review_env.work / "replaced", "old")
    changes = under_review(review_env.work, "rm replaced; mkfifo replaced fifo; echo x > a")
    assert listed(changes) == {"a": "added", "replaced": "deleted"}


def test_layers_are_not_collected_while_the_workspace_is_away(env):
    workspace = put(env.work / "project/a", "old").parent
    with copy_layer(workspace, "abc") as layer:
        put(layer / "a", "new")
        os.rename("project", "moved")
    with pytest.raises(SandboxError):
        Changes("abc").summary()
    os.rename("moved", "project")
    assert listed(Changes("abc")) == {"a": "changed"} and Changes("abc").apply().paths == ("a",)
