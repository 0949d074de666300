"""The worker's checks on a request, which stand behind the identity check and so are tested directly."""

import marshal
import os
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from sandbox.cli.forkserver import protocol, worker
from sandbox.util.processes import PidFd

REQUEST = (["exec", "true"], {}, 0o22, [])


def receive(client, echo=lambda nonce: nonce, length=None):
    """Send a request from this process to a worker that has checked the identity of `client`."""
    body = marshal.dumps(REQUEST)
    worker_end, client_end = socket.socketpair()
    with ThreadPoolExecutor(1) as pool, worker_end, client_end, closing(client), open(os.devnull) as file:
        received = pool.submit(worker._receive, worker_end, client)
        header = echo(client_end.recv(protocol.NONCE_BYTES)) + (length or len(body)).to_bytes(4)
        socket.send_fds(client_end, [header], [file.fileno()])
        client_end.sendall(body)
        client_end.shutdown(socket.SHUT_WR)
        [descriptor], request = received.result()
    with open(descriptor):
        return request, os.get_inheritable(descriptor)


def test_a_valid_request_is_received_and_its_descriptors_are_not_inherited():
    assert receive(PidFd(os.getpid())) == (REQUEST, False)


def test_a_request_must_echo_a_fresh_nonce():
    seen = []
    receive(PidFd(os.getpid()), echo=lambda nonce: seen.append(nonce) or nonce)
    with pytest.raises(PermissionError):
        receive(PidFd(os.getpid()), echo=lambda _: seen[0])


def test_a_request_must_come_from_the_process_that_was_checked():
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as other, pytest.raises(PermissionError):
        receive(PidFd(other.pid))


def test_a_request_from_a_reused_pid_is_refused():
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as exited:
        client = PidFd(exited.pid)
    client.pid = os.getpid()  # As if the kernel had given us the pid of the process that was checked.
    with pytest.raises(PermissionError):
        receive(client)


def test_an_oversized_request_is_refused():
    with pytest.raises(PermissionError):
        receive(PidFd(os.getpid()), length=(16 << 20) + 1)
