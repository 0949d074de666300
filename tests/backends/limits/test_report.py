import pytest
from support.env import put

from sandbox import Policy
from sandbox.backends.limits import report
from sandbox.backends.limits.report import LimitReport


@pytest.mark.parametrize(
    ("errors", "flag"),
    [
        ("sh: 0: Cannot fork", "--pids"),
        ("bash: fork: retry: Resource temporarily unavailable", "--pids"),
        ("self.pid = os.fork()\nBlockingIOError: [Errno 11] Resource temporarily unavailable", "--pids"),
        ("java.lang.OutOfMemoryError: unable to create native thread", "--pids"),
        (
            "Unexpected bus error encountered in worker. This might be caused by insufficient shared memory",
            "--memory",
        ),
        ("read: Resource temporarily unavailable", None),
        ("cp: error writing 'x': No space left on device", None),
    ],
)
def test_a_limit_without_a_counter_is_recognised_by_its_error(errors, flag):
    hints = LimitReport(Policy().limits, 1 << 30, pids=8192).hints(errors, 1)
    assert [hint.split()[-1] for hint in hints] == [flag] * bool(flag)


def test_a_kill_is_blamed_on_memory_only_if_the_kernel_has_counted_one(monkeypatch):
    limits = LimitReport(Policy().limits, 1 << 30, _oom_kills=3)
    for count, hints in ((3, 0), (4, 1), (4, 0)):
        monkeypatch.setattr(report, "_machines_oom_kills", lambda count=count: count)
        assert len(list(limits.hints("", 137))) == hints


@pytest.mark.parametrize(
    ("own_ooms", "in_force", "cause"), [(1, 64, "--memory"), (0, 64, "service"), (1, 32, "service")]
)
def test_a_larger_limit_is_suggested_only_if_it_would_help(tmp_path, own_ooms, in_force, cause):
    put(tmp_path / "memory.events", f"oom {own_ooms}\noom_kill 1\n")
    limits = Policy(limits={"memory": "64M"}).limits
    [(_, message)] = LimitReport(limits, 1, memory=in_force << 20, cgroups={"memory": tmp_path}).newly_met()
    assert cause in message
