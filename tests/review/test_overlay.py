import os

import pytest

from sandbox.review import overlay
from sandbox.util import mountinfo


@pytest.mark.parametrize(
    ("mounts", "store", "supported"),
    [
        pytest.param({}, "state", True, id="ordinary"),
        pytest.param({"state": "nfs"}, "state", False, id="store-on-nfs"),
        pytest.param({"work": "fuse"}, "state", False, id="workspace-on-fuse"),
        pytest.param({"work/inner": "ext4"}, "state", False, id="inner-mount"),
        pytest.param({}, "work/state", False, id="store-in-workspace"),
    ],
)
def test_an_overlay_is_used_only_where_it_is_reliable(tmp_path, monkeypatch, mounts, store, supported):
    (tmp_path / "work").mkdir()
    kinds = {"/": "ext4"} | {f"{tmp_path}/{name}": kind for name, kind in mounts.items()}
    table = [mountinfo.MountEntry("/", path, False, kind, []) for path, kind in kinds.items()]
    monkeypatch.setattr(mountinfo, "read", lambda _: table)
    assert overlay.is_supported(f"{tmp_path}/work", f"{tmp_path}/{store}") == supported
    other_user = os.getuid() + 1
    monkeypatch.setattr(os, "getuid", lambda: other_user)
    assert not overlay.is_supported(f"{tmp_path}/work", f"{tmp_path}/{store}")
