"""Tunnels: what each costs, and what happens when there are too many."""

import socket
import subprocess

from support.env import COMMAND, ok
from support.origins import NAME, origin_flags, tcp_server


def echo(connection):
    while data := connection.recv(65536):
        connection.sendall(data)


def test_a_tunnel_takes_two_descriptors_and_no_thread(env):
    port = tcp_server(env, echo).port
    script = f"""python3 -uc 'import socket
held = []
for count in 1, 50:
    for _ in range(count):
        held.append(s := socket.create_connection(("{NAME}", {port}))); s.sendall(bytes(1)); s.recv(1)
    print("open"); input()'"""
    run, proxy = env.start(script, origin_flags(env, port)), env.proxy()
    before = proxy.num_fds()
    print(file=run.stdin, flush=True)
    assert run.stdout.readline() == "open\n"
    assert (proxy.num_fds(), proxy.num_threads()) == (before + 100, 1)


def test_tunnels_beyond_the_descriptor_limit_wait_and_none_fails(env):
    port = tcp_server(env, echo).port
    source = f"""import select, socket
held = [socket.create_connection(("127.0.0.1", {port}), timeout=30) for _ in range(200)]
for s in held: s.sendall(bytes(1))
waiting = set(held)  # None is closed until the proxy has taken all that it will.
while answered := select.select(waiting, [], [], 1)[0]: waiting -= set(answered)
print(sum(s.recv(1) == bytes(1) and not s.close() for s in held))"""
    argv = [COMMAND, *env.exec_args("python3", "-c", source, flags=["--allow", f"127.0.0.1:{port}"])]
    limited = ["env", "SANDBOX_WARM=0", "prlimit", "--nofile=256:256", *argv]
    assert ok(subprocess.run(limited, capture_output=True, text=True)) == "200\n"


def test_a_half_closed_tunnel_still_carries_the_answer(env, start_proxy):
    port = tcp_server(env, lambda s: s.sendall(s.makefile("rb").read() * 2)).port
    with start_proxy(allow=[f"{NAME}:{port}"]).tunnel(port) as client:
        client.sendall(data := bytes(range(256)) * 4000)
        client.shutdown(socket.SHUT_WR)
        assert client.makefile("rb").read() == data * 2
