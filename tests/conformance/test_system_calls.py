"""Every seccomp denial, tried on the real kernel.

Without capabilities many of these calls fail with EPERM anyway, which would hide a missing rule. So the probe
stacks a second filter on the sandbox's. It answers SECCOMP_RET_TRACE, which a denial outranks and which, with no
tracer, fails the call with ENOSYS before it runs. The arguments are invalid too, so no call can have an effect.
"""

import ctypes
import json
import platform
import struct
from errno import EAFNOSUPPORT, EBADF, EINVAL, ENOSYS, EPERM
from typing import NamedTuple

import pytest
from support.env import ok, put

from sandbox.backends import seccomp

pytestmark = pytest.mark.not_on("seatbelt")

INTERCEPT = 0x5AFE  # As the sixth argument, this makes the probe's filter stop the call.
PROBE = f"""import ctypes, json, struct, sys
libc = ctypes.CDLL(None, use_errno=True)
LOAD, IF_EQUAL, RETURN, TRACE, ALLOW, SIXTH_ARGUMENT = 0x20, 0x15, 0x06, 0x7FF00000, 0x7FFF0000, 56
code = [(LOAD, 0, 0, SIXTH_ARGUMENT), (IF_EQUAL, 0, 1, {INTERCEPT}), (RETURN, 0, 0, TRACE), (RETURN, 0, 0, ALLOW)]
bpf = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *instruction) for instruction in code))
PR_SET_SECCOMP, MODE_FILTER = 22, 2
assert libc.prctl(PR_SET_SECCOMP, ctypes.c_long(MODE_FILTER), struct.pack("HP", len(code), ctypes.addressof(bpf))) == 0
calls = json.loads(sys.argv[1])
print([ctypes.get_errno() if libc.syscall(*map(ctypes.c_long, call)) < 0 else 0 for call in calls])"""


class Syscall(NamedTuple):
    name: str
    error: int
    args: tuple = ()  # The rest are -1, which is no valid pointer, descriptor or set of flags.
    intercept: bool = True


NAMESPACE_FLAGS = {
    "mount": 0x20000,
    "cgroup": 0x2000000,
    "uts": 0x4000000,
    "ipc": 0x8000000,
    "user": 0x10000000,
    "pid": 0x20000000,
    "net": 0x40000000,
}
CLONE_NEWTIME = 0x80
CLONE_SIGHAND = 0x800  # Invalid for clone without CLONE_VM.
UNSHARE_INVALID = 1
TIOCSTI, TIOCLINUX = 0x5412, 0x541C
HIGH_BIT = 1 << 32  # The kernel ignores it in a 32-bit argument, so the filter must too.
INVALID_SOCKET_TYPE = 0xFF0
ALLOWED_FAMILIES = (1, 2, 10, 16)
X86_ONLY = ("iopl", "ioperm")

# These tables are independent of seccomp.GROUPS, so that a rule dropped there is still tried here.
ALWAYS_DENIED = """setns mount umount2 pivot_root chroot open_tree move_mount fsopen fsconfig fsmount fspick
    mount_setattr open_by_handle_at init_module finit_module delete_module kexec_load kexec_file_load bpf add_key
    request_key keyctl perf_event_open userfaultfd reboot swapon swapoff acct syslog quotactl settimeofday
    clock_settime iopl ioperm""".split()
DENIED = [
    *(Syscall(name, EPERM) for name in ALWAYS_DENIED),
    *(Syscall("clone", EPERM, (flag | CLONE_SIGHAND,)) for flag in NAMESPACE_FLAGS.values()),
    *(
        Syscall("unshare", EPERM, (flag | UNSHARE_INVALID,))
        for flag in (*NAMESPACE_FLAGS.values(), CLONE_NEWTIME)
    ),
    *(
        Syscall("ioctl", EPERM, (-1, request | high))
        for request in (TIOCSTI, TIOCLINUX)
        for high in (0, HIGH_BIT)
    ),
    # Interception gives ENOSYS too. Unfiltered, these reach the kernel, which rejects their arguments.
    *(
        Syscall(name, ENOSYS, intercept=False)
        for name in ("clone3", "io_uring_setup", "io_uring_enter", "io_uring_register")
    ),
]
DENIED_SOCKETS = [
    Syscall("socket", EAFNOSUPPORT, (family | high, INVALID_SOCKET_TYPE))
    for family in range(48)
    for high in (0, HIGH_BIT)
    if family not in ALLOWED_FAMILIES
]


