"""The proxy's container, and the helper that hands it sockets from the workspace's network.

The workspace has only loopback, so it has no route to a bridge, to Docker's DNS or to another run. The
helper shares that network and the proxy's /dev/shm, where the two meet. The workspace shares neither files
nor processes with them.
"""

import os
import socket
import threading
from contextlib import ExitStack, suppress
from typing import Any

from sandbox.backends.base import RunContext, SandboxSpec
from sandbox.backends.docker.engine import Engine, frames
from sandbox.egress.control_client import ProxyProcess
from sandbox.egress.settings import Placement
from sandbox.util.paths import PROXY_PACKAGE

_MEETING = "/dev/shm/factory"
_DOOR = 13129
_HOST = "host.docker.internal"


def start(
    engine: Engine, image: str, spec: SandboxSpec, context: RunContext, workspace: str, undo: ExitStack
) -> None:
    shares_network = engine.native and not engine.rootless
    placement = Placement(_MEETING) if shares_network else Placement(_MEETING, "0.0.0.0", _DOOR, _HOST)
    config: dict[str, Any] = {
        "Image": image,
        "User": "65534:65534",
        "Entrypoint": ["python3", "-m", PROXY_PACKAGE],
    }
    host: dict[str, Any] = {"NetworkMode": "host", "IpcMode": "shareable"}
    if not shares_network:
        ports = {_DOOR: "", **{port: str(port) for port in spec.policy.network.publish}}
        bindings = {f"{port}/tcp": [{"HostIp": "127.0.0.1", "HostPort": out}] for port, out in ports.items()}
        config["ExposedPorts"] = {port: {} for port in bindings}
        host |= {"NetworkMode": "bridge", "PortBindings": bindings, "ExtraHosts": [f"{_HOST}:host-gateway"]}
    proxy = engine.create(spec.run, config, host)
    undo.callback(engine.remove, proxy)
    stream = undo.enter_context(engine.attach(proxy))
    engine.api.start(proxy)

    helper = engine.create(
        spec.run,
        {
            "Image": image,
            "User": "0:0",
            "Entrypoint": ["python3", "-IS", "sandbox/egress/netns_helper.py", _MEETING],
        },
        {
            "NetworkMode": f"container:{workspace}",
            "IpcMode": f"container:{proxy}",
            "CapAdd": ["NET_ADMIN", "NET_RAW"],
        },
    )
    undo.callback(engine.remove, helper)
    engine.api.start(helper)

    def host_port(port: int) -> int:
        return port if shares_network else int((engine.api.port(proxy, port) or [])[0]["HostPort"])

    def end() -> None:
        with suppress(OSError):
            stream.shutdown(socket.SHUT_RDWR)

    reading, writing = os.pipe()
    threading.Thread(target=_unwrap, args=(stream, writing), daemon=True).start()
    undo.callback(spec.proxy.close)
    started = ProxyProcess(reading, os.dup(stream.fileno()), end, host_port)
    spec.proxy.attach_started(context.loop, context.audit_log, started, placement)


def _unwrap(stream: socket.socket, sink: int) -> None:
    with suppress(OSError, ValueError), open(sink, "wb") as pipe:
        for kind, data in frames(stream):
            if kind == 1:
                pipe.write(data)
                pipe.flush()
