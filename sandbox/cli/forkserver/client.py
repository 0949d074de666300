"""The `sandbox` command's entry point. It hands the frequent commands to a fork server, or else runs them itself.

Every start pays for the imports here, so it uses only modules that are built into the interpreter.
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

_TIMEOUT_SECONDS = 2.0  # How long to wait for a stopped or overloaded server before starting cold.
WARM_COMMANDS = ("exec", "shell", "up", "ps", "attach", "update", "cp", "stop", "fork", "rm")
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
        from sandbox.util.imports import add_site

        add_site()
    import gc

    gc.set_threshold(200_000)  # Imports make many objects and no garbage.
    from sandbox.cli.main import main

    main()


def hand_over_owner() -> None:
    """In a process that is to become a sandbox's owner. It exits if a fork server's worker has taken that on."""
    arguments = sys.argv[1:]
    if sys.platform == "linux" and not _is_switched_off():
        os.dup2(int(arguments[0]), 0)
        os.dup2(int(arguments[1]), 2)
        sys.argv[1:] = [protocol.OWNER]
        if _run_warm() is not None:
            os._exit(0)
        os.dup2(1, 0)
        sys.argv[1:] = arguments


def _environ() -> "dict[bytes, bytes]":
    return os.environ  # type: ignore[return-value]


def _is_switched_off() -> bool:
    return _environ().get(b"SANDBOX_WARM", b"").strip().lower() in (b"0", b"false", b"no", b"off")


def _may_be_warm(arguments: list[str]) -> bool:
    if (arguments or [""])[0] not in WARM_COMMANDS or _is_switched_off():
        return False
    options = arguments[: arguments.index("--")] if "--" in arguments else arguments
    # In a worker these paths would name the worker's descriptors, not ours.
    return not any("/dev/fd/" in word or "/proc/self/" in word for word in options)


def _socket_name(identity: bytes) -> bytes:
    """Each identity and installation has a server of its own. The name is no secret, and proves nothing."""
    key = int.from_bytes(identity + ascii((sys.executable, _ROOT)).encode()) % ((1 << 127) - 1)
    return b"\0sandbox-warm-%d-%x" % (os.getuid(), key)


def _run_warm() -> int | None:
    """Run the command through a fork server and return its exit status, or None if nothing has run."""
    try:
        for stdio_fd in range(3):
            os.fstat(stdio_fd)
        identity = protocol.identity(os.getpid())
    except OSError:
        return None
    name = _socket_name(identity)
    connection = socket.socket(socket.AF_UNIX)
    try:
        connection.settimeout(_TIMEOUT_SECONDS)
        connection.connect(name)
        # Any process may bind an abstract socket name, so authenticate the server before it gets our
        # environment, with its secrets, and our streams.
        if protocol.identity(protocol.peer_pid(connection)) != identity:
            return None
        if not (nonce := connection.recv(protocol.NONCE_BYTES)):
            raise ConnectionResetError  # The server's code was out of date, so it has exited.
        connection.settimeout(None)
        return _run_in_worker(connection, nonce)
    except (ConnectionRefusedError, ConnectionResetError):
        _start_server(name)
    except OSError:
        pass
    finally:
        connection.close()
    return None


def _run_in_worker(connection: "socket.socket", nonce: bytes) -> int | None:
    """Send the request, then forward signals to the worker until it reports the exit status."""
    descriptors = [0, 1, 2, os.open(".", os.O_PATH)]
    if any(word.startswith(("--ask", "--in", "--name", "attach")) for word in sys.argv):
        try:  # noqa: SIM105
            descriptors.append(os.open("/dev/tty", os.O_RDWR))
        except OSError:
            pass
    umask = os.umask(0)
    os.umask(umask)
    ignored = [number for number in signals.FORWARDED if signal.getsignal(number) == signal.SIG_IGN]
    request = marshal.dumps((sys.argv[1:], _environ(), umask, ignored))
    rights = b"".join(number.to_bytes(4, sys.byteorder) for number in descriptors)
    connection.sendmsg([nonce, len(request).to_bytes(4)], [(socket.SOL_SOCKET, socket.SCM_RIGHTS, rights)])
    connection.sendall(request)

    def forward(number: int, _: object) -> None:
        try:  # noqa: SIM105
            connection.send(bytes([number]), socket.MSG_DONTWAIT)
        except OSError:
            pass

    previous = {
        number: signal.signal(number, forward) for number in signals.FORWARDED if number not in ignored
    }
    started = False
    while message := _receive_byte(connection):
        if message == protocol.EXITED and (status := _receive_byte(connection)):
            return status[0]
        if message == protocol.SUSPEND:
            signals.stop_like_ctrl_z()
        started = True
    if not started:
        for number, handler in previous.items():
            signal.signal(number, handler)
        return None
    os.write(2, b"sandbox: the process that ran this command was killed, and the sandbox with it\n")
    return 125


def _receive_byte(connection: "socket.socket") -> bytes:
    try:
        return connection.recv(1)
    except OSError:
        return b""


def _start_server(name: bytes) -> None:
    """Start a server as a daemon, for later runs.

    The name is bound first, so only one of several racing clients succeeds. Connections are refused until the
    server listens.
    """
    listener = socket.socket(socket.AF_UNIX)
    try:
        listener.bind(name)
        if child := os.fork():
            os.waitpid(child, 0)
            return
        try:
            os.setsid()
            if not os.fork():
                _exec_server(listener.fileno())
        finally:
            os._exit(0)
    except OSError:
        pass
    finally:
        listener.close()


def _exec_server(listener: int) -> None:
    """The server outlives this run and serves others, so it inherits no stream, working directory or variable."""
    os.chdir("/")
    os.dup2(listener, 0)
    os.dup2(os.open("/dev/null", os.O_WRONLY), 1)
    os.dup2(1, 2)
    for number in map(int, os.listdir("/proc/self/fd")):
        if number > 2:
            os.closerange(number, number + 1)
    from sandbox.util.imports import python_arguments

    arguments = python_arguments("from sandbox.cli.forkserver.server import main; main()")
    os.execve(sys.executable, [sys.executable, *arguments], {})
