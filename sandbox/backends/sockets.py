"""Finds the engine's socket: the one that the user has chosen, or else the first usual one that answers."""

import hashlib
import json
import os
import shlex
import shutil
import socket
import sys
from collections.abc import Iterator, Mapping
from contextlib import suppress

from sandbox.policy.files import read_small
from sandbox.policy.taint import Taint
from sandbox.util.errors import PolicyError, UnavailableError

_DOCKER_FOLDERS_IN_HOME = (".docker/run", ".docker/desktop", ".colima/default", ".orbstack/run", ".rd")
_SYSTEM_DOCKER, _SYSTEM_PODMAN = "/var/run/docker.sock", "/run/podman/podman.sock"


def find_socket(environ: Mapping[str, str], taint: Taint | None = None) -> str:
    """A choice that cannot be followed is an error, since another engine may have more rights than the chosen one."""
    if choice := _choice(environ, taint or Taint()):
        source, address = choice
        if not address.startswith("unix:///"):
            raise UnavailableError(
                f"{source} must be a unix:// socket with a full path, as the engine has to see your files"
                + "\nto use a local engine, set DOCKER_CONTEXT=default" * (source != "DOCKER_HOST")
            )
        return address.removeprefix("unix://")
    found = list(filter(_is_ours_or_roots, _usual_sockets(environ)))
    if answering := next(filter(_answers, found), None):
        return answering
    if shutil.which("podman", path=environ.get("PATH")) and not any(map(_is_dockers, found)):
        raise UnavailableError(f"Podman is installed, but its socket does not answer\n{_start_podman()}")
    if not found:
        raise UnavailableError("no Docker or Podman was found: install and start one, or set DOCKER_HOST")
    return found[0]


def chooser(environ: Mapping[str, str], taint: Taint) -> str | None:
    """What chose the engine, if anything did."""
    choice = _choice(environ, taint)
    return choice[0] if choice else None


def check_answers(path: str) -> None:
    try:
        _connect(path)
    except OSError as error:
        is_closed = isinstance(error, PermissionError)
        problem = f"you have no permission on the engine's socket {path}"
        lines = [problem if is_closed else f"the engine at {path} is not running ({error.strerror or error})"]
        if not _is_dockers(path):
            lines.append(_start_podman())
        elif is_closed:
            lines.append(
                "join its group (sudo usermod -aG docker $USER, then log in again), or use a rootless engine"
            )
        raise UnavailableError("\n".join(lines)) from None


def _choice(environ: Mapping[str, str], taint: Taint) -> tuple[str, str] | None:
    """What chose an engine, and its address. The order is that of Docker's client, and then Podman's variable."""
    if address := environ.get("DOCKER_HOST"):
        return "DOCKER_HOST", address
    folder = os.path.abspath(environ.get("DOCKER_CONFIG") or f"{environ.get('HOME', '')}/.docker")
    name = environ.get("DOCKER_CONTEXT")
    # Docker's client also goes on without a config that it may not read, such as `sudo docker login` leaves.
    if not name and os.access(config := f"{folder}/config.json", os.R_OK):
        name = _setting(config, ("currentContext",), taint)
    if name and name != "default":
        meta = f"{folder}/contexts/meta/{hashlib.sha256(name.encode(errors='replace')).hexdigest()}/meta.json"
        if not os.path.exists(meta):
            raise UnavailableError(f"the Docker context {name} does not exist; see `docker context ls`")
        return f"the Docker context {name}", _setting(meta, ("Endpoints", "docker", "Host"), taint)
    address = None if environ.get("DOCKER_CONTEXT") else environ.get("CONTAINER_HOST")
    return ("CONTAINER_HOST", address) if address else None


def _setting(path: str, keys: tuple[str, ...], taint: Taint) -> str:
    """A string in one of Docker's JSON files, or "" if it is not set."""
    try:
        value = json.loads(read_small(path).decode("utf-8-sig").strip() or "{}")
        for key in keys:
            value = value.get(key) or {}
        if not isinstance(text := value or "", str):
            raise TypeError
    except (ValueError, AttributeError, TypeError, RecursionError) as error:
        problem = error if isinstance(error, PolicyError) else f"{path} is not in Docker's format"
        raise UnavailableError(f"{problem}\nrepair it, or name the engine with DOCKER_HOST") from None
    # A run could choose the engine of the next one. This comes after the read, against TOCTOU.
    if text not in ("", "default") and taint.is_hostile(path):
        raise UnavailableError(
            f"{path} chooses the engine, and lies where a sandbox could have written it\n"
            f"set DOCKER_HOST, or read the file and accept it: sandbox trust {shlex.quote(path)}"
        )
    return text


def _usual_sockets(environ: Mapping[str, str]) -> Iterator[str]:
    home, runtime = environ.get("HOME", ""), environ.get("XDG_RUNTIME_DIR") or f"/run/user/{os.getuid()}"
    machine = f"{environ.get('XDG_DATA_HOME') or home + '/.local/share'}/containers/podman/machine"
    yield from (_SYSTEM_DOCKER, f"{runtime}/docker.sock")
    yield from (f"{home}/{folder}/docker.sock" for folder in _DOCKER_FOLDERS_IN_HOME)
    yield from (f"{runtime}/podman/podman.sock", _SYSTEM_PODMAN, f"{machine}/podman.sock")
    temporary = environ.get("TMPDIR", "/tmp") if sys.platform == "darwin" else runtime
    yield f"{temporary}/podman/podman-machine-default-api.sock"


def _is_ours_or_roots(path: str) -> bool:
    """Another user's socket would be sent the run's secrets."""
    with suppress(OSError):
        return os.path.isabs(path) and os.stat(path).st_uid in (0, os.getuid())
    return False


def _is_dockers(path: str) -> bool:
    """The package podman-docker makes Docker's socket a symlink to Podman's."""
    return "podman" not in os.path.basename(os.path.realpath(path))


def _start_podman() -> str:
    if sys.platform == "darwin":
        return "to start Podman: podman machine start"
    user = " --user" * (os.getuid() != 0)
    return f"to start it: systemctl{user} enable --now podman.socket, or: podman system service --time 0 &"


def _answers(path: str) -> bool:
    with suppress(OSError):
        _connect(path)
        return True
    return False


def _connect(path: str) -> None:
    with socket.socket(socket.AF_UNIX) as probe:
        probe.settimeout(10)
        probe.connect(path)
