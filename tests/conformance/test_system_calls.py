"""Each group of the seccomp filter, by the real calls."""

import ctypes
import errno
import json
import platform

import pytest
from support.env import ok, put

pytestmark = pytest.mark.not_on("seatbelt")

# Arguments that are harmless, and to which the bare kernel gives another answer than the filter's.
CALLS = {
    "namespaces": [
        ("unshare", [0x10000000 | 1], errno.EPERM),
        ("setns", [-1, 0], errno.EPERM),
        ("clone3", [0, 0], errno.ENOSYS),
    ],
    "mounts": [
        ("mount", [0, 0, 0, 0, 0], errno.EPERM),
        ("umount2", [0, 0], errno.EPERM),
        ("chroot", [0], errno.EPERM),
    ],
    "bpf": [("bpf", [9999, 0, 0], errno.EPERM)],
    "keyrings": [("keyctl", [9999], errno.EPERM), ("add_key", [0, 0, 0, 0, 0], errno.EPERM)],
    "perf": [("perf_event_open", [0, 0, -1, -1, -1], errno.EPERM)],
    "userfaultfd": [("userfaultfd", [0x7FFFFFF1], errno.EPERM)],
    "io_uring": [("io_uring_setup", [0, 0], errno.ENOSYS)],
    "terminal injection": [
        ("ioctl", [-1, high | request, 0], errno.EPERM)
        for request in (0x5412, 0x541C)
        for high in (0, 1 << 32)
    ],
    "machine": [("settimeofday", [1, 0], errno.EPERM)],
    "modules": [("kexec_load", [0, 99999, 0, 0], errno.EPERM), ("init_module", [0, 0, 0], errno.EPERM)],
}
PROBE = """import ctypes, json, sys
libc = ctypes.CDLL(None, use_errno=True)
print([ctypes.get_errno() if libc.syscall(*map(ctypes.c_long, call)) < 0 else 0 for call in json.loads(sys.argv[1])])"""


def errors(env, calls):
    number = ctypes.CDLL("libseccomp.so.2").seccomp_syscall_resolve_name
    numbered = [[number(name.encode()), *arguments] for name, arguments, *_ in calls]
    return json.loads(ok(env.run("python3", "-c", PROBE, json.dumps(numbered))))


def test_dangerous_calls_are_refused_and_their_ordinary_twins_are_not(backend_env):
    refused = [call for group in CALLS.values() for call in group]
    twins = [("ioctl", [-1, request, 0], errno.EBADF) for request in (0x5413, 0x5411, 0x80045430)]
    twins += [("socket", [family, 2, 0], 0) for family in (1, 2, 16)]
    calls = refused + twins
    assert list(zip(calls, errors(backend_env, calls), strict=True)) == [(call, call[2]) for call in calls]


def test_other_socket_families_are_refused(backend_env):
    """The type is invalid, so no socket could be made, and the bare kernel would say EINVAL."""
    found = errors(backend_env, [("socket", [family, 0xFF0, 0]) for family in (40, 40 | 1 << 32, 17, 38, 2)])
    assert set(found[:-1]) <= {errno.EAFNOSUPPORT, errno.EPERM} and found[-1] == errno.EINVAL


def test_there_are_no_capabilities_and_no_way_to_gain_them(backend_env):
    status = dict(
        line.split(":\t")
        for line in ok(backend_env.run("cat", "/proc/self/status")).splitlines()
        if ":\t" in line
    )
    assert int(status["CapEff"], 16) == int(status["CapBnd"], 16) == 0
    assert (status["NoNewPrivs"], status["Seccomp"]) == ("1", "2")
    assert "Read-only" in backend_env.attempt("touch /usr/x /x")


if platform.machine() == "x86_64":

    def test_a_call_by_a_foreign_abi_kills(backend_env):
        put(
            backend_env.work / "a.c",
            'int main(int n) { if (n > 1) asm("syscall" :: "a"(0x40000000 + 39)); return 0; }',
        )
        assert (
            backend_env.attempt("gcc -w a.c -o a && ./a && echo native; ./a x32; echo $?").split()[::-1][0]
            == "159"
        )
