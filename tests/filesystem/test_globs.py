import os

import pytest
from support.env import put

from sandbox.filesystem import globs
from sandbox.filesystem.mounts import Mount, Mounts


def expand(pattern, workspace, *more):
    mounts = [Mount(str(workspace), "write", "workspace", ""), *more]
    return globs.Search(Mounts({mount.path: mount for mount in mounts}), str(workspace)).expand(pattern)


@pytest.mark.parametrize(
    ("pattern", "expected"),
    [
        ("*.pem", ".hidden/.b.pem a.pem node_modules/1/2/3/4/c.pem"),
        ("./*.pem", "a.pem"),
        ("*/.b.*", ".hidden/.b.pem"),
        ("a.{pem,key}", "a.key a.pem"),
        ("node_modules/**", "node_modules"),
        ("[id].txt", "[id].txt"),
        ("missing", ""),
    ],
)
def test_a_glob_matches_dot_files_at_any_depth_and_follows_no_symlink(tmp_path, pattern, expected):
    for name in ("a.pem", "a.key", ".hidden/.b.pem", "node_modules/1/2/3/4/c.pem", "[id].txt"):
        put(tmp_path / name, "")
    (tmp_path / "link").symlink_to(".hidden")
    matches = expand(pattern, tmp_path)
    assert sorted(os.path.relpath(path, tmp_path) for path in matches) == expected.split()


def test_a_file_that_is_named_like_a_glob_does_not_end_its_other_matches(tmp_path):
    files = {str(put(tmp_path / name, "")) for name in ("*.pem", "a.pem")}
    assert set(expand("*.pem", tmp_path)) == files
