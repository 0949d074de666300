"""Starts the proxy's container, and the netns helper that passes it sockets from the sandbox's network.

The sandbox's container has only loopback, so it has no route to a bridge, to Docker's DNS or to another
run. The helper shares that network namespace, and also the proxy's /dev/shm, which holds the unix
socket between the two. The sandbox shares neither files nor processes with them.
"""

import os
import socket
import threading
from contextlib import ExitStack, suppress
from typing import Any

from sandbox.backends import guest_files
from sandbox.backends.base import RunContext, SandboxSpec
from sandbox.backends.docker.engine import Engine, demultiplex, docker_errors
from sandbox.egress.attachment import InContainer
from sandbox.egress.control_client import ProxyProcess
from sandbox.egress.senders import ProcFinder, open_proc_of
from sandbox.egress.settings import ProxyPlacement
from sandbox.util.paths import PROXY_PACKAGE

_NETNS_HELPER_SOCKET = "/dev/shm/netns-helper"
_HOST_ENDPOINT_PORT = 13129
_HOST_ALIAS = "host.docker.internal"


def start(
    engine: Engine,
    image: str,
    spec: SandboxSpec,
    context: RunContext,
    sandbox_container: str,
    undo: ExitStack,
) -> None:
    placement = (
        ProxyPlacement(_NETNS_HELPER_SOCKET)
        if engine.shares_network
        # An engine in a virtual machine passes the alias on to the host's loopback. A rootless one does not.
        else ProxyPlacement(
            _NETNS_HELPER_SOCKET, "0.0.0.0", _HOST_ENDPOINT_PORT, _HOST_ALIAS, not engine.native
        )
    )
    containers = undo.enter_context(ExitStack())

    def start_process() -> ProxyProcess:
        with docker_errors("start the proxy"):
            containers.close()  # Those of a proxy that has died.
            return _start_containers(engine, image, spec, sandbox_container, containers)

    undo.callback(spec.proxy.close)
    # An engine in a virtual machine has no process that we could look at.
    senders = ProcFinder(lambda: _open_proc(spec.run)) if engine.native else None
    context.attach_egress(InContainer(start_process, placement, senders))


def is_in_sandbox(pid: int, run: str) -> bool:
    """Whether `pid`, in our pid namespace, is a process of the run's container that we may inspect.

    It goes by the run's own mount, since a rootless container may have no cgroup.
    """
    with suppress(OSError):
        mounted = os.lstat(f"/proc/{pid}/root{guest_files.GUEST_FOLDER}")
        return os.path.samestat(mounted, os.stat(guest_files.run_folder(run)))
    return False


def _open_proc(run: str) -> int:
    """The container's /proc, by way of one of its commands. Only root could go by its init, which is another user's."""
    for pid in sorted(map(int, filter(str.isdigit, os.listdir("/proc"))), reverse=True):
        with suppress(OSError):
            if is_in_sandbox(pid, run):
                return open_proc_of(pid)
    raise ProcessLookupError


def _start_containers(
    engine: Engine, image: str, spec: SandboxSpec, sandbox_container: str, undo: ExitStack
) -> ProxyProcess:
    shares_network = engine.shares_network
    config: dict[str, Any] = {
        "Image": image,
        "User": "65534:65534",
        "Entrypoint": ["python3", "-m", PROXY_PACKAGE, *["addons"] * bool(spec.policy.network.addons)],
    }
    host_config: dict[str, Any] = {"NetworkMode": "host", "IpcMode": "shareable"}
    if not shares_network:
        ports = {_HOST_ENDPOINT_PORT: "", **{port: str(port) for port in spec.policy.network.ports}}
        bindings = {
            f"{port}/tcp": [{"HostIp": "127.0.0.1", "HostPort": published}]
            for port, published in ports.items()
        }
        config["ExposedPorts"] = {port: {} for port in bindings}
        host_config |= {
            "NetworkMode": "bridge",
            "PortBindings": bindings,
            "ExtraHosts": [f"{_HOST_ALIAS}:host-gateway"],
        }
    proxy = engine.create(spec.run, config, host_config)
    undo.callback(engine.remove, proxy)
    stream = undo.enter_context(engine.attach(proxy))
    engine.api.start(proxy)

    helper = engine.create(
        spec.run,
        {
            "Image": image,
            "User": "0:0",
            "Entrypoint": ["python3", "-IS", "sandbox/egress/netns_helper.py", _NETNS_HELPER_SOCKET],
        },
        {
            "NetworkMode": f"container:{sandbox_container}",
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

    read_end, write_end = os.pipe()
    threading.Thread(target=_copy_stdout, args=(stream, write_end), daemon=True).start()
    return ProxyProcess(read_end, os.dup(stream.fileno()), end, host_port)


def _copy_stdout(stream: socket.socket, sink: int) -> None:
    with suppress(OSError, ValueError), open(sink, "wb") as pipe:
        for kind, data in demultiplex(stream):
            if kind == 1:
                pipe.write(data)
                pipe.flush()
