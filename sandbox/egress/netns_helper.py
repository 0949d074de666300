"""The netns helper: makes sockets in a sandbox's network namespace, and passes them to a process outside it.

This file also runs as a script, with the standard library alone:
    netns_helper.py DESCRIPTOR    serve that connection
    netns_helper.py PATH          serve whoever connects to PATH

A request is a packet of words, which may carry the descriptor of a namespace to enter first. Its reply
is an errno, 0 for success, with the socket if one was made.
"""

import errno
import fcntl
import os
import socket
import struct
import sys

# Resolvers ignore IPv4 on a machine whose only address is 127.0.0.1, so the sandbox has this one too.
GUEST_ADDRESS = "127.77.0.1"
IP_PKTINFO = 8
_NS_GET_USERNS = 0xB701
_LOOPBACK_INDEX = 1
_RTM_NEWADDR, _RTM_NEWROUTE = 20, 24
_SO_ATTACH_FILTER = 26
# Classic BPF, as (code, jump if true, jump if false, operand). It keeps the reset with which the kernel
# answers a SYN to a closed port, unless that port is on the sandbox's own 127.0.x.x.
_RESET_FILTER = (
    (0xB1, 0, 0, 0),  # x = the length of the IP header
    (0x50, 0, 0, 13),  # the TCP flags
    (0x15, 0, 5, 0x14),  # are RST and ACK
    (0x40, 0, 0, 4),  # the sequence number
    (0x15, 0, 3, 0),  # is zero
    (0x28, 0, 0, 12),  # the first half of the source address
    (0x15, 1, 0, 0x7F00),  # is not 127.0
    (0x06, 0, 0, 128),  # keep
    (0x06, 0, 0, 0),  # drop
)


def enter(namespace: int) -> None:
    """Join a network namespace, by way of the user namespace that owns it. No privilege is needed."""
    if sys.platform == "linux":
        owner = fcntl.ioctl(namespace, _NS_GET_USERNS)
        if not os.path.samestat(os.fstat(owner), os.stat("/proc/self/ns/user")):
            os.setns(owner, os.CLONE_NEWUSER)
        os.setns(namespace, os.CLONE_NEWNET)


def serve(connection: socket.socket) -> None:
    while True:
        request, namespaces, _, _ = socket.recv_fds(connection, 256, 1)
        if not request:
            return
        try:
            for namespace in namespaces:
                enter(namespace)
            sock = _handle_request(*request.decode().split())
        except OSError as error:
            connection.send(b"%d" % (error.errno or errno.EINVAL))
            continue
        socket.send_fds(connection, [b"0"], [sock.fileno()] if sock else [])
        if sock:
            sock.close()


def _handle_request(kind: str, address: str = GUEST_ADDRESS, port: str = "0") -> socket.socket | None:
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    packed = socket.inet_pton(family, address)
    if kind == "listener":
        return socket.create_server((address, int(port)), family=family, backlog=1024)
    if kind == "client":
        return socket.socket(family)
    if kind == "dns":
        sock = socket.socket(type=socket.SOCK_DGRAM)
        sock.setsockopt(socket.IPPROTO_IP, IP_PKTINFO, 1)
        sock.bind(("0.0.0.0", 53))  # This also answers clients that bring their own server's address.
        return sock
    if kind == "resets":
        return _make_reset_socket()
    if kind == "address":  # With no wait for duplicate detection, in the host's scope.
        header = struct.pack("BBBBI", family, len(packed) * 8, 2, 254, _LOOPBACK_INDEX)
        _rtnetlink(_RTM_NEWADDR, header, {1: packed, 2: packed})
    elif kind == "route":  # Every IPv4 address is local, so a connection to any of them can be seen.
        header = struct.pack("8BI", family, 0, 0, 0, 254, 3, 254, 2, 0)
        _rtnetlink(_RTM_NEWROUTE, header, {4: struct.pack("I", _LOOPBACK_INDEX), 7: packed})
    return None


def _make_reset_socket() -> socket.socket:
    from array import array

    program = array("B", b"".join(struct.pack("HBBI", *step) for step in _RESET_FILTER))
    sock = socket.socket(type=socket.SOCK_RAW, proto=socket.IPPROTO_TCP)
    sock_fprog = struct.pack("HP", len(_RESET_FILTER), program.buffer_info()[0])
    sock.setsockopt(socket.SOL_SOCKET, _SO_ATTACH_FILTER, sock_fprog)
    return sock


def _rtnetlink(kind: int, header: bytes, attributes: dict[int, bytes]) -> None:
    """Make one change through rtnetlink(7)."""
    if sys.platform == "linux":
        body = header + b"".join(struct.pack("HH", 4 + len(v), name) + v for name, v in attributes.items())
        request_acknowledge_create = 0x405
        with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW) as kernel:
            kernel.send(struct.pack("IHHII", 16 + len(body), kind, request_acknowledge_create, 1, 0) + body)
            failure = -struct.unpack_from("i", kernel.recv(4096), 16)[0]
        if failure not in (0, errno.EEXIST):
            raise OSError(failure, os.strerror(failure))


def _listen(path: str) -> None:
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener:
        os.umask(0)  # Only the proxy, which is another user, shares this folder.
        listener.bind(path)
        listener.listen()
        with listener.accept()[0] as connection:
            serve(connection)


if __name__ == "__main__":
    if sys.argv[1].isdigit():
        serve(socket.socket(fileno=int(sys.argv[1])))
    else:
        _listen(sys.argv[1])
