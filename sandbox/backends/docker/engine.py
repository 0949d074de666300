"""Wraps the few API calls that the backend makes to Docker or Podman."""

import os
import re
import socket
import sys
import time
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import docker
from docker import auth
from docker.credentials import StoreError
from docker.errors import APIError, DockerException, NotFound

from sandbox.backends.docker import podman
from sandbox.backends.sockets import check_answers
from sandbox.filesystem.programs import find_program, is_project_environment, passed_over
from sandbox.policy.taint import Taint
from sandbox.util.errors import SandboxError, UnavailableError

LABEL = "sandbox.run"
KEPT_PREFIX = "sandbox-root-"  # Of the name of a container whose changes are to be kept.
_API_VERSION = "1.41"  # Docker 20.10.
_MAX_ERROR_LENGTH = 200


class Engine:
    """A connection to a local engine. Raises UnavailableError if it is unreachable or has no seccomp."""

    def __init__(self, path: str, taint: Taint | None = None) -> None:
        self.path, self._taint = path, taint or Taint()
        check_answers(path)
        with docker_errors("describe itself"):
            try:
                self.api = _client(path, _API_VERSION)
                self.info: dict[str, Any] = self.api.info()
            except APIError:  # A later engine may have dropped this version.
                self.api = _client(path, "auto")
                self.info = self.api.info()
        options = " ".join(self.info.get("SecurityOptions") or ())
        if "name=seccomp" not in options:
            raise UnavailableError("this engine has no seccomp")
        self.is_podman = "BuildahVersion" in self.info
        version = self.info.get("ServerVersion", "")
        if self.is_podman and tuple(map(int, re.findall(r"\d+", version))) < podman.OLDEST:
            raise UnavailableError("Podman {} is too old; {}.{} is needed".format(version, *podman.OLDEST))
        self.rootless = "name=rootless" in options or bool(self.info.get("Rootless"))
        # The caller's ids in a container. A rootless engine maps its root to the user.
        self.own_ids = (0, 0) if self.rootless else (os.getuid(), os.getgid())
        # Whether containers are processes of our own kernel, and not of a virtual machine.
        self.native = sys.platform == "linux" and self.info.get("KernelVersion") == os.uname().release
        # Whether the network mode `host` is our own network. Rootless Docker runs in a namespace of its own.
        self.shares_network = self.native and (self.is_podman or not self.rootless)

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

        `host_config` may add rights, and `config` a `Name`. The container keeps no log, and is removed when it exits.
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
        if self.is_podman:
            spec = podman.container_spec(base | config | host_config, self.api.inspect_image(config["Image"]))
            response = self._ask_podman("POST", "/containers/create", json=spec)
        else:
            config = base | config | {"HostConfig": host_config}
            response = self.api.create_container_from_config(config, config.pop("Name", None))
        if discarded := [text for text in response.get("Warnings") or () if "discard" in text.lower()]:
            raise SandboxError(f"the engine cannot enforce a setting here: {one_line(discarded[0])}")
        return str(response["Id"])

    def attach(self, container: str) -> socket.socket:
        streams = dict.fromkeys(("stdin", "stdout", "stderr", "stream"), 1)
        return detach_socket(self.api.attach_socket(container, streams))

    def layer_size(self, container: str) -> int:
        url = f"{self.api.base_url}/v{self.api.api_version}/containers/{container}/json"
        return int(self.api.get(url, params={"size": 1}, timeout=self.api.timeout).json().get("SizeRw") or 0)

    def kill(self, container: str) -> None:
        """End a container that is not removed when it exits, and wait for that."""
        for step in (self.api.unpause, self.api.kill):
            with suppress(APIError):  # It is not paused, or has ended.
                step(container)
        deadline = time.monotonic() + 60
        while self.api.inspect_container(container)["State"]["Running"]:
            if time.monotonic() > deadline:
                raise SandboxError(f"the engine did not end the container {container}")
            time.sleep(0.01)

    def remove(self, container: str) -> None:
        deadline = time.monotonic() + 60
        while time.monotonic() < deadline:
            try:
                if self.is_podman:  # It keeps a container whose namespace another one shares, unless both go.
                    flags = dict.fromkeys(("force", "depend", "v", "volumes"), "true")
                    self._ask_podman("DELETE", f"/containers/{container}", params=flags)
                else:
                    self.api.remove_container(container, v=True, force=True)
                return
            except NotFound:
                return
            except APIError:  # The engine is removing it too.
                time.sleep(0.01)
        raise SandboxError(f"the engine did not remove the container {container[:12]}")

    def _ask_podman(self, method: str, path: str, **options: Any) -> Any:
        url = f"{self.api.base_url}{podman.API}{path}"
        response = self.api.request(method, url, timeout=self.api.timeout, **options)
        return self.api._result(response, json=bool(response.content))  # type: ignore[attr-defined]


def _client(path: str, version: str) -> docker.APIClient:
    try:
        api = docker.APIClient(f"unix://{path}", version=version, timeout=120)
    except (AttributeError, TypeError, ValueError):  # The SDK reads that file unchecked.
        raise UnavailableError("Docker's config.json is not in Docker's format; repair it") from None
    api.trust_env = False
    return api


def bind(source: str, target: str, writable: bool = False) -> dict[str, Any]:
    mount = {"Type": "bind", "Source": source, "Target": target, "ReadOnly": not writable}
    # Docker would leave the submounts of a read-only bind writable, so they are left out.
    return mount if writable else mount | {"BindOptions": {"NonRecursive": True}}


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
        reason = one_line(getattr(error, "explanation", None) or error)
        raise SandboxError(f"the engine could not {action}: {reason}") from None


def one_line(error: object) -> str:
    """An engine's error can quote a whole request. Its start says what failed, and its end says why."""
    text = " ".join(str(error).split())
    return text if len(text) <= _MAX_ERROR_LENGTH else f"{text[:60]} ... {text[65 - _MAX_ERROR_LENGTH :]}"


def remove_run(path: str, run: str) -> None:
    """Remove a run's containers. It looks twice, as one that was being created when the launcher died appears late."""
    engine = Engine(path)
    for pause in (0, 2):
        time.sleep(pause)
        for container in engine.api.containers(all=True, filters={"label": f"{LABEL}={run}"}):
            if not any(name.startswith(f"/{KEPT_PREFIX}") for name in container["Names"] or ()):
                engine.remove(container["Id"])
