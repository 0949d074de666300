import os

import pytest
from support.env import put

from sandbox.filesystem import globs
from sandbox.filesystem.mounts import Mount, Mounts
from sandbox.filesystem.plan import build_mount_plan
from sandbox.policy.models import Filesystem
from sandbox.util.errors import PolicyError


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


@pytest.mark.parametrize(
    "rest",
    [
        "*.{pem,key}",
        "*.[pP]em",
        "{a,d/b}.pem",
        "d/*.pem",
        "[!b].p?m",
        "[[:alpha:]].pem",
        "*.{p{e,a}m,x}",
        "\\a.pem",
    ],
)
def test_a_search_finds_just_what_the_glob_matches(tmp_path, rest):
    files = [
        str(put(tmp_path / name, "")) for name in ("a.pem", "a.key", "d/b.pem", "e/d/c.pem", "d/e/a.pem")
    ]
    expected = {file for file in files if globs.covers(f"/**/{rest}", "/", file)}
    assert expected and set(expand(f"/**/{rest}", tmp_path)) == expected


def test_only_what_the_sandbox_can_see_is_searched(tmp_path, monkeypatch):
    names = ("work/d/.env", "grant/.env", "one/.env", "other/.env", "grant/home/.env")
    files = [str(put(tmp_path / name, "")) for name in names]
    mounts = [Mount(path, "read", "grant", "") for path in (f"{tmp_path}/grant", files[2])]
    mounts.append(Mount(f"{tmp_path}/grant/home", "scratch", "private", ""))
    listed, scandir = [], os.scandir
    monkeypatch.setattr(os, "scandir", lambda folder: listed.append(folder) or scandir(folder))
    assert set(expand("/**/.env", tmp_path / "work", *mounts)) == set(files[:3])
    assert {os.path.relpath(folder, tmp_path) for folder in listed} == {"work", "work/d", "grant"}


def test_a_glob_hides_a_grant_that_lies_in_a_match_and_settings_that_are_not_mounted(env):
    data = put(env.home / "x/private/data/file", "").parent
    npmrc, other = (str(put(env.home / name, "text")) for name in (".npmrc", ".other"))
    policy = Filesystem(read=[str(data)], hide=["~/**/private", "~/**/.npm*"])
    plan = build_mount_plan(policy, env.work, env.environ)
    assert not plan.mounts.is_visible(str(data))
    assert (plan.settings_source.read(npmrc), plan.settings_source.read(other)) == (None, b"text")


def test_too_many_matches_are_refused_unless_their_folder_is_hidden(env, monkeypatch):
    monkeypatch.setattr(globs, "MAX_MOUNTS", 3)
    for number in range(4):
        put(env.work / f"keys/{number}.key", "")
    for key in ("hide", "protect"):
        with pytest.raises(PolicyError, match=r"\*\.key needs more than 3 mounts"):
            build_mount_plan(Filesystem(**{key: ["*.key"]}), env.work, env.environ)
    build_mount_plan(Filesystem(hide=["*.key", "keys"]), env.work, env.environ)
