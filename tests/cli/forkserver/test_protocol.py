"""Each part of the identity that the client and the server compare."""

import os
import re
import socket
import subprocess
import sys
from types import SimpleNamespace

import pytest
from support.env import TIMEOUT_SECONDS, ok

from sandbox.cli.forkserver import protocol

# A child changes one thing about itself and its parent compares the two. In a user namespace anybody may do that.
COMPARE = """
import ctypes, os, resource, signal, struct, sys
from sandbox.cli.forkserver import protocol

def prctl(*arguments):
    assert ctypes.CDLL(None).prctl(*map(ctypes.c_ulong, (*arguments, 0, 0, 0, 0)[:5])) == 0

def install_seccomp_filter():
    allow_all = ctypes.create_string_buffer(struct.pack("HBBI", 6, 0, 0, 0x7FFF0000))
    program = ctypes.create_string_buffer(struct.pack("HP", 1, ctypes.addressof(allow_all)))
    prctl(22, 2, ctypes.addressof(program))

if not (pid := os.fork()):
    exec(sys.argv[1])
    os.kill(os.getpid(), signal.SIGSTOP)
assert os.WIFSTOPPED(os.waitpid(pid, os.WUNTRACED)[1])
try:
    print("same" if protocol.identity(pid) == protocol.identity(os.getpid()) else "different")
except PermissionError:
    print("refused")
finally:
    os.kill(pid, signal.SIGKILL)
"""
CHANGES = {
    "nothing": ("os.chdir('/'); os.umask(0o77)", "same"),
    "niceness": ("os.nice(1)", "different"),
    "scheduling policy": ("os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))", "different"),
    "limits": ("resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, 1 << 20))", "different"),
    "oom score": ("open('/proc/self/oom_score_adj', 'wb', 0).write(b'999')", "different"),
    "capabilities": ("prctl(24, 0)", "different"),  # PR_CAPBSET_DROP
    "root": ("os.chroot('/usr')", "different"),
    "network namespace": ("os.unshare(os.CLONE_NEWNET)", "different"),
    "mount namespace": ("os.unshare(os.CLONE_NEWNS)", "different"),
    "no new privileges": ("prctl(38, 1)", "refused"),  # PR_SET_NO_NEW_PRIVS
    "seccomp": ("install_seccomp_filter()", "refused"),
}


def python_in_namespaces(source, *arguments, flags=(), **options):
    argv = ["unshare", "--map-root-user", *flags, sys.executable, "-c", source, *arguments]
    return subprocess.run(argv, capture_output=True, text=True, timeout=TIMEOUT_SECONDS, **options)


@pytest.mark.parametrize("name", CHANGES)
def test_the_identity_covers_what_a_process_can_change(name):
    change, verdict = CHANGES[name]
    assert ok(python_in_namespaces(COMPARE, change)).strip() == verdict


@pytest.mark.parametrize(
    "part", ["Uid", "Gid", "Groups", "Cpus_allowed", "Mems_allowed", "cgroup", "attr/current", "loginuid"]
)
def test_the_identity_covers_what_takes_privileges_or_hardware_to_change(monkeypatch, part):
    """So this alters one line of the real /proc/PID/status, or one file beside it, as it is read."""
    read = protocol._read

    def identity_with(name):
        def altered(path):
            if path.endswith(f"/{name}"):
                return b"altered"
            return re.sub(rf"(?m)^{name}:".encode(), rb"\g<0> altered", read(path))

        monkeypatch.setattr(protocol, "_read", altered)
        return protocol.identity(os.getpid())

    assert protocol.identity(os.getpid()) == identity_with("Name") != identity_with(part)


def test_a_peer_of_another_user_is_refused(monkeypatch):
    one, other = socket.socketpair()
    with one, other:
        assert protocol.peer_pid(one) == os.getpid()
        monkeypatch.setattr(protocol, "os", SimpleNamespace(getuid=lambda: os.getuid() + 1))
        with pytest.raises(PermissionError):
            protocol.peer_pid(one)


def test_a_peer_outside_our_pid_namespace_is_refused():
    source = "import socket; from sandbox.cli.forkserver import protocol\n"
    source += "print(protocol.peer_pid(socket.socket(fileno=0)))"
    one, other = socket.socketpair()
    with one, other:
        assert int(ok(python_in_namespaces(source, stdin=one))) == os.getpid()
        assert "PermissionError" in python_in_namespaces(source, flags=["--pid", "--fork"], stdin=one).stderr
