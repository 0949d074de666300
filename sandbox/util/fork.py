"""Starts and reaps helper processes, such as the proxy: by a fork where that is safe, else as a fresh Python.

Either way a helper holds only the descriptors that it is given, has no terminal, and runs in /.
"""

import atexit
import gc
import os
import signal
import sys
import threading
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress

from sandbox.util.pathnames import within

_killed_pids: list[int] = []
_DESCRIPTORS = "/proc/self/fd" if sys.platform == "linux" else "/dev/fd"


def start(
    forked: Callable[[], object] | None, arguments: Sequence[str], keep: Collection[int]
) -> Callable[[], None]:
    """Call `forked` in a fork, or else run an isolated Python with `arguments`. Returns a function that kills it.

    A fork is safe only in a single-threaded process. `keep` lists the descriptors that the helper inherits.
    """
    if forked is None or not _has_one_thread() or min(keep) < 3:
        return _spawn(arguments, keep)
    pid = detached(forked, keep)

    def end() -> None:
        with suppress(ChildProcessError):
            if pid not in _killed_pids and not os.waitpid(pid, os.WNOHANG)[0]:
                os.kill(pid, signal.SIGKILL)
                _killed_pids.append(pid)

    return end


def detached(forked: Callable[[], object], keep: Collection[int]) -> int:
    """Call `forked` in a fork of this process, which must have one thread. Returns its pid."""
    if pid := os.fork():
        return pid
    try:
        _detach(keep)
        forked()
    finally:
        os._exit(0)


@atexit.register
def reap_killed() -> None:
    """Wait for the killed helpers. A large fork takes milliseconds to free its memory, so this is left to the end."""
    while _killed_pids:
        with suppress(ChildProcessError, IndexError):
            os.waitpid(_killed_pids.pop(), 0)


def _spawn(arguments: Sequence[str], keep: Collection[int]) -> Callable[[], None]:
    import subprocess

    null = subprocess.DEVNULL
    # A Python outside the usual places may need this variable to find its libraries.
    folders = map(os.path.realpath, filter(os.path.isabs, os.environ.get("LD_LIBRARY_PATH", "").split(":")))
    library_path = ":".join(filter(_is_out_of_reach, folders))
    process = subprocess.Popen(
        [sys.executable, "-I", *arguments],
        stdin=null,
        stdout=null,
        stderr=null,
        pass_fds=tuple(keep),
        env={"LD_LIBRARY_PATH": library_path} if library_path else {},
        cwd="/",
        start_new_session=True,
    )

    def end() -> None:
        process.kill()
        process.wait()

    return end


def _is_out_of_reach(folder: str) -> bool:
    """Whether no sandbox can plant a library there: it is part of this Python, or the user cannot write it."""
    if any(within(folder, os.path.realpath(prefix)) for prefix in (sys.prefix, sys.base_prefix)):
        return True
    return os.path.isdir(folder) and os.stat(folder).st_uid != os.getuid() and not os.access(folder, os.W_OK)


def _has_one_thread() -> bool:
    # Native libraries start threads that Python does not know of. Each thread is a folder in /proc/self/task,
    # and so adds one to its link count.
    return (
        sys.platform == "linux" and threading.active_count() == 1 and os.stat("/proc/self/task").st_nlink == 3
    )


def _detach(keep: Collection[int]) -> None:
    gc.freeze()  # Collecting the parent's objects could close a descriptor whose number has been reused.
    os.setsid()
    os.chdir("/")
    signal.set_wakeup_fd(-1)
    for signum in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT, signal.SIGCHLD):
        signal.signal(signum, signal.SIG_DFL)
    signal.signal(signal.SIGPIPE, signal.SIG_IGN)
    null = os.open(os.devnull, os.O_RDWR)
    for stdio_fd in range(3):
        os.dup2(null, stdio_fd)
    for fd in map(int, os.listdir(_DESCRIPTORS)):  # Some Pythons close a range one number at a time.
        if fd > 2 and fd not in keep:
            with suppress(OSError):
                os.close(fd)
