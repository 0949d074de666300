"""These tests need root."""

import os

from support.env import put

from sandbox.backends.docker import chown


def job(top, **more):
    status = top.stat()
    return {
        "tops": {str(top): [status.st_dev, status.st_ino]},
        "skipped": [],
        "foreign": [],
        "since": 0,
    } | more


def test_no_symlink_is_followed_and_a_skipped_path_is_left(tmp_path):
    outside, inner, skipped = (put(tmp_path / name, "") for name in ("out/file", "top/a/b", "top/skipped"))
    (tmp_path / "top/link").symlink_to(outside.parent)
    chown.hand_over(job(tmp_path / "top", skipped=[str(skipped)]), 4321, 4321)
    assert [path.lstat().st_uid for path in (inner, tmp_path / "top/link")] == [4321, 4321]
    assert [path.stat().st_uid for path in (outside, outside.parent, skipped)] == [0, 0, 0]


def test_a_folder_that_has_taken_the_place_of_the_planned_one_is_left(tmp_path):
    planned, other = job(put(tmp_path / "top/file", "").parent), put(tmp_path / "other/file", "")
    os.rename(tmp_path / "top", tmp_path / "old")
    os.rename(other.parent, tmp_path / "top")
    chown.hand_over(planned, 4321, 4321)
    assert (tmp_path / "top/file").stat().st_uid == 0
