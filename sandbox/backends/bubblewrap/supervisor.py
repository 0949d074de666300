"""The supervisor: pid 1 of a sandbox, which starts and kills its commands.

This file runs in the sandbox, alone and without `site`, so it imports only modules that load quickly.

Each command is started by a worker process. A worker is a subreaper: it adopts its command's orphans,
and lives for as long as it has any. So a process that is reparented to the supervisor has lost its
worker, and is killed. Killing a worker thus ends exactly one command's process tree. No command can
prevent that by a signal, since the kernel protects pid 1 from its own namespace.
"""

import _ctypes
import _socket
import _struct  # type: ignore[import-not-found,unused-ignore]
import marshal
import os
import select
import sys
import warnings  # noqa: F401  # `os.execvpe` imports it, and by then the root may be an image.

TYPE_CHECKING = False
if TYPE_CHECKING:
    import signal
    from typing import Any, NoReturn

    from sandbox.backends.gvisor.output import Output
    from sandbox.backends.gvisor.terminal import Terminal

    Ids = tuple[int, int, list[int]]  # A user, a group and more groups.
    Relays = tuple[type[Terminal], type[Output]] | None
else:
    import _signal as signal

MESSAGE = _struct.Struct("=cii")  # In both directions: a message type and two integers.
NEW_WORKER, KILL = b"N", b"K"  # To the supervisor, with a worker's id.
BEGIN = b"B"  # To the supervisor, first: the OOM score for commands, and a descriptor to set its own by.
EXEC = b"J"  # To a worker, with the length of the marshalled command that follows.
SIGNAL = b"S"  # To a worker, with the signal and whether it is for the process group.
RESIZE = b"W"  # To a worker that has a terminal of its own, with the rows and columns.
EXITED, STOPPED = b"X", b"Z"  # From a worker. EXITED has the status, and one of these states of the worker:
SPENT, REUSABLE, HAS_CHILDREN = range(3)
CONTROL_FD = 3
_PR_SET_DUMPABLE, _PR_SET_CHILD_SUBREAPER = 4, 36
_PR_CAP_AMBIENT, _CLEAR_ALL = 47, 4
_TIOCSCTTY = 0x540E
_SET_MODE_FILTER, _LISTENER_FLAGS = 1, 8 | 32  # SECCOMP_FILTER_FLAG_NEW_LISTENER and _WAIT_KILLABLE_RECV.
# HUP, INT, QUIT, USR1, USR2, TERM, TSTP, TTIN and TTOU. A broad `pkill` in the sandbox should not kill a
# worker, and with it an unrelated command.
_BLOCKED_SIGNALS = (1, 2, 3, 10, 12, 15, 20, 21, 22)
_ENDING_SIGNALS = (1, 2, 3, 9, 15)
_RESET_SIGNALS = (13, 25)  # Python ignores SIGPIPE and SIGXFSZ.


def _libc(name: str, *arguments: int) -> None:
    calls: Any = _ctypes
    if calls.call_function(calls.dlsym(calls.dlopen(None), name), arguments) != 0:
        raise OSError(f"{name} failed")


def _receive(channel: _socket.socket) -> "tuple[bytes, int, int, list[int]]":
    try:
        data, ancillary, _, _ = channel.recvmsg(
            MESSAGE.size, 64, _socket.MSG_CMSG_CLOEXEC | _socket.MSG_WAITALL
        )
    except OSError:
        os._exit(0)
    if len(data) < MESSAGE.size:
        os._exit(0)
    kind, first, second = MESSAGE.unpack(data)
    return (
        kind,
        first,
        second,
        [number for _, _, packed in ancillary for number in memoryview(packed).cast("i")],
    )


def _make_poller(channel: _socket.socket) -> "tuple[select.poll, int]":
    """A poller that wakes for a message or for SIGCHLD, and the descriptor that signals the latter."""
    wakeup_read, wakeup_write = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    signal.set_wakeup_fd(wakeup_write, warn_on_full_buffer=False)
    poller = select.poll()
    poller.register(channel, select.POLLIN)
    poller.register(wakeup_read, select.POLLIN)
    return poller, wakeup_read


def _reap_children() -> "tuple[list[tuple[int, int]], bool]":
    """The pid and status of each child that has exited or stopped, and whether any child is left."""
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


def _swap_oom_score(descriptors: list[int], score: bytes) -> bytes:
    """Returns the earlier score."""
    try:
        earlier = os.pread(descriptors[0], 16, 0)
        os.pwrite(descriptors[0], score, 0)
    except (OSError, IndexError):
        return score
    return earlier


