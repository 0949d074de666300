"""On Linux a blocking write takes all of its bytes, and many programs never look at the count."""

import os
import select
import socket
import subprocess
import threading
import time

import pytest
from support.env import COMMAND, ok, wait_for
from support.named import Named
from support.origins import tcp_server

from sandbox import Policy, Sandbox

SIZE = 3_000_000
BOTH = ["python3", "-c", f"import os; os.write(1, b'o' * {SIZE}); os.write(2, b'e' * {SIZE})"]


def start(env, source):
    argv = [COMMAND, *env.exec_args("python3", "-c", source)]
    process = subprocess.Popen(argv, env=env.environ, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE)
    env.cleanup.enter_context(process)
    env.cleanup.callback(process.kill)
    return process


def test_one_large_write_to_stdout_or_stderr_arrives_whole(backend_env):
    result = backend_env.run(*BOTH)
    assert (ok(result).count("o"), result.stderr.count("e")) == (SIZE, SIZE)
    with Sandbox(Policy(**backend_env.settings), backend_env.work) as box:
        for _ in range(2):
            assert len(box.run(["python3", "-uc", "print('x' * 140000)"]).stdout) == 140001
        box.write_file("large", data := os.urandom(SIZE))
        assert box.read_file("large") == data


@pytest.mark.slow
def test_one_large_write_in_a_named_sandbox_arrives_whole(backend_env):
    Named(backend_env).up()
    result = backend_env.cli("exec", "--in", "dev", "--", *BOTH)
    assert (ok(result).count("o"), result.stderr.count("e")) == (SIZE, SIZE)


@pytest.mark.slow
def test_one_large_write_to_a_terminal_arrives_whole(backend_env):
    size = 130_000 if backend_env.backend == "gvisor" else 500_000  # Its terminals cut a write at 128 KiB.
    terminal = backend_env.terminal(*backend_env.exec_args("python3", "-uc", f"print('#' * {size})"))
    assert terminal.wait() == 0 and terminal.screen.count("#") == size


@pytest.mark.not_on("docker", "seatbelt")
def test_one_large_write_to_a_file_or_socket_arrives_whole(backend_env):
    def count(connection):
        with connection:
            connection.sendall(b"%d" % sum(map(len, iter(lambda: connection.recv(65536), b""))))

    granted = backend_env.cleanup.enter_context(socket.socket(socket.AF_UNIX))
    granted.bind(path := str(backend_env.root / "granted"))
    granted.listen()
    threading.Thread(target=lambda: count(granted.accept()[0]), daemon=True).start()
    port = tcp_server(backend_env, count).port
    source = f"""import os, socket
data = bytes({SIZE})
for name in ("large", "/tmp/large", "/dev/shm/large"):
    file = os.open(name, os.O_RDWR | os.O_CREAT)
    print(os.write(file, data), len(os.pread(file, 2 * len(data), 0)))
for family, address in ((socket.AF_UNIX, {path!r}), (socket.AF_INET, ("127.0.0.1", {port}))):
    client = socket.socket(family)
    client.connect(address)
    sent = os.write(client.fileno(), data)
    client.shutdown(socket.SHUT_WR)
    print(sent, client.recv(99).decode())"""
    output = ok(backend_env.python(source, ["--socket", path, "--allow", f"localhost:{port}"]))
    assert output.split() == [str(SIZE)] * 10


@pytest.mark.slow_on("docker")
def test_a_late_reader_gets_all_the_output(backend_env):
    process = start(backend_env, "import os; os.write(1, bytes(100_000))")
    wait_for(lambda: select.select([process.stdout], [], [], 0)[0])
    time.sleep(0.5)
    assert len(process.stdout.read()) == 100_000 and process.wait(30) == 0


@pytest.mark.not_on("docker")
@pytest.mark.parametrize("size", [100_000, SIZE])
def test_a_signal_ends_a_command_whose_output_nobody_reads(backend_env, size):
    process = start(backend_env, f"import os; os.write(1, bytes({size}))")
    wait_for(lambda: select.select([process.stdout], [], [], 0)[0])
    time.sleep(0.5)
    process.terminate()
    assert process.wait(30) == 143


@pytest.mark.slow_on("docker")
def test_a_background_process_that_keeps_writing_does_not_hold_up_the_result(backend_env):
    with Sandbox(Policy(**backend_env.settings), backend_env.work) as box:
        script = "(while echo noise; do sleep 0.01; done) >&2 & head -c 200000 /dev/zero"
        result = box.run(["sh", "-c", script], timeout=30)
        assert (result.exit_code, len(result.stdout)) == (0, 200_000)
