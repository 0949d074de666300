"""Mounts that are added to a running sandbox."""

import os

import pytest

from sandbox import SandboxError
from sandbox.backends.bubblewrap import remount


def test_a_remount_follows_no_symlink(tmp_path, monkeypatch):
    root, mounted = tmp_path.resolve(), []
    (root / "folder/real").mkdir(parents=True)
    (root / "link").symlink_to("folder")
    monkeypatch.chdir("/proc")
    monkeypatch.setattr(remount, "_mount", lambda source, target, *_: mounted.append(os.readlink(target)))
    for path in ("link", "link/real"):
        with pytest.raises(OSError, match="symlink"):
            remount._mount_over("read", f"{root}/{path}")
    remount._mount_over("read", f"{root}/folder/real")
    assert mounted == [f"{root}/folder/real"]


def test_it_is_an_error_if_the_device_nodes_cannot_be_protected():
    with pytest.raises(SandboxError, match="device nodes"):
        remount.protect_devices(-1)  # No such process, so there is no namespace to join.