def mismatches(env, calls):
    """The calls that do not give their expected error in a sandbox, each with the one that it gave."""
    number = ctypes.CDLL("libseccomp.so.2").seccomp_syscall_resolve_name
    calls = [call for call in calls if platform.machine() == "x86_64" or call.name not in X86_ONLY]
    raw = [
        [number(call.name.encode()), *(*call.args, *[-1] * 5)[:5], INTERCEPT * call.intercept]
        for call in calls
    ]
    assert min(syscall for syscall, *_ in raw) >= 0
    errors = json.loads(ok(env.run("python3", "-c", PROBE, json.dumps(raw))))
    return [(call, error) for call, error in zip(calls, errors, strict=True) if error != call.error]


def test_dangerous_calls_are_refused_and_similar_safe_ones_are_not(backend_env):
    twins = [
        Syscall("getpid", ENOSYS),  # An allowed call is intercepted, so EPERM can only come from a filter.
        Syscall("clone", EINVAL, (CLONE_SIGHAND,), intercept=False),
        *(
            Syscall("ioctl", EBADF, (-1, request), intercept=False)
            for request in (0x5411, 0x5413, 0x80045430)
        ),
        Syscall("personality", ENOSYS, (0,)),
        # Only Docker's allowlist refuses other personalities, such as ADDR_NO_RANDOMIZE.
        Syscall("personality", EPERM if backend_env.backend == "docker" else ENOSYS, (0x40000,)),
    ]
    assert mismatches(backend_env, DENIED + twins) == []


def test_other_socket_families_are_refused(backend_env):
    # Docker's profile is an allowlist, whose default error is EPERM.
    error = EPERM if backend_env.backend == "docker" else EAFNOSUPPORT
    twins = [
        Syscall("socket", EINVAL, (family, INVALID_SOCKET_TYPE), intercept=False)
        for family in ALLOWED_FAMILIES
    ]
    twins += [Syscall("socket", 0, (family, 2, 0), intercept=False) for family in (1, 2, 16)]
    assert mismatches(backend_env, [call._replace(error=error) for call in DENIED_SOCKETS] + twins) == []


def test_every_denial_has_a_call_in_the_tables_that_no_other_denial_stops():
    denials = [denial for group in seccomp.GROUPS.values() for denial in group]

    def stops(denial, call):
        index, mask, value = denial.when or (0, 0, 0)
        return denial.syscall == call.name and (*call.args, -1, -1)[index] & mask == value

    matches = [[denial for denial in denials if stops(denial, call)] for call in DENIED + DENIED_SOCKETS]
    assert [denial for denial in denials if [denial] not in matches] == []


def test_there_are_no_capabilities_and_no_way_to_gain_them(backend_env):
    lines = ok(backend_env.run("cat", "/proc/self/status")).splitlines()
    status = dict(line.split(":\t") for line in lines if ":\t" in line)
    assert int(status["CapEff"], 16) == int(status["CapBnd"], 16) == 0
    assert status["Seccomp"] == "2"
    assert (
        ok(backend_env.python("import ctypes; print(ctypes.CDLL(None).prctl(39, 0, 0, 0, 0))")) == "1\n"
    )  # No new privileges.
    refusal = "cannot touch" if backend_env.backend == "gvisor" else "Read-only"  # It checks the owner first.
    assert backend_env.attempt("touch /usr/x /x /tmp/x").count(refusal) == 2


if platform.machine() == "x86_64":

    def test_a_call_by_a_foreign_abi_kills(backend_env):
        """With an argument, the program calls getpid by the x32 ABI. Status 159 is death by SIGSYS."""
        source = 'int main(int n) { if (n > 1) asm("syscall" :: "a"(0x40000000 + 39)); return 0; }'
        put(backend_env.work / "a.c", source)
        output = backend_env.attempt("gcc -w a.c -o a && ./a && echo native; ./a x32; echo $?").split()
        assert (output[0], output[-1]) == ("native", "159")

elif platform.machine() == "aarch64":

    def test_a_call_by_a_foreign_abi_kills(backend_env):
        """A 32-bit Arm program that only calls exit(7). A machine that cannot run one has nothing to guard."""
        code, start = struct.pack("<3I", 0xE3A00007, 0xE3A07001, 0xEF000000), 0x10000
        header = struct.pack(
            "<16s2H5I6H", b"\x7fELF\1\1\1", 2, 40, 1, start + 84, 52, 0, 0x5000000, 52, 32, 1, 0, 0, 0
        )
        segment = struct.pack("<8I", 1, 0, start, start, 96, 96, 5, 0x10000)
        put(backend_env.work / "a", "", 0o755).write_bytes(header + segment + code)
        outside = backend_env.host("./a || echo $?").strip()
        assert (outside, backend_env.attempt("./a; echo $?").split()[-1]) in {("7", "159"), ("126", "126")}
