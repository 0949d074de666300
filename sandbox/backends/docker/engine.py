"""Finding the Docker engine, and the few things that we ask of it."""

import os
import socket
import sys
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

import docker
from docker.errors import APIError, DockerException, NotFound

from sandbox.util.errors import SandboxError, UnavailableError

LABEL = "sandbox.run"
_API = "1.41"  # Docker 20.10.
_UNDER_HOME = (".docker/run", ".docker/desktop", ".colima/default", ".orbstack/run", ".rd")


def find_socket(environ: Mapping[str, str]) -> str:
    if named := environ.get("DOCKER_HOST"):
        if not named.startswith("unix://"):
            raise UnavailableError(
                "DOCKER_HOST must be a unix:// socket, as the engine has to see your files"
            )
        return named.removeprefix("unix://")
    folders = [
        "/var/run",
        environ.get("XDG_RUNTIME_DIR", ""),
        *(f"{environ.get('HOME')}/{p}" for p in _UNDER_HOME),
    ]
    found = [
        path
        for folder in folders
        if os.path.isabs(folder) and os.path.exists(path := f"{folder}/docker.sock")
    ]
    if not found:
        raise UnavailableError("no Docker engine was found: install and start one, or set DOCKER_HOST")
    return next((path for path in found if os.access(path, os.W_OK)), found[0])


class Engine:
    def __init__(self, path: str) -> None:
        self.path = path
        try:
            with socket.socket(socket.AF_UNIX) as probe:
                probe.connect(path)
        except PermissionError:
            raise UnavailableError(
                f"you have no permission on Docker's socket {path}\n"
                "join its group (sudo usermod -aG docker $USER, then log in again), or use a rootless engine"
            ) from None
        except OSError as error:
            raise UnavailableError(f"the Docker engine at {path} is not running ({error.strerror})") from None
        with explained("ask the engine about itself"):
            self.api = docker.APIClient(f"unix://{path}", version=_API, timeout=120)
            self.api.trust_env = False
            try:
                self.info: dict[str, Any] = self.api.info()
            except APIError:  # A later engine may have dropped this version.
                self.api = docker.APIClient(f"unix://{path}", version="auto", timeout=120)
                self.info = self.api.info()
        options = " ".join(self.info.get("SecurityOptions") or ())
        if "name=seccomp" not in options:
            raise UnavailableError("this Docker engine has no seccomp")
        self.rootless = "name=rootless" in options
        # Whether containers are processes of our own kernel, and not of a virtual machine.
        self.native = sys.platform == "linux" and self.info.get("KernelVersion") == os.uname().release

    def create(self, run: str, config: dict[str, Any], host: dict[str, Any]) -> str:
        """A container with no rights but those named. It leaves nothing behind, a log included."""
        base = {"Labels": {LABEL: run}, "Healthcheck": {"Test": ["NONE"]}, "Cmd": [], "OpenStdin": True}
        base |= dict.fromkeys(("StdinOnce", "AttachStdin", "AttachStdout", "AttachStderr"), True)
        bare = {"AutoRemove": True, "ReadonlyRootfs": True, "CapDrop": ["ALL"], "LogConfig": {"Type": "none"}}
        host = bare | host | {"SecurityOpt": ["no-new-privileges", *host.get("SecurityOpt", ())]}
        made = self.api.create_container_from_config(base | config | {"HostConfig": host})
        if discarded := [text for text in made.get("Warnings") or () if "discard" in text.lower()]:
            raise SandboxError(f"Docker cannot enforce a setting here: {discarded[0]}")
        return str(made["Id"])

    def attach(self, container: str) -> socket.socket:
        streams = dict.fromkeys(("stdin", "stdout", "stderr", "stream"), 1)
        return own(self.api.attach_socket(container, streams))

    def remove(self, container: str) -> None:
        deadline = time.monotonic() + 60
        while time.monotonic() < deadline:
            try:
                self.api.remove_container(container, v=True, force=True)
                return
            except NotFound:
                return
            except APIError:  # The engine is removing it too.
                time.sleep(0.01)
        raise SandboxError(f"Docker did not remove the container {container[:12]}")


def own(stream: Any) -> socket.socket:
    """The bare socket of a connection that the SDK has switched to a stream."""
    connection = socket.socket(fileno=os.dup(stream.fileno()))
    connection.setblocking(True)
    stream._response.close()
    return connection


def frames(connection: socket.socket) -> Iterator[tuple[int, bytes]]:
    """Each piece of a stream that carries both stdout (1) and stderr (2)."""
    with suppress(OSError), connection.makefile("rb") as reader:
        while len(head := reader.read(8)) == 8:
            yield head[0], reader.read(int.from_bytes(head[4:]))


@contextmanager
def explained(action: str) -> Iterator[None]:
    try:
        yield
    except (DockerException, OSError) as error:
        raise SandboxError(
            f"Docker could not {action}: {getattr(error, 'explanation', None) or error}"
        ) from None


def remove_run(path: str, run: str) -> None:
    """The janitor's chore. A container that was being made when the launcher died appears a little later."""
    engine = Engine(path)
    for pause in (0, 2):
        time.sleep(pause)
        for container in engine.api.containers(all=True, quiet=True, filters={"label": f"{LABEL}={run}"}):
            engine.remove(container["Id"])
