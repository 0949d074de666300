import os

import pytest
from review.helpers import copy_layer
from support.env import SECRET, put
from support.trees import snapshot

from sandbox import Changes
from sandbox.review.copy_layer import _copy_leaf


def test_the_copy_has_nothing_hidden_and_nothing_from_behind_a_symlink(env):
    env.host("echo x > a; ln -s ../.ssh keys; mkfifo fifo")
    put(env.work / ".env", SECRET)
    put(env.work / "private/key", SECRET)
    with copy_layer(env.work, "abc", hide=["private"]) as layer:
        copied = {path: content for path, (_, content) in snapshot(layer).items()}
    assert copied == {"a": b"x\n", "keys": "../.ssh", ".env": b"", "private": None}


def test_a_file_swapped_for_a_symlink_while_it_is_copied_is_not_followed(env):
    env.host("mkdir copy; echo x > file; ln -s ../.ssh/id_ed25519 swapped")
    source, target = os.open(".", os.O_RDONLY), os.open("copy", os.O_RDONLY)
    for descriptor in (source, target):
        env.cleanup.callback(os.close, descriptor)
    assert _copy_leaf("file", source, target, os.lstat("file"))
    with pytest.raises(OSError):
        _copy_leaf("swapped", source, target, os.lstat("file"))
    assert os.listdir("copy") == ["file"]


def test_an_edit_that_keeps_the_size_and_the_mtime_is_detected(env):
    before = put(env.work / "a", "old").stat()
    with copy_layer(env.work, "abc") as layer:
        put(layer / "a", "new")
        os.utime(layer / "a", ns=(before.st_atime_ns, before.st_mtime_ns))
    assert Changes("abc").apply().paths == ("a",)
