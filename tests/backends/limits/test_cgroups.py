"""The cgroup files that are written. The conformance tests and tests/hosts use the kernel's."""

import pytest

from sandbox.backends.limits import cgroups


@pytest.mark.parametrize(
    ("version", "swap_file", "value"),
    [(2, "memory.swap.max", "0"), (1, "memory.memsw.limit_in_bytes", "4096")],
)
def test_the_memory_limit_cannot_be_evaded_through_swap(tmp_path, version, swap_file, value):
    cgroups.set_limit(tmp_path, "memory", 4096, version)
    assert (tmp_path / swap_file).read_text() == value
