"""The supervisor's replies come from the sandbox, so they are untrusted."""

import signal
import socket

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from sandbox.backends.bubblewrap.supervisor import EXITED, MESSAGE, STOPPED
from sandbox.backends.bubblewrap.supervisor_client import SupervisorClient, _SupervisedProcess

INTEGERS = st.integers(-(2**31), 2**31 - 1)


@given(
    st.binary(max_size=30) | st.builds(MESSAGE.pack, st.sampled_from([EXITED, STOPPED]), INTEGERS, INTEGERS)
)
@example(MESSAGE.pack(EXITED, 256, 0))
@example(MESSAGE.pack(EXITED, -1000, 0))
@example(EXITED)
def test_the_sandbox_can_report_nothing_but_an_exit_status(data):
    host_end, guest_end = socket.socketpair()
    with host_end, guest_end:
        guest_end.sendall(data)
        guest_end.shutdown(socket.SHUT_WR)
        process = _SupervisedProcess(SupervisorClient(host_end, {}, None), 0, host_end)
        while (status := process.poll()) is None:
            pass
    assert -signal.NSIG <= status <= 255


@pytest.mark.parametrize(("killed", "status"), [(False, 3), (True, None)])
def test_a_killed_command_has_no_status_until_its_channel_closes(killed, status):
    host_end, guest_end = socket.socketpair()
    with host_end, guest_end:
        process = _SupervisedProcess(SupervisorClient(host_end, {}, None), 0, host_end)
        if killed:
            process.kill()
        guest_end.sendall(MESSAGE.pack(EXITED, 3, 0))
        assert process.poll() == status
        guest_end.shutdown(socket.SHUT_WR)
        assert process.poll() == -signal.SIGKILL
