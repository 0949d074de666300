"""The proxy's container on a mock engine, which can be in a virtual machine."""

import subprocess
import sys
from contextlib import ExitStack, closing
from unittest.mock import MagicMock, Mock

import pytest

from sandbox import Policy, SandboxError
from sandbox.backends.docker.proxy_container import ProxyContainers


def test_a_proxy_on_a_bridge_publishes_its_ports_only_on_loopback():
    engine, spec = Mock(native=False, shares_network=False), Mock(policy=Policy(network={"publish": [8000]}))
    engine.create.side_effect = InterruptedError
    context = Mock(attach_egress=lambda attachment: attachment.start())
    with pytest.raises(SandboxError), closing(ProxyContainers(engine, "image", spec)) as containers:
        containers.attach(context, "sandbox", ExitStack())
    _, _, host_config = engine.create.call_args.args
    assert [binding["HostIp"] for [binding] in host_config["PortBindings"].values()] == ["127.0.0.1"] * 2


def test_a_proxy_that_was_started_for_a_sandbox_that_did_not_start_is_removed():
    engine = MagicMock(shares_network=True)
    ProxyContainers(engine, "image", Mock(policy=Policy())).close()
    engine.remove.assert_called_once_with(engine.create.return_value)


def test_a_proxy_is_removed_while_python_exits():
    source = """
import atexit
from unittest.mock import MagicMock, Mock
from sandbox import Policy
from sandbox.backends.docker.proxy_container import ProxyContainers
engine = MagicMock(shares_network=True, create=Mock(return_value="proxy"), remove=print)
atexit.register(ProxyContainers(engine, "image", Mock(policy=Policy())).close)
"""
    done = subprocess.run([sys.executable, "-c", source], capture_output=True, text=True)
    assert (done.stdout, done.stderr) == ("proxy\n", "")
