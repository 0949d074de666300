import os

import pytest
from support.env import SECRET, put

from sandbox.review.blobs import BlobStore
from sandbox.review.entries import Entry
from sandbox.review.safe_fs import NoFollowTree


@pytest.fixture
def tree(tmp_path):
    secret, root = put(tmp_path / "outside/secret", SECRET), tmp_path / "root"
    put(root / "folder/file", "content")
    (root / "folder-link").symlink_to(secret.parent)
    (root / "file-link").symlink_to(secret)
    os.mkfifo(root / "fifo")
    with NoFollowTree({"/w": str(root)}) as tree:
        yield tree


def test_no_symlink_is_followed_at_any_point_of_a_path(tree):
    assert tree.read("/w/folder/file", 100) == b"content" and tree.names("/w/folder") == ["file"]
    assert tree.read("/w/folder-link/secret", 100) == b"" and tree.names("/w/folder-link") == []
    assert tree.entry("/w/file-link").kind == "link"
    with pytest.raises(OSError):
        tree.open("/w/file-link")


def test_a_path_under_no_root_is_absent(tree, tmp_path):
    assert tree.status("/w/folder") and not tree.status(f"{tmp_path}/outside/secret")


@pytest.mark.timeout(15)
def test_only_regular_files_are_read_and_a_fifo_does_not_block(tree):
    assert tree.read("/w/folder/file", 4) == b"cont" and tree.read("/w/fifo", 100) == b""
    with pytest.raises(OSError, match="not a regular file"):
        tree.open("/w/fifo")


def test_folders_nested_without_end_are_refused(tree):
    assert tree.names("/w" + "/a" * 2000) == []
    with pytest.raises(OSError, match="nested too deeply"):
        tree.names("/w" + "/a" * 2100)


def test_a_file_swapped_for_a_symlink_does_not_bring_its_target_into_the_store(tree, tmp_path):
    blobs, entry = BlobStore(tmp_path / "blobs"), Entry("file", 0o644, 100)
    assert blobs.read(blobs.link(tree, "/w/folder/file", entry), 100) == b"content"
    with pytest.raises(OSError):
        blobs.read(blobs.link(tree, "/w/file-link", entry), 100)


def test_a_walk_of_a_deep_tree_opens_each_folder_about_once(tmp_path, monkeypatch):
    paths = [f"{tmp_path}{'/a' * depth}" for depth in range(1, 301)]
    os.makedirs(paths[-1])
    opened, real_open = [], os.open
    monkeypatch.setattr(
        os, "open", lambda *args, **options: opened.append(args) or real_open(*args, **options)
    )
    with NoFollowTree([str(tmp_path)]) as tree:
        assert all(map(tree.status, [*paths, *reversed(paths)]))
    assert len(opened) < 5 * len(paths)
