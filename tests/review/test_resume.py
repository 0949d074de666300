import os
import shutil

import pytest
from review.helpers import copy_layer, interrupt, under_review
from support.env import put
from support.trees import snapshot

from sandbox import Changes, SandboxError


def test_a_run_is_resumed_only_in_its_own_workspace_and_not_while_half_applied(env):
    first = under_review(env.work, "echo one > a")
    elsewhere = put(env.home / "elsewhere/a", "old").parent
    with pytest.raises(SandboxError, match="resume it there"), copy_layer(elsewhere, "b", first.run):
        pass
    interrupt(first.apply)
    with pytest.raises(SandboxError, match="half applied"), copy_layer(env.work, "c", first.run):
        pass
    first.undo()
    with copy_layer(env.work, "d", first.run) as layer:
        assert (layer / "a").read_text() == "one\n"
    assert not first and Changes("d").apply().paths == ("a",)


def test_what_the_user_did_between_two_runs_is_still_a_conflict(env):
    env.host("echo old > a; echo old > b; mkdir gone")
    first = under_review(env.work, "echo new > a; echo new > b; rmdir gone")
    env.host("echo mine > a; echo mine > gone/mine")
    with copy_layer(env.work, "abc", first.run):
        pass
    assert [conflict["path"] for conflict in Changes("abc").summary()["conflicts"]] == ["a", "gone/mine"]


def test_replaying_changes_follows_no_symlink_that_appeared_since(env):
    outside = put(env.root / "outside/a", "before").parent
    env.host("mkdir folder; echo old > folder/a; echo old > file")
    first, before = under_review(env.work, "echo new > folder/a; echo new > file"), snapshot(outside)
    shutil.rmtree("folder")
    os.unlink("file")
    for name in ("folder", "file"):
        os.symlink(outside, name)
    with copy_layer(env.work, "abc", first.run) as layer:
        assert (layer / "folder/a").read_text() == (layer / "file").read_text() == "new\n"
    assert snapshot(outside) == before


def test_a_change_to_a_path_that_is_now_hidden_stays_held_but_out_of_the_layer(env):
    put(env.work / "a", "old")
    first = under_review(env.work, "echo new > a")
    with copy_layer(env.work, "abc", first.run, hide=["a"]) as layer:
        assert (layer / "a").read_text() == ""
    assert "+new" in Changes("abc").diff()


def test_a_file_that_the_user_has_put_in_place_of_a_folder_stays_a_conflict(env):
    os.mkdir("d")
    first = under_review(env.work, "touch d/new")
    env.host("rmdir d; echo precious > d")
    with copy_layer(env.work, "abc", first.run):
        pass
    with pytest.raises(SandboxError, match="conflict"):
        Changes("abc").apply()
