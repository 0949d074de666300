"""tests/conformance tries the limits on real engines."""

from unittest.mock import Mock

import pytest

from sandbox.backends.docker import limits
from sandbox.policy.models import Limits


def engine(rootless=False, **info):
    return Mock(native=True, rootless=rootless, info={"MemTotal": 2 << 30, "PidsLimit": True} | info)


def test_a_container_in_another_pid_namespace_gets_hints_in_place_of_counters():
    report = limits.report(engine(), Limits(pids=20), "id", 1 << 30)
    assert not report.cgroups and "20 processes" in next(report.hints("sh: Cannot fork", 2))


@pytest.mark.parametrize(
    ("each", "setting"),
    [
        (engine(), "PidsLimit"),
        (engine(PidsLimit=False), "Ulimits"),
        (engine(True, CgroupVersion="1", CgroupDriver="systemd"), "Ulimits"),
        (engine(True, CgroupVersion="2", CgroupDriver="systemd"), "PidsLimit"),
    ],
)
def test_processes_are_capped_by_a_cgroup_if_the_engine_has_one(each, setting):
    assert limits.settings(each, Limits()).keys() & {"PidsLimit", "Ulimits"} == {setting}


def test_a_virtual_machines_memory_and_the_disk_limit_bound_a_tmpfs():
    assert limits.tmpfs_size(engine(), Limits()) == 512 << 20
    assert limits.tmpfs_size(engine(), Limits(disk="8M")) == 8 << 20
