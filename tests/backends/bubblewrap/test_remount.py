"""Mounts that are added to a sandbox that has started."""

import os

import pytest

from sandbox.backends.bubblewrap import mount_calls, remount


@pytest.mark.parametrize("kind", ["read", "write", "hide", "blank", "freeze"])
def test_a_remount_follows_no_symlink(tmp_path, monkeypatch, kind):
    root, mounted = tmp_path.resolve(), set()
    (root / "folder/real").mkdir(parents=True)
    (root / "link").symlink_to("folder")
    monkeypatch.chdir("/proc")
    for module in (remount, mount_calls):
        monkeypatch.setattr(module, "mount", lambda source, target, *_: mounted.add(os.readlink(target)))
    for path in ("link", "link/real"):
        assert "symlink" in remount.apply([(kind, f"{root}/{path}"), (kind, f"{root}/folder")])[""]
    assert remount.apply([(kind, f"{root}/folder/real")]) == {}
    assert mounted == {f"{root}/folder/real"}
