"""Finds the Docker engine, and wraps the few API calls that the backend makes."""

import os
import socket
import sys
import time
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

import docker
from docker import auth
from docker.credentials import StoreError
from docker.errors import APIError, DockerException, NotFound

from sandbox.filesystem.programs import find_program, is_project_environment, passed_over
from sandbox.policy.taint import Taint
from sandbox.util.errors import SandboxError, UnavailableError

LABEL = "sandbox.run"
_API_VERSION = "1.41"  # Docker 20.10.
_SOCKET_FOLDERS_IN_HOME = (".docker/run", ".docker/desktop", ".colima/default", ".orbstack/run", ".rd")


def find_socket(environ: Mapping[str, str]) -> str:
    if docker_host := environ.get("DOCKER_HOST"):
        if not docker_host.startswith("unix://"):
            raise UnavailableError(
                "DOCKER_HOST must be a unix:// socket, as the engine has to see your files"
            )
        return docker_host.removeprefix("unix://")
    folders = [
        "/var/run",
        environ.get("XDG_RUNTIME_DIR", ""),
        *(f"{environ.get('HOME')}/{p}" for p in _SOCKET_FOLDERS_IN_HOME),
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
    """A connection to a local engine. Raises UnavailableError if it is unreachable or has no seccomp."""

    def __init__(self, path: str, taint: Taint | None = None) -> None:
        self.path, self._taint = path, taint or Taint()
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
        with docker_errors("ask the engine about itself"):
            self.api = docker.APIClient(f"unix://{path}", version=_API_VERSION, timeout=120)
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

    def load_credentials(self) -> None:
        """Call this before a build or a pull, for which the SDK would run a credential helper from anywhere on PATH."""
        folders = filter(os.path.isabs, os.get_exec_path())
        clean = (
            path for path in folders if not (self._taint.is_hostile(path) or is_project_environment(path))
        )
        config = self.api._auth_configs = auth.load_config(credstore_env={"PATH": ":".join(clean)})  # type: ignore[attr-defined]
        for name in {config.creds_store, *config.cred_helpers.values()} - {None}:
            # The SDK warns of a missing helper, which is an error only once it is needed.
            with warnings.catch_warnings(action="ignore"):
                store = config._get_store_instance(name)  # type: ignore[attr-defined]
            found = find_program(store.program, self._taint, os.environ)
            if not found and (hint := passed_over(store.program, os.environ)):
                raise SandboxError(f"Docker's config names the credential helper {store.program}{hint}")
            # Some are symlinks to one program, which goes by the name that it is called with.
            same = store.exe and os.path.realpath(store.exe) == found
            store.exe = (
                store.exe if same and not self._taint.is_hostile(os.path.abspath(store.exe)) else found
            )

    def create(self, run: str, config: dict[str, Any], host_config: dict[str, Any]) -> str:
        """Create a container with no capabilities, no new privileges and a read-only root, and return its id.

        `host_config` may add rights. The container keeps no log, and is removed when it exits.
        """
        base = {"Labels": {LABEL: run}, "Healthcheck": {"Test": ["NONE"]}, "Cmd": [], "OpenStdin": True}
        base |= dict.fromkeys(("StdinOnce", "AttachStdin", "AttachStdout", "AttachStderr"), True)
        hardening = {
            "AutoRemove": True,
            "ReadonlyRootfs": True,
            "CapDrop": ["ALL"],
            "LogConfig": {"Type": "none"},
        }
        host_config = (
            hardening
            | host_config
            | {"SecurityOpt": ["no-new-privileges", *host_config.get("SecurityOpt", ())]}
        )
        response = self.api.create_container_from_config(base | config | {"HostConfig": host_config})
        if discarded := [text for text in response.get("Warnings") or () if "discard" in text.lower()]:
            raise SandboxError(f"Docker cannot enforce a setting here: {discarded[0]}")
        return str(response["Id"])

    def attach(self, container: str) -> socket.socket:
        streams = dict.fromkeys(("stdin", "stdout", "stderr", "stream"), 1)
        return detach_socket(self.api.attach_socket(container, streams))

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


def detach_socket(stream: Any) -> socket.socket:
    """Take over the raw socket of a connection that the SDK has upgraded to a stream."""
    connection = socket.socket(fileno=os.dup(stream.fileno()))
    connection.setblocking(True)
    stream._response.close()
    return connection


def demultiplex(connection: socket.socket) -> Iterator[tuple[int, bytes]]:
    """The (stream, data) frames of Docker's multiplexed output, where 1 is stdout and 2 is stderr."""
    with suppress(OSError), connection.makefile("rb") as reader:
        while len(header := reader.read(8)) == 8:
            yield header[0], reader.read(int.from_bytes(header[4:]))


@contextmanager
def docker_errors(action: str) -> Iterator[None]:
    """Turn the SDK's errors into a SandboxError that names `action`."""
    try:
        yield
    except (DockerException, StoreError, OSError) as error:
        raise SandboxError(
            f"Docker could not {action}: {getattr(error, 'explanation', None) or error}"
        ) from None


def remove_run(path: str, run: str) -> None:
    """Remove a run's containers. It looks twice, as one that was being created when the launcher died appears late."""
    engine = Engine(path)
    for pause in (0, 2):
        time.sleep(pause)
        for container in engine.api.containers(all=True, quiet=True, filters={"label": f"{LABEL}={run}"}):
            engine.remove(container["Id"])
