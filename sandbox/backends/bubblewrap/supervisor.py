"""The first process of a live sandbox, which starts and ends its commands.

This file runs inside, alone and without `site`, so it imports only what loads quickly.

Each command is started by a worker. A worker adopts its command's orphans and stays for as long as it has
any, so a process that comes to us has lost its worker and is killed. Thus killing a worker ends exactly
one command's tree, and nothing inside can signal this process to prevent that.
"""

import _ctypes
import _socket
import _struct  # type: ignore[import-not-found,unused-ignore]
import marshal
import os
import select

TYPE_CHECKING = False
if TYPE_CHECKING:
    import signal
    from typing import Any, NoReturn
else:
    import _signal as signal

MESSAGE = _struct.Struct("=cii")  # In both directions: a letter and two numbers.
NEW, KILL = b"N", b"K"  # To us, with a worker's number.
JOB, SIGNAL = (
    b"J",
    b"S",
)  # To a worker: with the job's length; with the signal and whether it is for the group.
EXITED, STOPPED = b"X", b"Z"  # From a worker: with the status and whether it can take another job.
CONTROL = 3
_PR_SET_DUMPABLE, _PR_SET_CHILD_SUBREAPER = 4, 36
_TIOCSCTTY = 0x540E
# `pkill` of everything should not take a worker, and with it a command that was not meant.
_BLOCKED = (1, 2, 3, 10, 12, 15, 20, 21, 22)
_RESET = (13, 25)  # Python ignores SIGPIPE and SIGXFSZ.


def _libc(name: str, *arguments: int) -> None:
    calls: Any = _ctypes
    if calls.call_function(calls.dlsym(calls.dlopen(None), name), arguments) != 0:
        raise OSError(f"{name} failed")


def _receive(channel: _socket.socket) -> "tuple[bytes, int, int, list[int]]":
    try:
        data, extra, _, _ = channel.recvmsg(MESSAGE.size, 64, _socket.MSG_CMSG_CLOEXEC | _socket.MSG_WAITALL)
    except OSError:
        os._exit(0)
    if len(data) < MESSAGE.size:
        os._exit(0)
    kind, first, second = MESSAGE.unpack(data)
    return kind, first, second, [number for _, _, packed in extra for number in memoryview(packed).cast("i")]


def _watch(channel: _socket.socket) -> "tuple[select.poll, int]":
    """Something to wait on for a message or a child's change, and the descriptor that stands for the latter."""
    woken, wake = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    signal.set_wakeup_fd(wake, warn_on_full_buffer=False)
    waiting = select.poll()
    waiting.register(channel, select.POLLIN)
    waiting.register(woken, select.POLLIN)
    return waiting, woken


def _changes() -> "tuple[list[tuple[int, int]], bool]":
    """Each child that has ended or stopped, and whether any child is left."""
    found = []
    try:
        while (change := os.waitpid(-1, os.WNOHANG | os.WUNTRACED))[0]:
            found.append(change)
    except ChildProcessError:
        return found, False
    return found, True


def _kill(pid: int, number: int = 9) -> None:
    try:  # noqa: SIM105
        os.kill(pid, number)
    except OSError:
        pass


def _strays(workers: "dict[int, Any]") -> list[int]:
    children: dict[int, list[int]] = {}
    for name in filter(str.isdigit, os.listdir("/proc")):
        try:
            with open(f"/proc/{name}/stat", "rb", buffering=0) as file:
                children.setdefault(int(file.read().rpartition(b")")[2].split()[1]), []).append(int(name))
        except (OSError, IndexError):
            pass
    found = [pid for pid in children.get(1, ()) if pid not in workers]
    for pid in found:
        found += children.pop(pid, ())
    return found


def supervise() -> None:
    _libc("prctl", _PR_SET_DUMPABLE, 0, 0, 0, 0)  # No ptrace, and no way to our descriptors through /proc.
    signal.pthread_sigmask(signal.SIG_SETMASK, _BLOCKED)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    os.set_inheritable(CONTROL, False)
    control = _socket.socket(fileno=CONTROL)
    waiting, woken = _watch(control)
    workers: dict[int, tuple[int, int]] = {}
    ended: list[
        int
    ] = []  # We hold a dead worker's channel until its tree is gone, which is how the host knows.
    control.send(b"\n")
    while True:
        for descriptor, _ in waiting.poll(1 if ended else None):
            if descriptor == woken:
                os.read(woken, 4096)
                continue
            kind, number, _, channels = _receive(control)
            if kind == KILL:
                for pid in [pid for pid, worker in workers.items() if worker[0] == number]:
                    _kill(pid)
            elif channels:
                try:
                    workers[os.fork() or _work(channels[0], control)] = number, channels[0]
                except OSError:
                    os.close(channels[0])
        for pid, status in _changes()[0]:
            if pid in workers and os.WIFSTOPPED(status):
                _kill(pid, signal.SIGCONT)
            elif pid in workers:
                ended.append(workers.pop(pid)[1])
        if ended:
            strays = _strays(workers)
            for pid in strays:
                _kill(pid)
            while ended and not strays:
                os.close(ended.pop())


