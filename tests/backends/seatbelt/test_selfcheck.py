"""The self-check's own logic, against a libSystem that answers by the evaluator."""

import json
import os
from contextlib import chdir
from dataclasses import replace
from types import SimpleNamespace

import pytest
from support import seatbelt as fake
from support.env import put

from sandbox.backends import selftest
from sandbox.backends.seatbelt import backend, probes, selfcheck
from sandbox.util.errors import UnavailableError


@pytest.fixture
def libc(env, monkeypatch):
    """The shell's part of the self-test passes, and the probes run in this process."""
    libc, run = fake.install(env, monkeypatch), selfcheck._Check._run

    def run_here(check, argv, stdin=b"", env=None):
        if not stdin:
            return run(check, argv, stdin, env)
        libc.profile = None
        with chdir(check._self_test.workspace):
            return json.dumps(probes.run(*json.loads(stdin))).encode()

    monkeypatch.setattr(selfcheck._Check, "_run_self_test", lambda *_: {"the shell's guards": True})
    monkeypatch.setattr(selfcheck._Check, "_run", run_here)
    monkeypatch.setattr(probes, "fcntl", SimpleNamespace(fcntl=libc.fcntl))
    return libc


def edit_profile(monkeypatch, old, new):
    def compile_edited(*arguments, original=selfcheck.compile_profile):
        profile = original(*arguments)
        assert old in profile.text
        return replace(profile, text=profile.text.replace(old, new))

    monkeypatch.setattr(selfcheck, "compile_profile", compile_edited)


def failure(env):
    with pytest.raises(UnavailableError) as raised:
        selfcheck.require(backend.PROGRAM)
    assert not (env.state / "seatbelt-checked").exists()
    return str(raised.value).removeprefix("a self-test of its guards failed: ")


def test_a_pass_is_quiet_and_holds_until_the_profile_or_a_check_changes(env, libc, monkeypatch, capsys):
    names = {path.name for path in selfcheck._SOURCES}
    assert names >= {"base.sbpl", "system.sbpl", "profile.py", "probes.py", "selftest.py", "seatbelt.py"}
    monkeypatch.setattr(selfcheck, "_SOURCES", [source := put(env.root / "source", "one")])
    selfcheck.require(backend.PROGRAM)
    assert capsys.readouterr().err == ""
    edit_profile(monkeypatch, "(deny process-info*)", "")
    selfcheck.require(backend.PROGRAM)
    source.write_text("two")
    with pytest.raises(UnavailableError):
        selfcheck.require(backend.PROGRAM)


@pytest.mark.parametrize(
    ("old", "new", "guard"),
    [
        ("(deny process-info*)", "", "the launcher's variables cannot be read"),
        ('"kern.proc.pid."', '"kern.proc"', "the launcher's variables cannot be read"),
        ("80 110", "110", "fcntl cannot truncate a file"),
        ("80 110", "80", "fcntl cannot move a file's blocks"),
        (
            "(deny file-clone (literal",
            "(allow file-clone (literal",
            "a hidden file cannot be cloned with its folder",
        ),
        ("(deny file-write* (regex", "(allow file-write* (regex", "a protected file cannot be hard-linked"),
        ('(global-name (param "JOB"))', "", "its processes can be found, to end them"),
        ('.libinfo"', '.libinfo" "com.apple.trustd.agent"', "trustd, which fetches URLs, is out of reach"),
    ],
)
def test_the_self_check_names_the_one_guard_that_is_missing(env, libc, monkeypatch, old, new, guard):
    edit_profile(monkeypatch, old, new)
    assert failure(env) == guard


def test_a_probe_whose_control_fails_does_not_pass(env, libc):
    libc.sysctl = lambda *_: -1
    assert failure(env) == "the launcher's variables cannot be read (which could not be tried)"


def test_the_shells_probes_do_not_pass_by_doing_nothing(env, monkeypatch):
    fake.install(env, monkeypatch)
    assert "outside the profile" not in failure(env)
    monkeypatch.setattr(selftest, "_SCRIPT", "echo > made; echo finished")
    assert failure(env) == "each guard is missed outside the profile"


def test_a_kernel_that_refuses_every_name_does_not_pass_for_closing_trustd(env, libc):
    libc.sandbox_check = lambda *_: 1
    assert "trustd" in failure(env)


def test_nothing_runs_if_the_hosts_processes_would_be_killed_with_the_sandboxs(env, libc):
    libc.sandbox_check = lambda *arguments: int(arguments[3].value.endswith((b".not", b".agent")))
    assert failure(env) == "no other process is taken for one of them"


def test_probes_that_crash_do_not_pass(env, monkeypatch):
    """They really do here, for want of macOS's functions."""
    fake.install(env, monkeypatch)
    monkeypatch.setattr(selfcheck._Check, "_run_self_test", lambda *_: {"the shell's guards": True})
    message = failure(env)
    assert message.startswith("its probes run\n") and "undefined symbol" in message


def test_a_tool_that_fails_only_inside_is_reported_once_and_stops_nothing(env, libc, monkeypatch, capsys):
    def sysconf(name):
        if not libc.allows("sysctl-read", "kern.sysv.semmns"):
            raise PermissionError

    outside_only = put(env.root / "tool", '#!/bin/sh\n[ ! -e /dev/fd/9 ] && exec "${0##*-}" "$@"', 0o755)
    for name in ("git", "curl"):
        (link := env.root / f"only-outside-{name}").symlink_to(outside_only)
        monkeypatch.setattr(selfcheck, f"_{name.upper()}", str(link))
    xcode_select = put(
        env.root / "select", "#!/bin/sh\necho /Volumes/Disk/Xcode.app/Contents/Developer", 0o755
    )
    monkeypatch.setattr(selfcheck, "_XCODE_SELECT", str(xcode_select))
    monkeypatch.setattr(os, "sysconf", lambda name, real=os.sysconf: sysconf(name) or real(name))
    edit_profile(monkeypatch, '"kern.sysv.semmns"', "")
    selfcheck.require(backend.PROGRAM), selfcheck.require(backend.PROGRAM)
    said = capsys.readouterr().err
    assert [said.count(part) for part in ("process pools", "--read /Volumes/Disk/Xcode.app\n", "curl")] == [
        1
    ] * 3
