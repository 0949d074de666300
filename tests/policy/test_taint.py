"""Which paths count as a sandbox's work."""

import os

import pytest
from support.env import ok, put, sandbox_writing

from sandbox import PolicyError
from sandbox.policy.taint import Taint
from sandbox.policy.taint_store import Periods
from sandbox.util.pathnames import trace


def test_a_file_is_changed_by_a_sandbox_only_if_its_ctime_says_so(env):
    env.host("mkdir a b; touch before a/file b/file")
    with sandbox_writing(env.work):
        env.host("touch -d 2001-01-01 during; mv a moved")
    env.host("touch after ../outside")
    names = ["before", "during", "after", "moved/file", "b/file", "../outside"]
    changed = [name for name in names if Taint().was_changed(os.path.normpath(env.work / name))]
    assert changed == ["during", "moved/file"]
    assert not Taint().was_changed(f"{env.work}/moved/file", or_moved=False)


def test_a_file_time_in_whole_seconds_may_have_been_rounded_down(env, monkeypatch):
    monkeypatch.setattr(
        "sandbox.policy.taint_store.periods", lambda _: Periods(b"%019d %019d" % (10**10 + 5, 10**10 + 9))
    )
    with sandbox_writing(env.work):
        pass
    for time, expected in ((10**10, True), (10**10 + 1, False)):
        monkeypatch.setattr("sandbox.policy.taint.ctime", lambda _, time=time: time)
        assert Taint().was_changed(f"{env.work}/a") == expected


def test_a_symlink_is_planted_by_when_it_was_made_unless_it_is_trusted(env):
    env.host("ln -s x before")
    with sandbox_writing(env.work):
        env.host("ln -s x during")
    env.host("ln -s x after; touch x")

    def planted(taint, **options):
        names = ("before", "during", "after")
        return [name for name in names if taint.planted_link(trace(f"{env.work}/{name}"), **options)]

    assert planted(Taint(), strict=False) == ["during"]
    assert planted(Taint()) == ["during", "after"]
    assert planted(Taint([str(env.work)]), strict=False) == ["before", "during", "after"]
    ok(env.cli("trust", "during"))
    assert planted(Taint([str(env.work)])) == ["before", "after"]


def test_our_own_config_folder_is_never_tainted(env):
    with sandbox_writing(env.home):
        own, other = (put(env.home / f".config/{name}/config.toml", "") for name in ("sandbox", "other"))
    assert [Taint().was_changed(str(path)) for path in (own, other)] == [False, True]


def test_the_folder_that_the_shell_was_told_to_enter_is_checked(env, monkeypatch):
    with sandbox_writing(env.work):
        env.host("ln -s ~/.ssh docs")
    monkeypatch.chdir("docs")
    assert Taint().resolve(".") == f"{env.home}/.ssh"
    monkeypatch.setenv("PWD", f"{env.work}/docs")
    with pytest.raises(PolicyError, match="a sandbox could have made"):
        Taint().resolve(".")


def test_an_answer_is_remembered_only_for_that_ctime(env, monkeypatch):
    monkeypatch.setattr("sandbox.policy.taint._MANY_PERIODS", 0)
    path = put(env.work / "a", "")
    with sandbox_writing(env.work):
        assert not Taint().was_changed(str(path))
        with monkeypatch.context() as patch:
            patch.setattr("sandbox.policy.taint_store.periods", pytest.fail)
            assert not Taint().was_changed(str(path))
        put(path, "changed")
    assert Taint().was_changed(str(path))
