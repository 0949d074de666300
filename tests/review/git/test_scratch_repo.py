import os
from contextlib import contextmanager

import pytest
from support.env import put

from sandbox.filesystem import programs
from sandbox.review.blobs import BlobStore
from sandbox.review.entries import Change
from sandbox.review.git import scratch_repo
from sandbox.review.git.scratch_repo import GitError, ScratchRepo
from sandbox.review.safe_fs import NoFollowTree


@contextmanager
def scratch_for(env, added=(), replaced=()):
    blobs = BlobStore(env.root / "blobs")
    junk = blobs.add(b"[core]\npager = evil\n")
    changes = [Change(f"{env.work}/.git/{name}", None, junk) for name in added]
    changes += [Change(f"{env.work}/.git/{name}", junk, junk) for name in replaced]
    with (
        NoFollowTree([str(env.work)]) as host,
        ScratchRepo(host, blobs, f"{env.work}/.git", changes) as scratch,
    ):
        yield scratch


def fake_git(folder, script):
    return put(folder / "git", f"#!/bin/sh\n{script}\n", 0o755)


def test_git_runs_with_no_config_of_the_repository_the_user_or_the_environment(env, monkeypatch):
    env.repo()
    env.host("git config core.pager evil")
    monkeypatch.setenv("GIT_CONFIG_PARAMETERS", "'core.pager=evil'")
    with scratch_for(env) as scratch:
        assert scratch.git("config", "--list").split() == [
            "core.repositoryformatversion=1",
            "extensions.objectformat=sha1",
            "core.commitgraph=false",
            "core.multipackindex=false",
            "core.splitindex=false",
        ]
        # A test cannot write git's system-wide files, so it checks the variables that turn them off.
        variables = scratch.git("-c", "alias.variables=!env", "variables").split()
    assert {"GIT_CONFIG_NOSYSTEM=1", "GIT_ATTR_NOSYSTEM=1", "GIT_NO_REPLACE_OBJECTS=1"} <= set(variables)


def test_only_new_objects_are_borrowed_from_the_held_changes(env):
    env.repo()
    added = ["objects/aa/new", "hooks/reference-transaction", "info/grafts", "objects/info/commit-graph"]
    with scratch_for(env, added, replaced=["objects/bb/old"]) as scratch:
        links = [path for path in scratch.git_dir.rglob("*") if path.is_symlink()]
        assert links == [scratch.git_dir / "objects/aa/new"]


def test_a_newline_in_a_folders_name_cannot_add_another_object_store(env):
    env.repo()
    env.work = env.work.rename(env.home / "two\nlines")
    blob = env.host("git rev-parse :a.txt").strip()
    with scratch_for(env) as scratch:
        assert scratch.git("cat-file", "blob", blob) == "one\n"


def test_a_git_that_a_run_could_have_planted_is_not_used(env, monkeypatch):
    planted = fake_git(env.work / "bin", "echo planted")
    (env.root / "link-in").symlink_to(planted.parent)
    (env.work / "link-out").symlink_to(fake_git(env.root / "chosen", "echo chosen by the run").parent)
    fake_git(env.root / "relative", "echo relative")
    installed = fake_git(env.root / "installed", "echo installed")
    folders = [
        planted.parent,
        env.root / "link-in",
        env.work / "link-out",
        "../../relative",
        installed.parent,
    ]
    monkeypatch.setattr(programs, "SYSTEM_PATH", ())
    monkeypatch.setenv("PATH", ":".join([*map(str, folders), os.environ["PATH"]]))
    with scratch_for(env) as scratch:
        assert scratch.git("version") == "installed\n"


@pytest.mark.parametrize(
    ("limit", "value", "script"),
    [
        ("_TIMEOUT_SECONDS", 0.05, "exec /bin/sleep 10"),
        ("_MAX_OUTPUT_BYTES", 5, "echo 12345; exec /bin/sleep 10"),
    ],
    ids=["time", "output"],
)
def test_a_git_that_passes_a_limit_is_killed(env, monkeypatch, limit, value, script):
    fake_git(env.root / "bin", f'[ "$1" = quick ] && exec echo ok; {script}')
    monkeypatch.setattr(programs, "SYSTEM_PATH", (str(env.root / "bin"),))
    with scratch_for(env) as scratch:
        assert scratch.git("quick") == "ok\n"
        monkeypatch.setattr(scratch_repo, limit, value)
        with pytest.raises(GitError):
            scratch.git("slow")
