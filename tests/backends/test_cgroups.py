"""The cgroup files that are written, in a folder that imitates cgroup v2. The conformance tests use the kernel's."""

import os
from pathlib import Path

import pytest
from support.env import put

from sandbox.backends import cgroups
from sandbox.backends.cgroups import Cgroups, Hierarchy


def test_the_memory_limit_cannot_be_evaded_through_swap(tmp_path):
    for version, swap_file, value in (
        (2, "memory.swap.max", "0"),
        (1, "memory.memsw.limit_in_bytes", "4096"),
    ):
        folder = tmp_path / f"v{version}"
        Cgroups().create("memory", 4096, folder, Hierarchy(version, tmp_path, tmp_path), [1])
        assert (folder / swap_file).read_text() == value


@pytest.mark.parametrize(("requested", "enforced"), [(10, "10"), (99, "50")])
def test_a_cgroup_beside_the_launchers_keeps_the_launchers_limits(tmp_path, monkeypatch, requested, enforced):
    own, folder = tmp_path / "launcher", tmp_path / "run"
    put(own / "pids.max", "50")
    put(own / "memory.max", "4096")

    def mkdir(path):  # The kernel fills a new cgroup with its files.
        os.mkdir(path)
        for name in ("pids.max", "memory.max"):
            (path / name).write_text("max")

    monkeypatch.setattr(Path, "mkdir", mkdir)
    Cgroups().create("pids", requested, folder, Hierarchy(2, tmp_path, own), [1])
    assert [(folder / name).read_text() for name in ("pids.max", "memory.max")] == [enforced, "4096"]


@pytest.mark.parametrize(
    ("unit", "limit", "enforced"),
    [("sandbox-run.scope", "20", True), ("sandbox-run.scope", "21", False), ("session.scope", "20", False)],
)
def test_a_systemd_scope_counts_only_once_its_limit_is_read_back(
    tmp_path, monkeypatch, unit, limit, enforced
):
    scope = put(tmp_path / unit / "pids.max", limit).parent
    monkeypatch.setattr(cgroups, "hierarchies", lambda _: {"pids": Hierarchy(2, tmp_path, scope)})
    monkeypatch.setattr(cgroups.time, "sleep", lambda _: None)
    groups = Cgroups()
    groups.create_systemd_scope("/bin/true", "run", {"pids": 20}, [1])
    assert ("pids" in groups.enforced) == enforced
