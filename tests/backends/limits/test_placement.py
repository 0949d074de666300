"""Where a cgroup goes, in folders that imitate cgroup v2. tests/hosts tries the same under a real systemd."""

import os

import pytest
from support.env import put

from sandbox.backends.limits import cgroups, placement
from sandbox.backends.limits.cgroups import Hierarchy

SCOPE = "a new scope"


@pytest.fixture
def tree(tmp_path, monkeypatch):
    """Make the launcher's cgroup for a user who can write `writable` and what is below it."""

    def tree(own, writable="nothing", **files):
        hierarchy = Hierarchy(2, tmp_path, tmp_path / own)
        for folder in hierarchy.lineage:
            put(folder / "cgroup.controllers", "cpu memory pids")
        for name, value in files.items():
            put(hierarchy.own / name.replace("_", "."), value)
        monkeypatch.setattr(os, "getuid", lambda: 1000)
        monkeypatch.setattr(placement, "_is_writable", lambda path: path.is_relative_to(tmp_path / writable))
        return hierarchy

    return tree


@pytest.mark.parametrize(
    ("own", "writable", "files", "needed", "first"),
    [
        ("user.slice/user-1000.slice/session-1.scope", "nothing", {}, "pids", SCOPE),
        ("system.slice/a.service", "system.slice/a.service", {"memory_max": "9"}, "memory", "a.service"),
        ("system.slice/a.service/launcher", "system.slice/a.service", {}, "memory", "a.service"),
        ("system.slice/a.service/job", "system.slice/a.service", {"cpu_max": "1 2"}, "memory", "job"),
        ("user@1000.service/app.slice/a.scope", "user@1000.service", {}, "memory", SCOPE),
        ("system.slice/a.service", "nothing", {"memory_max": "9"}, "memory", SCOPE),
        ("system.slice/a.service", "nothing", {"memory_max": "9"}, "pids", None),
    ],
)
def test_the_first_choice(tree, own, writable, files, needed, first):
    found = next(placement.parents(tree(own, writable, **files), {needed}, lambda: SCOPE), None)
    assert getattr(found, "name", found) == first


@pytest.mark.parametrize(("requested", "enforced"), [(10, 10), (99, 50)])
def test_a_cgroup_elsewhere_keeps_the_lowest_of_the_launchers_limits(tree, tmp_path, requested, enforced):
    hierarchy = tree("a.slice/a.service", pids_max="70", memory_max="4096", cpu_max="5000 10000")
    put(tmp_path / "a.slice/pids.max", "50")
    folder = tmp_path / "run"
    assert placement.create(folder, hierarchy, {"pids": requested}) == {"pids": enforced}
    written = [int((folder / f"{name}.max").read_text()) for name in ("pids", "memory", "cpu")]
    assert written == [enforced, 4096, 50_000]


def test_a_limit_that_cannot_be_copied_is_not_left(tree, tmp_path):
    hierarchy = tree("a.service", io_max="8:0 wbps=1000")
    with pytest.raises(PermissionError):
        placement.create(tmp_path / "run", hierarchy, {"memory": 4096})
    assert placement.create(hierarchy.own / "run", hierarchy, {"memory": 4096})


@pytest.mark.parametrize(("second", "is_used"), [("run.scope", True), ("session.scope", False)])
def test_a_systemd_scope_counts_only_once_every_process_is_in_it(tmp_path, monkeypatch, second, is_used):
    units = {1: "run.scope", 2: second}
    monkeypatch.setattr(
        cgroups, "hierarchies", lambda pid: {"pids": Hierarchy(2, tmp_path, tmp_path / units[pid])}
    )
    monkeypatch.setattr(placement.time, "sleep", lambda _: None)
    assert placement.new_scope("/bin/true", "run.scope", [1, 2]) == (
        tmp_path / "run.scope" if is_used else None
    )
