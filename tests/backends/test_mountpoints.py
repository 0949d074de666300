"""Symlink attacks on mount points: planted by an earlier run, or swapped in while a sandbox starts (TOCTOU)."""

import os
from types import SimpleNamespace

import pytest
from support.env import SECRET, put

from sandbox import Policy, Sandbox, SandboxError
from sandbox.backends import masks, mountpoints
from sandbox.filesystem.mounts import Mount, Mounts


def mounts_of(*mounts):
    return Mounts({mount.path: mount for mount in mounts})


@pytest.mark.parametrize("role", ["private", "workspace"])
def test_a_symlink_on_the_way_to_a_mount_point_is_removed_from_a_kept_home_and_else_refused(tmp_path, role):
    mounts = mounts_of(
        Mount("/top", "write", role, "", str(tmp_path)),
        Mount("/top/a/file", "read", "grant", "", folder=False),
    )
    path = put(tmp_path / "a/file", "")
    mountpoints.check_mount_targets(mounts)
    path.unlink()
    path.symlink_to("elsewhere")
    if role == "private":
        mountpoints.check_mount_targets(mounts)
    else:
        with pytest.raises(SandboxError, match="in the way"):
            mountpoints.check_mount_targets(mounts)
    assert path.is_symlink() == (role != "private")


@pytest.mark.parametrize(
    ("name", "access", "role"),
    [
        ("file", "blank", "hidden"),
        ("file", "hide", "hidden"),
        ("folder", "hide", "hidden"),
        ("link/inner", "read", "protected"),
        ("missing", "read", "protected"),
    ],
)
def test_verification_fails_for_a_mount_that_is_not_in_place(env, name, access, role):
    """This process plays the sandbox: it sees the host's files, as if nothing had been mounted over them."""
    put(env.work / "file", "")
    put(env.work / "folder/inner/file", "")
    (env.work / "link").symlink_to("folder")
    mounts = mounts_of(
        Mount(str(env.work), "write", "workspace", ""),
        Mount(f"{env.work}/folder/inner", "read", "protected", ""),
    )
    mountpoints.verify(SimpleNamespace(mounts=mounts), (), os.getpid())
    mounts.add(Mount(f"{env.work}/{name}", access, role, "", folder=name != "file"))
    masks.create(mounts)
    with pytest.raises(SandboxError, match=f"{name} was replaced"):
        mountpoints.verify(SimpleNamespace(mounts=mounts), (), os.getpid())


@pytest.mark.parametrize("swapped", ["shared/data", "shared"])
def test_nothing_runs_if_a_grant_is_swapped_for_a_symlink_during_the_start(env, monkeypatch, swapped):
    root = env.root
    put(root / "shared/data/file", "granted")
    put(root / "private/shared/data/file", SECRET)
    policy = Policy(filesystem={"read": [f"{root}/shared/data"]})
    with Sandbox(policy) as box:
        assert box.read_file(root / "shared/data/file") == b"granted"

    def swap(_):
        (root / swapped).rename(root / "moved")
        (root / swapped).symlink_to(os.path.relpath(root / "private" / swapped, (root / swapped).parent))

    monkeypatch.setattr(mountpoints, "check_mount_targets", swap)  # The last step before the mounts are made.
    with pytest.raises(SandboxError, match="data was replaced while the sandbox was starting"):
        Sandbox(policy).close()
