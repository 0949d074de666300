"""The index is read as git reads it."""

import random
import struct

import pytest
from support.env import put

from sandbox.filesystem import gitindex
from sandbox.filesystem.gitindex import GitIndex

LONG = "/".join(["d" * 200] * 21)  # Its length does not fit in an entry's flags.
FORMATS = {
    "2": ("", ""),
    "3": ("", "git update-index --skip-worktree a/file"),
    "4": ("", "git update-index --index-version 4"),
    "sha256": ("--object-format=sha256", ""),
    "blocks": ("", "git -c index.threads=3 update-index --index-version 4"),
}


def repository(env, init_flags=""):
    for name in ("a/file", "a/.env", "b/sandbox.toml", "b/my-sandbox.toml"):
        put(env.work / name, name)
    env.host(f"git init -q {init_flags}; git add .; git commit -qm first")
    for name in ("a/link", LONG, "z"):
        env.host(f"git update-index --add --cacheinfo 160000,$(git rev-parse HEAD),{name}")
    return GitIndex(f"{env.work}/.git")


@pytest.mark.parametrize("case", FORMATS)
def test_each_format_gives_the_names_that_git_lists(env, case):
    index = repository(env, FORMATS[case][0])
    env.host(FORMATS[case][1])
    assert {"a/link", LONG, "z"} <= set(index.summary.gitlinks) and "a/file" not in index.summary.gitlinks
    assert set(index.summary.configs) == {"b/sandbox.toml"}
    for name in ("a/.env", "a/file"):
        assert index.content_id(name) == env.host(f"git rev-parse :{name}").strip()
    assert index.content_id("file") is None and index.lists_below("a") and not index.lists_below("a/fi")


def test_a_split_index_hides_no_gitlink(env):
    repository(env)
    env.host("git update-index --split-index")
    assert "z" in GitIndex(f"{env.work}/.git").summary.gitlinks
    env.host(
        "git -c splitIndex.maxPercentChange=100 update-index --cacheinfo 160000,$(git rev-parse HEAD),a/file"
    )
    assert "a/file" in GitIndex(f"{env.work}/.git").summary.gitlinks


def entry(name, mode=0o100644):
    fixed = struct.pack("!24xI12x20xH", mode, len(name)) + name
    return fixed + bytes(8 - len(fixed) % 8)


def test_a_forged_index_hides_no_gitlink(env):
    odd = entry(b"odd-mode", 0o160644) + entry(b"cut\0here", 0o160000)
    body = b"DIRC" + struct.pack("!II", 2, 2) + odd + entry(b"by-table", 0o160000)
    table = b"IEOT" + struct.pack("!IIII", 12, 1, 12 + len(odd), 1)
    (env.work / "index").write_bytes(body + table + b"EOIE" + struct.pack("!II40x", 24, len(body)))
    assert GitIndex(str(env.work)).summary.gitlinks == ["odd-mode", "cut", "by-table"]


@pytest.mark.parametrize("case", FORMATS)
def test_a_damaged_index_raises_nothing(env, case):
    index = repository(env, FORMATS[case][0])
    env.host(FORMATS[case][1])
    path, generator = env.work / ".git/index", random.Random(case)
    original = path.read_bytes()
    for _ in range(300):
        data = bytearray(original[: generator.choice([len(original), generator.randrange(1, len(original))])])
        for _ in range(4):
            data[generator.randrange(-min(len(data), 90), min(len(data), 300))] = generator.randrange(256)
        path.write_bytes(data)
        assert isinstance(GitIndex(index.git_dir).summary.gitlinks, list)
        GitIndex(index.git_dir).content_id("a/file")


def test_the_summary_is_cached_until_the_index_changes(env, monkeypatch):
    monkeypatch.setattr(gitindex, "_MIN_BYTES_TO_CACHE", 0)
    monkeypatch.setattr(gitindex, "is_cacheable", lambda *_: True)
    index = repository(env)
    with monkeypatch.context() as patch:
        expected = index.summary
        patch.setattr(GitIndex, "_summarise", None)
        assert GitIndex(index.git_dir).summary == expected
    # In place, with the same size and times.
    env.host("cp -p .git/index old; sed s,a/link,a/evil, old > .git/index; touch -r old .git/index")
    assert "a/evil" in GitIndex(index.git_dir).summary.gitlinks