def _find_orphans(workers: "dict[int, Any]") -> list[int]:
    """The supervisor's children that are not workers, and their descendants."""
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


def _report_ready_with_listener(control: _socket.socket, filter_path: str, seccomp_call: int) -> None:
    """For `--trace`: install its filter, and send the launcher the listener, or else the number of the error."""
    import ctypes

    signal.siginterrupt(signal.SIGCHLD, False)  # Or a call that waits for the tracer could fail with EINTR.
    with open(filter_path, "rb") as file:
        code = ctypes.create_string_buffer(file.read())
    program = _struct.pack("HP", len(code) // 8, ctypes.addressof(code))
    listener = ctypes.CDLL(None, use_errno=True).syscall(
        seccomp_call, _SET_MODE_FILTER, _LISTENER_FLAGS, program
    )
    if listener < 0:
        control.send(bytes([ctypes.get_errno()]))
        os._exit(1)
    control.sendmsg([b"\n"], [(_socket.SOL_SOCKET, _socket.SCM_RIGHTS, _struct.pack("i", listener))])
    os.close(listener)  # Whoever has it can answer for the tracer.


def block_signals() -> None:
    signal.pthread_sigmask(signal.SIG_SETMASK, _BLOCKED_SIGNALS)


def supervise(relays: "Relays" = None, *, is_worker: bool = False) -> None:
    """With `relays`, a command gets a new terminal and new output pipes, and not those that the launcher passes.

    `is_worker` saves a fork, which is slow in gVisor: this process runs one command, and a kill ends the sandbox.
    """
    signal.signal(signal.SIGCHLD, lambda *_: None)
    os.set_inheritable(CONTROL_FD, False)
    control = _socket.socket(fileno=CONTROL_FD)
    poller, wakeup_read = _make_poller(control)
    workers: dict[int, tuple[int, int]] = {}  # Each worker's id and channel, by pid.
    # A dead worker's channel stays open until its process tree is gone. End-of-file then tells the launcher.
    dead_channels: list[int] = []
    if len(sys.argv) > 1:
        _report_ready_with_listener(control, sys.argv[1], int(sys.argv[2]))
    else:
        control.send(b"\n")
    sys.meta_path.clear()
    _, command_score, _, score_files = _receive(control)
    _libc("prctl", _PR_SET_DUMPABLE, 0, 0, 0, 0)  # Blocks ptrace, and access to our fds through /proc.
    if is_worker:
        _run_command(control, poller, wakeup_read, relays)
        while True:  # Until the launcher ends the sandbox.
            _receive(control)
    while True:
        for descriptor, _ in poller.poll(1 if dead_channels else None):
            if descriptor == wakeup_read:
                os.read(wakeup_read, 4096)
                continue
            kind, worker_id, _, channels = _receive(control)
            if kind == KILL:
                for pid in [pid for pid, worker in workers.items() if worker[0] == worker_id]:
                    _kill(pid)
            elif channels:
                own_score = _swap_oom_score(score_files, b"%d" % command_score)  # For the worker to inherit.
                try:
                    workers[os.fork() or _run_worker(channels[0], control, relays)] = (
                        worker_id,
                        channels[0],
                    )
                except OSError:
                    os.close(channels[0])
                _swap_oom_score(score_files, own_score)
        for pid, status in _reap_children()[0]:
            if pid in workers and os.WIFSTOPPED(status):
                _kill(pid, signal.SIGCONT)
            elif pid in workers:
                dead_channels.append(workers.pop(pid)[1])
        if dead_channels:
            orphans = _find_orphans(workers)
            for pid in orphans:
                _kill(pid)
            while dead_channels and not orphans:
                os.close(dead_channels.pop())


def _run_worker(descriptor: int, control: _socket.socket, relays: "Relays") -> "NoReturn":
    try:
        os.dup2(descriptor, control.detach(), inheritable=False)
        signal.set_wakeup_fd(-1)
        os.closerange(CONTROL_FD + 1, max(map(int, os.listdir("/proc/self/fd"))) + 1)
        _libc("prctl", _PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
        channel = _socket.socket(fileno=CONTROL_FD)
        poller, wakeup_read = _make_poller(channel)
        while _run_command(channel, poller, wakeup_read, relays):
            pass
        while True:
            os.wait()
    finally:
        os._exit(0)


def _run_command(channel: _socket.socket, poller: "select.poll", wakeup_read: int, relays: "Relays") -> bool:
    """Run one command, and return whether this worker can take another."""
    kind, length, _, descriptors = _receive(channel)
    if kind != EXEC:
        return True
    body = b""
    while len(body) < length:
        body += channel.recv(length - len(body)) or os._exit(0)
    argv, env, cwd, slots, umask, user, terminal_state = marshal.loads(body)
    *stdio, terminal = [None if slot is None else descriptors[slot] for slot in slots]
    relay: Any = None
    outputs = {
        fd: relays[1](fd, poller, bool(user)) for fd in {*stdio[1:]} if relays and fd and fd != terminal
    }
    stdio[1:] = [outputs[fd].write_end if fd in outputs else fd for fd in stdio[1:]]
    descriptors += [output.write_end for output in outputs.values()]
    if relays and terminal is not None:
        relay = relays[0](terminal, terminal_state, poller)
        *stdio, terminal = [relay.slave if fd == terminal else fd for fd in (*stdio, terminal)]
    null = os.open("/dev/null", os.O_RDWR)
    own_umask = None if umask is None else os.umask(umask)
    pid, code = _start(argv, env, cwd, [null if fd is None else fd for fd in stdio], terminal, user)
    if own_umask is not None:
        os.umask(own_umask)
    for descriptor in (null, *descriptors):
        os.close(descriptor)
    has_children, sent = False, set()
    while code is None:
        for descriptor, _ in poller.poll():
            if descriptor == CONTROL_FD:
                kind, first, second, _ = _receive(channel)
                relay.resize(first, second) if kind == RESIZE else _kill(-pid if second else pid, first)
                sent.add((kind, first))
                continue
            if descriptor != wakeup_read:
                for each in (*outputs.values(), *filter(None, [relay])):
                    each.step(descriptor)
                continue
            os.read(wakeup_read, 4096)
            changes, has_children = _reap_children()
            for changed, status in changes:
                if changed == pid and not os.WIFSTOPPED(status):
                    code = os.waitstatus_to_exitcode(status)
                elif changed == pid and terminal is not None:
                    channel.send(MESSAGE.pack(STOPPED, 0, 0))
    if relay:
        relay.close()
    for output in outputs.values():
        output.command_ended()
    # Until its output is delivered, the command counts as blocked in a write, so a signal still ends it.
    while any(output.owed for output in outputs.values()) and (SIGNAL, -code) not in sent:
        if _relay(outputs, poller, wakeup_read):
            kind, first, _, _ = _receive(channel)
            if kind == SIGNAL and first in _ENDING_SIGNALS:
                code = -first
                break
    for output in () if has_children else outputs.values():
        output.close()
    state = HAS_CHILDREN if has_children else REUSABLE if terminal is None else SPENT
    channel.send(MESSAGE.pack(EXITED, code, state))
    if has_children and outputs:
        poller.unregister(channel)
        while any(output.is_open for output in outputs.values()):
            _relay(outputs, poller, wakeup_read)
    return state == REUSABLE


def _relay(outputs: "dict[Any, Output]", poller: "select.poll", wakeup_read: int) -> bool:
    """One step, for a command that has ended. Returns whether a message has come."""
    woken = dict(poller.poll())
    if wakeup_read in woken:
        os.read(wakeup_read, 4096)
        _reap_children()
    for descriptor in woken:
        for output in outputs.values():
            output.step(descriptor)
    return CONTROL_FD in woken


def _start(
    argv: list[bytes],
    env: dict[bytes, bytes],
    cwd: bytes,
    stdio: list[int],
    terminal: int | None,
    user: tuple[bytes, list[bytes]] | None,
) -> tuple[int, int | None]:
    """Returns (pid, None), or (0, the status that a shell would give) if the command cannot start."""
    subject = b"user " + (user[0] if user else b"")
    try:
        ids = user and _find_user(*user, env)
        os.chdir(subject := cwd)
        subject = argv[0]
        os.putenv(b"PATH", env.get(b"PATH", b""))
        try:
            return _spawn(argv, env, stdio, terminal, ids), None
        except OSError as error:
            if error.errno != 8:  # ENOEXEC: a script with no #! line, which a shell knows how to run.
                raise
            return _spawn([b"/bin/sh", b"-c", b'"$@"', b"sandbox", *argv], env, stdio, terminal, ids), None
    except (OSError, ValueError) as error:
        missing = isinstance(error, FileNotFoundError) and subject is argv[0]
        cause = "not found" if missing else getattr(error, "strerror", None) or str(error)
        os.write(stdio[2], b"sandbox: %s: %s\n" % (subject[:1000], cause.encode()))
        return 0, 127 if missing else 126


def _rows(path: str) -> list[list[bytes]]:
    try:
        with open(path, "rb") as file:
            rows = [line.split(b":") for line in file.read(1 << 24).splitlines()]
    except OSError:
        return []
    return [row for row in rows if len(row) > 3 and row[2].isdigit()]


def _find_user(user: bytes, given: list[bytes], env: dict[bytes, bytes]) -> "Ids":
    """In the sandbox's files as they are now. For another user, this sets the variables that were not `given`."""
    name, _, group = user.partition(b":")
    accounts, groups = [row for row in _rows("/etc/passwd") if len(row) > 5], _rows("/etc/group")
    number = b"0" if name == b"root" else name
    own_group = b"%d" % (os.getgid() * (number == b"%d" % os.getuid()))  # As in Docker, another gets root's.
    unlisted = [[name, b"", number, own_group, b"", b"/"]] * number.isdigit()
    found = [row for row in (*accounts, *unlisted) if name in (row[0], row[2])]
    gids = [group] if group.isdigit() else [row[2] for row in groups if row[0] == group]
    if not found or (group and not gids):
        raise ValueError("the sandbox has no such user" + " or group" * bool(group))
    name, _, uid, gid, _, home = found[0][:6]
    more = [] if group else [int(row[2]) for row in groups if name in row[3].split(b",")]
    with open("/proc/self/uid_map", "rb") as file:
        ranges = [list(map(int, line.split())) for line in file]
    if not any(first <= int(uid) < first + count for first, _, count in ranges):
        raise ValueError("this sandbox has only one user" if len(ranges) == 1 else "its id is too large")
    if int(uid) != os.getuid():
        env |= {
            key: to
            for key, to in {b"HOME": home, b"USER": name, b"LOGNAME": name}.items()
            if key not in given
        }
    return int(uid), int(gids[0] if group else gid), more


def _become(uid: int, gid: int, groups: list[int]) -> None:
    for descriptor in (
        range(3) if uid != os.getuid() else ()
    ):  # So that it can open /dev/stdout and its terminal.
        if os.isatty(descriptor):
            os.fchown(descriptor, uid, -1)
        elif os.fstat(descriptor).st_mode == 0o10600:  # A pipe that is only ours.
            os.fchmod(descriptor, 0o666)
    try:
        os.setgroups([gid, *groups])
    except PermissionError:  # As the sandbox's only user.
        if uid != os.getuid():
            raise
    os.setgid(gid)
    os.setuid(uid)


def _spawn(
    argv: list[bytes], env: dict[bytes, bytes], stdio: list[int], terminal: int | None, ids: "Ids | None"
) -> int:
    if terminal is None and not ids:
        actions = [(os.POSIX_SPAWN_DUP2, source, target) for target, source in enumerate(stdio)]
        return os.posix_spawnp(
            argv[0], argv, env, file_actions=actions, setpgroup=0, setsigmask=(), setsigdef=_RESET_SIGNALS
        )
    # The worker leads the session, since the kernel ignores Ctrl-Z for an orphaned process group.
    if terminal is not None and os.getsid(0) != os.getpid():
        os.setsid()
        _libc("ioctl", terminal, _TIOCSCTTY, 0)
    error_read, error_write = os.pipe()
    if not (pid := os.fork()):
        try:
            os.setpgid(0, 0)
            if terminal is not None:
                os.tcsetpgrp(terminal, os.getpid())
            for target, source in enumerate(stdio):
                os.dup2(source, target)
            if ids:
                _become(*ids)
            for number in (signal.SIGINT, *_RESET_SIGNALS):
                signal.signal(number, signal.SIG_DFL)
            signal.pthread_sigmask(signal.SIG_SETMASK, ())
            os.execvpe(argv[0], argv, env)
        except OSError as error:
            os.write(error_write, bytes([error.errno or 1]))
        finally:
            os._exit(126)
    os.close(error_write)
    failure = os.read(error_read, 1)
    os.close(error_read)
    if failure:
        raise OSError(failure[0], os.strerror(failure[0]))
    return pid


if __name__ == "__main__":
    _libc("prctl", _PR_CAP_AMBIENT, _CLEAR_ALL, 0, 0, 0)  # Of its commands, only root's get capabilities.
    block_signals()
    supervise()
