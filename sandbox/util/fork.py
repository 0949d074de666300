"""Starting a process of our own that holds only the descriptors it is given, and no terminal."""

import atexit
import gc
import os
import signal
import sys
import threading
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress

_dying: list[int] = []


def start(
    forked: Callable[[], object] | None, arguments: Sequence[str], keep: Collection[int]
) -> Callable[[], None]:
    """Run `forked` in a fork where that is safe, else a fresh Python. Gives the function that ends it."""
    if forked is None or not _has_one_thread() or min(keep) < 3:
        return _spawn(arguments, keep)
    pid = os.fork()
    if pid == 0:
        try:
            _detach(keep)
            forked()
        finally:
            os._exit(0)

    def end() -> None:
        with suppress(ChildProcessError):
            if pid not in _dying and not os.waitpid(pid, os.WNOHANG)[0]:
                os.kill(pid, signal.SIGKILL)
                _dying.append(pid)

    return end


@atexit.register
def reap_killed() -> None:
    """A large fork takes milliseconds to give up its memory, so we wait for it only when all else is done."""
    while _dying:
        with suppress(ChildProcessError, IndexError):
            os.waitpid(_dying.pop(), 0)


def _spawn(arguments: Sequence[str], keep: Collection[int]) -> Callable[[], None]:
    import subprocess

    null = subprocess.DEVNULL
    # A Python outside the usual places may need this variable to find its own library.
    environ = {name: os.environ[name] for name in ("LD_LIBRARY_PATH",) if name in os.environ}
    process = subprocess.Popen(
        [sys.executable, "-I", *arguments],
        stdin=null,
        stdout=null,
        stderr=null,
        pass_fds=tuple(keep),
        env=environ,
        cwd="/",
        start_new_session=True,
    )

    def end() -> None:
        process.kill()
        process.wait()

    return end


def _has_one_thread() -> bool:
    # Libraries start threads that Python does not know of. Each is a folder here, so it adds a link.
    return (
        sys.platform == "linux" and threading.active_count() == 1 and os.stat("/proc/self/task").st_nlink == 3
    )


def _detach(keep: Collection[int]) -> None:
    gc.freeze()  # The parent's garbage must never close a descriptor whose number is in use again.
    os.setsid()
    os.chdir("/")
    signal.set_wakeup_fd(-1)
    for each in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT, signal.SIGCHLD):
        signal.signal(each, signal.SIG_DFL)
    signal.signal(signal.SIGPIPE, signal.SIG_IGN)
    null = os.open(os.devnull, os.O_RDWR)
    for standard in range(3):
        os.dup2(null, standard)
    for number in map(int, os.listdir("/proc/self/fd")):  # Some Pythons close a range one number at a time.
        if number > 2 and number not in keep:
            with suppress(OSError):
                os.close(number)
