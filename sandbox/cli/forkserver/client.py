"""The `sandbox` command's first code. It hands `exec` and `shell` to a warm parent, or else runs them itself.

Every import here is paid on every run, so it keeps to what is built into the interpreter.
"""

import marshal
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    import os
    import signal
    import socket

    from sandbox.cli.forkserver import protocol
    from sandbox.util import signals
elif sys.platform == "linux":
    import _signal as signal
    import _socket as socket
    import posix as os

    from sandbox.cli.forkserver import protocol
    from sandbox.util import signals

_TIMEOUT_SECONDS = 2.0  # Seconds to wait for a parent that may be stopped or swamped, before running cold.
_ROOT = __file__.rsplit("/", 4)[0]


def main() -> None:
    if sys.platform == "linux" and _may_be_warm(sys.argv[1:]):
        try:
            status = _run_warm()
        except KeyboardInterrupt:
            status = 130
        if status is not None:
            os._exit(status)
    if "site" not in sys.modules:
        import site

        site.main()
    import gc

    gc.set_threshold(200_000)  # Imports make many objects and no garbage.
    from sandbox.cli.main import main

    main()


def _environ() -> "dict[bytes, bytes]":
    return os.environ  # type: ignore[return-value]


def _may_be_warm(arguments: list[str]) -> bool:
    if (
        arguments[:1] not in (["exec"], ["shell"])
        or _environ().get(b"SANDBOX_WARM", b"").strip().lower() in protocol.OFF
    ):
        return False
    options = arguments[: arguments.index("--")] if "--" in arguments else arguments
    return not any("/dev/fd/" in word or "/proc/self/" in word for word in options)  # Those are ours alone.


def _run_warm() -> int | None:
    """None means that nothing has run."""
    try:
        for standard in range(3):
            os.fstat(standard)
        identity = protocol.identity(os.getpid())
    except OSError:
        return None
    key = int.from_bytes(identity + ascii((sys.executable, _ROOT)).encode()) % ((1 << 127) - 1)
    name = b"\0sandbox-warm-%d-%x" % (os.getuid(), key)
    connection = socket.socket(socket.AF_UNIX)
    try:
        connection.settimeout(_TIMEOUT_SECONDS)
        connection.connect(name)
        # Anybody may bind such a name, and we are about to hand over our secrets and streams.
        if protocol.identity(protocol.peer(connection)) != identity:
            return None
        if not (greeting := connection.recv(protocol.GREETING)):
            raise ConnectionResetError  # Its code is out of date, and it has left.
        connection.settimeout(None)
        return _hand_over(connection, greeting)
    except (ConnectionRefusedError, ConnectionResetError):
        _start_parent(name)
    except OSError:
        pass
    finally:
        connection.close()
    return None


def _hand_over(connection: "socket.socket", greeting: bytes) -> int | None:
    descriptors = [0, 1, 2, os.open(".", os.O_PATH)]
    if "--ask" in sys.argv:
        try:  # noqa: SIM105
            descriptors.append(os.open("/dev/tty", os.O_RDWR))
        except OSError:
            pass
    umask = os.umask(0)
    os.umask(umask)
    ignored = [number for number in signals.FORWARDED if signal.getsignal(number) == signal.SIG_IGN]
    request = marshal.dumps((sys.argv[1:], _environ(), umask, ignored))
    rights = b"".join(number.to_bytes(4, sys.byteorder) for number in descriptors)
    connection.sendmsg([greeting, len(request).to_bytes(4)], [(socket.SOL_SOCKET, socket.SCM_RIGHTS, rights)])
    connection.sendall(request)

    def forward(number: int, _: object) -> None:
        try:  # noqa: SIM105
            connection.send(bytes([number]), socket.MSG_DONTWAIT)
        except OSError:
            pass

    before = {number: signal.signal(number, forward) for number in signals.FORWARDED if number not in ignored}
    started = False
    while news := _hear(connection):
        if news == protocol.EXITED and (status := _hear(connection)):
            return status[0]
        if news == protocol.SUSPEND:
            signals.stop_like_ctrl_z()
        started = True
    if not started:
        for number, handler in before.items():
            signal.signal(number, handler)
        return None
    os.write(2, b"sandbox: the process that ran this command was killed, and the sandbox with it\n")
    return 125


def _hear(connection: "socket.socket") -> bytes:
    try:
        return connection.recv(1)
    except OSError:
        return b""


def _start_parent(name: bytes) -> None:
    """Binding the name here settles a race between first starts. It is refused until the parent listens."""
    listener = socket.socket(socket.AF_UNIX)
    try:
        listener.bind(name)
        if child := os.fork():
            os.waitpid(child, 0)
            return
        try:
            os.setsid()
            if not os.fork():
                _become_parent(listener.fileno())
        finally:
            os._exit(0)
    except OSError:
        pass
    finally:
        listener.close()


def _become_parent(listener: int) -> None:
    """It outlives this run and serves others, so it keeps nothing of ours: no stream, folder or variable."""
    os.chdir("/")
    os.dup2(listener, 0)
    os.dup2(os.open("/dev/null", os.O_WRONLY), 1)
    os.dup2(1, 2)
    for number in map(int, os.listdir("/proc/self/fd")):
        if number > 2:
            os.closerange(number, number + 1)
    from sandbox.util.paths import import_root

    code = "import sys; sys.path.append(sys.argv[1]); from sandbox.cli.forkserver.server import main; main()"
    os.execve(sys.executable, [sys.executable, "-I", "-X", "utf8", "-c", code, import_root()], {})
