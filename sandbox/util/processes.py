"""Linux process primitives: pidfds, memfds, /proc/PID/stat, and stopping a whole process tree."""

import ctypes
import os
import select
import signal
import time
from collections.abc import Callable
from contextlib import suppress

# Python has these calls only if its own build saw recent headers. Their numbers are the same on x86-64 and arm64.
_PIDFD_SEND_SIGNAL, _PIDFD_OPEN = 424, 434
_libc = ctypes.CDLL(None, use_errno=True)
_syscall = _libc.syscall
_TIMEOUT_SECONDS = 30  # Only a process stuck in the kernel takes this long to die.


def checked(result: int) -> int:
    """The result of a C call that was loaded with `use_errno`. Raises OSError if it is negative."""
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result


class PidFd:
    """A handle on one process. Unlike a pid it never comes to mean another, so it is safe from PID reuse."""

    def __init__(self, pid: int) -> None:
        self.pid = pid
        self.descriptor = checked(_syscall(_PIDFD_OPEN, pid, 0))  # Readable once the process has ended.

    def signal(self, number: int) -> bool:
        """Returns whether the signal was sent. Signal 0 tests that the process still exists."""
        return bool(_syscall(_PIDFD_SEND_SIGNAL, self.descriptor, int(number), None, 0) == 0)

    def kill(self) -> None:
        self.signal(signal.SIGKILL)
        self.close()

    def kill_and_wait(self) -> None:
        """Kill and wait. The first process of a pid namespace ends only after all the others."""
        self.signal(signal.SIGKILL)
        poller = select.poll()
        poller.register(self.descriptor, select.POLLIN)
        poller.poll(_TIMEOUT_SECONDS * 1000)
        self.close()

    def close(self) -> None:
        if self.descriptor >= 0:
            os.close(self.descriptor)
            self.descriptor = -1


def memfd(content: bytes) -> int:
    """A memfd that holds `content`, so that a process can read it without it touching a disk."""
    descriptor = checked(_libc.memfd_create(b"sandbox", 1))  # MFD_CLOEXEC
    os.pwrite(descriptor, content, 0)
    return descriptor


def stat_fields(pid: int | str) -> list[bytes]:
    """The fields of /proc/PID/stat that follow the name: state, parent, group, session, terminal, ..."""
    with open(f"/proc/{pid}/stat", "rb", buffering=0) as file:
        return file.read().rpartition(b")")[2].split()


def start_time(pid: int) -> int:
    """In clock ticks since boot. Together with the pid, this identifies a process."""
    return int(stat_fields(pid)[19])


def kill_process(pid: int, expected_start_time: int) -> None:
    """Kill a process and wait for it, unless its start time shows that the pid has been reused."""
    with suppress(OSError):
        process = PidFd(pid)
        if start_time(pid) == expected_start_time:
            process.kill_and_wait()


def kill_group(leader: int, leader_start_time: int) -> None:
    """Kill and wait for the members of a process group that started soon after its leader, which may be gone.

    Later ones are spared, since the group's id may have been reused.
    """
    latest = leader_start_time + _TIMEOUT_SECONDS * os.sysconf("SC_CLK_TCK")
    for pid in filter(str.isdigit, os.listdir("/proc")):
        with suppress(OSError, IndexError):
            fields = stat_fields(pid)
            if int(fields[2]) == leader and leader_start_time <= int(fields[19]) <= latest:
                kill_process(int(pid), int(fields[19]))


def terminate_tree(pid: int) -> None:
    """Send SIGTERM to every descendant of `pid`."""
    import psutil

    with suppress(psutil.Error):
        for process in psutil.Process(pid).children(recursive=True):
            with suppress(psutil.Error):
                process.terminate()


def freeze_tree(pid: int, *, spare_children: bool = False) -> Callable[[], None]:
    """Stop every running descendant of `pid`, or all but its own children. Returns a function that resumes them."""
    import psutil

    stopped: list[psutil.Process] = []
    for _ in range(100):  # Until a pass finds nothing running, since a process can fork while we look.
        running = []
        with suppress(psutil.Error):
            for process in psutil.Process(pid).children(recursive=True):
                with suppress(psutil.Error):
                    is_spared = spare_children and process.ppid() == pid
                    if not is_spared and process.status() not in (
                        psutil.STATUS_STOPPED,
                        psutil.STATUS_ZOMBIE,
                    ):
                        process.suspend()
                        running.append(process)
        if not running:
            break
        stopped += running
        time.sleep(0.002)

    def thaw() -> None:
        for process in reversed(stopped):  # Children first, or a shell would see its job as stopped.
            with suppress(psutil.Error):
                process.resume()

    return thaw
