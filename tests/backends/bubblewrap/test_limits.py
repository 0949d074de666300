"""Where no cgroup can be made, a limit is refused, or weakened with the user's consent. It is never dropped."""

import os
import resource
import subprocess
from unittest.mock import Mock

import pytest

from sandbox import Policy, SandboxError
from sandbox.backends.bubblewrap.limits import Limiter
from sandbox.backends.limits import cgroups, defaults


@pytest.fixture
def limit(monkeypatch):
    """Limits a waiting process as if by the user `uid` on Linux `release`. Returns its pid and the run's context."""
    monkeypatch.setattr(cgroups, "hierarchies", dict)

    def limit(uid=1000, release="6.1.0", **limits):
        context = Mock()
        with monkeypatch.context() as patch:
            patch.setattr(os, "getuid", lambda: uid)
            patch.setattr(os, "uname", lambda: Mock(release=release))
            Limiter(Policy(limits=limits).limits, "run", context).apply([process.pid], 1, lambda _: None)
        return process.pid, context

    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as process:
        yield limit


@pytest.mark.parametrize(
    "settings",
    [
        {"memory": "1G"},
        {"cpus": 1},
        {"pids": 50, "release": "5.13.0"},
        {"pids": 50, "uid": 0, "allow_weaker": True},
    ],
)
def test_a_limit_without_a_cgroup_is_refused(limit, settings):
    with pytest.raises(SandboxError, match=f"--{next(iter(settings))} needs a cgroup"):
        limit(**settings)


def test_weaker_limits_are_applied_logged_and_announced(limit):
    pid, context = limit(memory="1G", cpus=1, allow_weaker=True)
    assert resource.prlimit(pid, resource.RLIMIT_DATA) == (1 << 30, 1 << 30)
    assert len(os.sched_getaffinity(pid)) == 1
    assert [call.args for call in context.log_guard.mock_calls] == [
        ("--cpus", "weakened"),
        ("--memory", "weakened"),
    ]
    assert context.warn.call_count == 2


def test_with_no_flags_the_processes_are_capped_by_an_rlimit(limit):
    pid, context = limit()
    assert resource.prlimit(pid, resource.RLIMIT_NPROC)[1] == defaults.processes({}) + 1
    assert not context.warn.called


def test_the_process_limit_needs_no_cgroup_on_a_recent_kernel(limit):
    pid, context = limit(pids=50, release="5.14.0")
    assert resource.prlimit(pid, resource.RLIMIT_NPROC) == (51, 51) and not context.warn.called
