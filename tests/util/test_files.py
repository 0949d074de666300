import os

from support.env import put

from sandbox.util.files import remove_tree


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
