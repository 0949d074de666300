import os

import pytest
from review.helpers import FILE, flags, from_archive, under_review
from support.env import ok

from sandbox import SandboxError
from sandbox.review.entries import Change


def test_byte_code_is_never_applied_and_that_is_said(review_env):
    caches = ["__pycache__/a.cpython-313.pyc", "sub/__PYCACHE__/data", "a.pyc", "init.elc", ".zshrc.zwc"]
    ok(
        review_env.sh(
            f"mkdir -p __pycache__ sub/__PYCACHE__; touch a.py {' '.join(caches)}; ln -s . sub/__pycache__"
        )
    )
    assert "Byte-code caches are never applied" in ok(review_env.cli("diff"))
    assert "never applied" in review_env.cli("apply", "a.pyc").stderr
    assert "left out 6 byte-code files" in review_env.cli("apply", "--flagged", "--overwrite").stderr
    assert review_env.host("find . -mindepth 1 | sort").split() == ["./a.py", "./sub"]
    assert "no held changes" in review_env.cli("diff").stderr


def test_byte_code_alone_is_not_held_and_deleting_it_is_an_ordinary_change(env):
    env.host("mkdir -p old/__pycache__; touch old/__pycache__/a.pyc")
    assert not under_review(env.work, "mkdir __pycache__; touch __pycache__/a.pyc")
    under_review(env.work, "rm -r old").apply()
    assert os.listdir(env.work) == []


def test_byte_code_from_an_archive_is_left_out_too(env):
    changes = from_archive(env, [Change("a.pyc", None, FILE)])
    assert "There is nothing to apply" in changes.diff() and changes.apply().bytecode == ("a.pyc",)
    with pytest.raises(SandboxError, match="holds no changes"):
        changes.apply()


def test_a_commit_with_byte_code_is_flagged(env):
    env.repo()
    changes = under_review(env.work, "touch a.pyc; git add a.pyc; git commit -qm x")
    assert "a.pyc (it is byte code)" in flags(changes)[".git"]


def test_moving_byte_code_that_has_no_source_does_not_lose_it(env):
    env.host("mkdir -p old/__pycache__; touch old/legacy.pyc old/__pycache__/a.pyc")
    assert list(under_review(env.work, "mv old new").apply().held_back) == ["old/legacy.pyc"]
