import random

import pytest
from review.helpers import flags, under_review
from support.env import put

from sandbox.review import content, overview, risky_commits

JUNK = b"\0" + random.Random(0).randbytes(3000)


@pytest.mark.parametrize(
    ("name", "mode", "start", "is_text"),
    [
        pytest.param("notes.unknown", 0o644, b"\0" + b"a line of text\n" * 600, True, id="mostly-text"),
        pytest.param("tool.unknown", 0o644, b"#!/bin/sh", True, id="shebang"),
        pytest.param("tool.unknown", 0o755, b"echo hi; exit\n", True, id="executable"),
        pytest.param("tool", 0o644, b"echo hi; exit\n", True, id="no-suffix"),
        pytest.param("lib/a.JS", 0o644, b"/*", True, id="source"),
        pytest.param("Makefile", 0o644, b"#", True, id="source-name"),
        pytest.param("logo.png", 0o644, b"\x89PNG\r\n\x1a\n", False, id="image"),
        pytest.param("program", 0o755, b"\x7fELF\2\1\1", False, id="compiled"),
    ],
)
def test_junk_does_not_make_code_binary(name, mode, start, is_text):
    assert content.is_text(name, mode, start + JUNK) == is_text


def test_an_edit_to_text_is_shown_whatever_it_adds_and_a_binary_file_says_that_it_is_not(env):
    env.host("echo 'echo a' | tee build.sh edited.unknown")
    (env.work / "junk").write_bytes(JUNK)
    script = r"""printf '#\0\necho first\n' >> build.sh; cp junk logo.png
        printf '\necho second\n' | cat junk - >> edited.unknown"""
    diff = under_review(env.work, script).diff()
    assert "+#\\x00\n+echo first\n" in diff and "+echo second\n" in diff
    assert "logo.png  3,001 bytes, not shown" in diff


@pytest.fixture
def small_limit(monkeypatch):
    for module in (content, overview, risky_commits):
        monkeypatch.setattr(module, "MAX_SHOWN_BYTES", 1000)


def test_text_that_is_too_large_to_show_is_flagged_unless_the_user_ignores_it(env, small_limit):
    put(env.work / ".gitignore", "out\n")
    (env.work / "junk").write_bytes(JUNK)
    changes = under_review(
        env.work, "mkdir out; seq 500 | tee padded.sh out/log; seq 5 > small; cp junk a.png"
    )
    assert flags(changes) == {"padded.sh": "it is text, and too large for a diff to show"}


def test_a_commit_cannot_hide_a_version_by_its_size(env, small_limit):
    env.repo()
    (env.work / "junk").write_bytes(JUNK)
    assert flags(under_review(env.work, "cp junk a.png; git add a.png; git commit -qm x")) == {}
    changes = under_review(env.work, "seq 500 >> a.txt; git commit -qam x; echo two > a.txt")
    assert "a.txt (it is too large" in flags(changes)[".git"]


def test_the_new_content_is_shown_though_the_old_is_too_large(env, small_limit):
    env.host("seq 500 > a")
    assert "+payload" in under_review(env.work, "echo payload > a").diff()