def _work(descriptor: int, control: _socket.socket) -> "NoReturn":
    try:
        os.dup2(descriptor, control.detach(), inheritable=False)
        signal.set_wakeup_fd(-1)
        os.closerange(CONTROL + 1, max(map(int, os.listdir("/proc/self/fd"))) + 1)
        _libc("prctl", _PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
        channel = _socket.socket(fileno=CONTROL)
        waiting, woken = _watch(channel)
        while _serve(channel, waiting, woken):
            pass
        while True:
            os.wait()
    finally:
        os._exit(0)


def _serve(channel: _socket.socket, waiting: "select.poll", woken: int) -> bool:
    """Run one job, and say whether another may follow."""
    kind, length, _, descriptors = _receive(channel)
    if kind != JOB:
        return True
    body = b""
    while len(body) < length:
        body += channel.recv(length - len(body)) or os._exit(0)
    argv, env, cwd, slots = marshal.loads(body)
    *stdio, terminal = [None if slot is None else descriptors[slot] for slot in slots]
    null = os.open("/dev/null", os.O_RDWR)
    pid, code = _start(argv, env, cwd, [null if each is None else each for each in stdio], terminal)
    for descriptor in (null, *descriptors):
        os.close(descriptor)
    others = False
    while code is None:
        for descriptor, _ in waiting.poll():
            if descriptor != woken:
                _, number, group, _ = _receive(channel)
                _kill(-pid if group else pid, number)
                continue
            os.read(woken, 4096)
            changes, others = _changes()
            for changed, status in changes:
                if changed == pid and not os.WIFSTOPPED(status):
                    code = os.waitstatus_to_exitcode(status)
                elif changed == pid and terminal is not None:
                    channel.send(MESSAGE.pack(STOPPED, 0, 0))
    free = not others and terminal is None
    channel.send(MESSAGE.pack(EXITED, code, free))
    return free


def _start(
    argv: list[bytes], env: dict[bytes, bytes], cwd: bytes, stdio: list[int], terminal: int | None
) -> tuple[int, int | None]:
    """The command's pid, or else the status that a shell would give."""
    subject = cwd
    try:
        os.chdir(cwd)
        subject = argv[0]
        os.putenv(b"PATH", env.get(b"PATH", b""))
        try:
            return _spawn(argv, env, stdio, terminal), None
        except OSError as error:
            if error.errno != 8:  # ENOEXEC: a script with no #! line, which a shell knows how to run.
                raise
            return _spawn([b"/bin/sh", b"-c", b'"$@"', b"sandbox", *argv], env, stdio, terminal), None
    except (OSError, ValueError) as error:
        missing = isinstance(error, FileNotFoundError) and subject is not cwd
        cause = "not found" if missing else getattr(error, "strerror", None) or str(error)
        os.write(stdio[2], b"sandbox: %s: %s\n" % (subject[:1000], cause.encode()))
        return 0, 127 if missing else 126


def _spawn(argv: list[bytes], env: dict[bytes, bytes], stdio: list[int], terminal: int | None) -> int:
    if terminal is None:
        actions = [(os.POSIX_SPAWN_DUP2, source, target) for target, source in enumerate(stdio)]
        return os.posix_spawnp(
            argv[0], argv, env, file_actions=actions, setpgroup=0, setsigmask=(), setsigdef=_RESET
        )
    # We lead the session, since the kernel ignores Ctrl-Z for a group with no parent in its session.
    if os.getsid(0) != os.getpid():
        os.setsid()
        _libc("ioctl", terminal, _TIOCSCTTY, 0)
    reading, writing = os.pipe()
    if not (pid := os.fork()):
        try:
            os.setpgid(0, 0)
            os.tcsetpgrp(terminal, os.getpid())
            for target, source in enumerate(stdio):
                os.dup2(source, target)
            for number in (signal.SIGINT, *_RESET):
                signal.signal(number, signal.SIG_DFL)
            signal.pthread_sigmask(signal.SIG_SETMASK, ())
            os.execvpe(argv[0], argv, env)
        except OSError as error:
            os.write(writing, bytes([error.errno or 1]))
        finally:
            os._exit(126)
    os.close(writing)
    failure = os.read(reading, 1)
    os.close(reading)
    if failure:
        raise OSError(failure[0], os.strerror(failure[0]))
    return pid


if __name__ == "__main__":
    supervise()
