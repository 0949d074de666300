import os

import pytest
from support.env import put

from sandbox.util.files import open_folder, remove_tree


def test_remove_tree_follows_no_symlink(tmp_path):
    outside = put(tmp_path / "outside/file", "kept")
    top = put(tmp_path / "top/file", "").parent
    (top / "link").symlink_to(outside.parent)
    remove_tree(top)
    assert not top.exists() and outside.read_text() == "kept"


def test_remove_tree_copes_with_unreadable_folders_and_paths_longer_than_path_max(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("top", *["x" * 200] * 30):
        os.mkdir(name)
        os.chdir(name)
    os.mkdir("unreadable", 0)
    os.chdir(tmp_path)
    remove_tree(tmp_path / "top")
    assert os.listdir(tmp_path) == []


def test_a_folder_is_not_opened_through_a_symlink(tmp_path):
    (tmp_path / "real/inner").mkdir(parents=True)
    (tmp_path / "link").symlink_to("real")
    os.close(open_folder(f"{tmp_path}/real/inner"))
    with pytest.raises(NotADirectoryError):
        open_folder(f"{tmp_path}/link/inner")


def test_a_symlink_at_the_top_is_removed_and_not_followed(tmp_path):
    (tmp_path / "real/inner").mkdir(parents=True)
    (tmp_path / "link").symlink_to("real")
    remove_tree(tmp_path / "link")
    assert os.listdir(tmp_path) == ["real"] and (tmp_path / "real/inner").exists()
