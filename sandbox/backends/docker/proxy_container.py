"""Starts the proxy's container, and the netns helper that passes it sockets from the sandbox's network.

The sandbox's container has only loopback, so it has no route to a bridge, to Docker's DNS or to another
run. The helper shares that network namespace, and also the proxy's /dev/shm, which holds the unix
socket between the two. The sandbox shares neither files nor processes with them.
"""

import os
import socket
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import ExitStack, suppress
from functools import partial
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


class ProxyContainers:
    """Making this starts the proxy's container, so that Python starts there while the sandbox's container does."""

    def __init__(self, engine: Engine, image: str, spec: SandboxSpec) -> None:
        self._engine, self._image, self._spec = engine, image, spec
        self._threads = ThreadPoolExecutor(2)
        self._containers: list[str] = []
        self._streams = ExitStack()
        self._removals: list[Future[None]] = []
        self._first: Future[tuple[str, socket.socket]] | None = self._begin(self._start_proxy)

    def attach(self, context: RunContext, sandbox_container: str, undo: ExitStack) -> None:
        engine = self._engine
        placement = (
            ProxyPlacement(_NETNS_HELPER_SOCKET)
            if engine.shares_network
            # An engine in a virtual machine passes the alias on to the host's loopback. A rootless one does not.
            else ProxyPlacement(
                _NETNS_HELPER_SOCKET, "0.0.0.0", _HOST_ENDPOINT_PORT, _HOST_ALIAS, not engine.native
            )
        )
        undo.callback(self._begin_removal)  # It goes on while the sandbox's container is removed.
        undo.callback(self._spec.proxy.close)
        # An engine in a virtual machine has no process that we could look at.
        senders = ProcFinder(lambda: _open_proc(self._spec.run)) if engine.native else None
        context.attach_egress(
            InContainer(partial(self._start_process, sandbox_container), placement, senders)
        )

    def close(self) -> None:
        if self._first:
            wait([self._first])
        with self._threads:
            self._remove()

    def _begin[T](self, work: Callable[[], T]) -> Future[T]:
        try:
            return self._threads.submit(work)
        except RuntimeError:  # The main thread has ended, as when `atexit` closes a sandbox.
            done = Future[T]()
            done.set_result(work())
            return done

    def _begin_removal(self) -> None:
        self._streams.close()
        while self._containers:
            self._removals.append(self._begin(partial(self._engine.remove, self._containers.pop())))

    def _remove(self) -> None:
        self._begin_removal()
        while self._removals:
            self._removals.pop().result()

    def _start_process(self, sandbox_container: str) -> ProxyProcess:
        engine, first, self._first = self._engine, self._first, None
        with docker_errors("start the proxy"):
            if not first:
                self._remove()  # Those of a proxy that has died.
            proxy, stream = first.result() if first else self._start_proxy()
            self._start_helper(proxy, sandbox_container)

        def host_port(port: int) -> int:
            return port if engine.shares_network else int((engine.api.port(proxy, port) or [])[0]["HostPort"])

        def end() -> None:
            with suppress(OSError):
                stream.shutdown(socket.SHUT_RDWR)

        read_end, write_end = os.pipe()
        threading.Thread(target=_copy_stdout, args=(stream, write_end), daemon=True).start()
        return ProxyProcess(read_end, os.dup(stream.fileno()), end, host_port)

    def _start_proxy(self) -> tuple[str, socket.socket]:
        network = self._spec.policy.network
        config: dict[str, Any] = {
            "User": "65534:65534",
            "Entrypoint": ["python3", "-m", PROXY_PACKAGE, *["addons"] * bool(network.addons)],
        }
        host_config: dict[str, Any] = {"NetworkMode": "host", "IpcMode": "shareable"}
        if not self._engine.shares_network:
            ports = {_HOST_ENDPOINT_PORT: "", **{port: str(port) for port in network.ports}}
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
        proxy = self._create(config, host_config)
        stream = self._streams.enter_context(self._engine.attach(proxy))
        self._engine.api.start(proxy)
        return proxy, stream

    def _start_helper(self, proxy: str, sandbox_container: str) -> None:
        config = {
            "User": "0:0",
            "Entrypoint": ["python3", "-IS", "sandbox/egress/netns_helper.py", _NETNS_HELPER_SOCKET],
        }
        host_config = {
            "NetworkMode": f"container:{sandbox_container}",
            "IpcMode": f"container:{proxy}",
            "CapAdd": ["NET_ADMIN", "NET_RAW"],
        }
        self._engine.api.start(self._create(config, host_config))

    def _create(self, config: dict[str, Any], host_config: dict[str, Any]) -> str:
        container = self._engine.create(self._spec.run, {"Image": self._image, **config}, host_config)
        self._containers.append(container)
        return container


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


def _copy_stdout(stream: socket.socket, sink: int) -> None:
    with suppress(OSError, ValueError), open(sink, "wb") as pipe:
        for kind, data in demultiplex(stream):
            if kind == 1:
                pipe.write(data)
                pipe.flush()
