import os
import socket
import threading

from support.origins import free_port

from sandbox.egress import netns_client, netns_helper


def test_a_socket_from_the_helper_is_not_inherited_by_child_processes():
    client_end, helper_end = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    (helper := threading.Thread(target=netns_helper.serve, args=(helper_end,), daemon=True)).start()
    with helper_end:
        with client_end, netns_client.NetnsClient(client_end).make_socket("client") as sock:
            assert not os.get_inheritable(sock.fileno())
        helper.join()


def test_a_published_port_is_bound_to_loopback():
    [(_, listener)] = netns_client.publish([port := free_port()])
    with listener:
        assert listener.getsockname() == ("127.0.0.1", port)
