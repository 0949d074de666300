"""The proxy's container in a virtual machine, of which only a mock is at hand."""

from contextlib import ExitStack
from unittest.mock import Mock

import pytest

from sandbox import Policy, SandboxError
from sandbox.backends.docker import proxy_container


def test_a_proxy_on_a_bridge_publishes_its_ports_only_on_loopback():
    engine, spec = Mock(native=False, shares_network=False), Mock(policy=Policy(network={"publish": [8000]}))
    engine.create.side_effect = InterruptedError
    context = Mock(attach_egress=lambda attachment: attachment.start())
    with pytest.raises(SandboxError):
        proxy_container.start(engine, "image", spec, context, "sandbox", ExitStack())
    _, _, host_config = engine.create.call_args.args
    assert [binding["HostIp"] for [binding] in host_config["PortBindings"].values()] == ["127.0.0.1"] * 2
