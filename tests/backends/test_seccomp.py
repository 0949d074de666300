"""Compiling the filter. tests/conformance/test_system_calls.py tries it on the kernel."""

import subprocess
import sys

import pytest

from sandbox.backends import seccomp
from sandbox.util.errors import UnavailableError


def test_the_filter_compiles_for_both_architectures():
    for name, audit_number in (("x86_64", 0xC000003E), ("aarch64", 0xC00000B7)):
        assert audit_number.to_bytes(4, sys.byteorder) in seccomp.program(name)[:16]


def test_a_call_that_libseccomp_does_not_know_is_an_error_and_not_left_out(monkeypatch):
    monkeypatch.setitem(seccomp.GROUPS, "future", [seccomp.Denial("no_such_call")])
    with pytest.raises(UnavailableError, match="does not know no_such_call"):
        seccomp.program.__wrapped__()


def test_no_program_is_run_to_find_the_library():
    source = (
        "import subprocess; subprocess.Popen = None; from sandbox.backends import seccomp; seccomp.program()"
    )
    assert subprocess.run([sys.executable, "-c", source]).returncode == 0
