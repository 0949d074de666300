"""Asks a local Docker or Podman engine for an image. Every start by name does that, so it loads no HTTP library."""

import io
import json
import socket
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import Protocol

from sandbox.backends import sockets
from sandbox.filesystem.programs import find_program
from sandbox.policy.image_names import is_digest
from sandbox.policy.taint import Taint
from sandbox.util.errors import SandboxError, UnavailableError

_ANSWER_SECONDS = 30
_MAX_ANSWER_BYTES = 16 << 20


class ImageEngine(Protocol):
    def image_id(self, name: str) -> str | None:
        """None if it has no such image. With containerd's store, the id is not the digest of the config."""

    def export(self, image_id: str) -> AbstractContextManager[io.BufferedReader]:
        """What `docker save` writes."""


class EngineStoppedError(SandboxError):
    """The engine that the user has chosen does not run."""


def find(environ: Mapping[str, str], taint: Taint) -> ImageEngine | None:
    """The engine that the Docker backend would use, or else Podman's program."""
    try:
        is_chosen = sockets.chooser(environ, taint)
        path = sockets.find_socket(environ, taint) if is_chosen else None
    except UnavailableError as error:
        raise SandboxError(
            f"{error}\nto use no engine, name the image as docker://NAME or by its digest"
        ) from None
    try:
        sockets.check_answers(path := path or sockets.find_socket(environ, taint))
        return _Service(path)
    except UnavailableError as error:
        if is_chosen:
            raise EngineStoppedError(f"{error}\nto use no engine, name the image as docker://NAME") from None
    if program := find_program("podman", taint, environ):
        from sandbox.backends.oci.podman import Podman

        return Podman(program, taint, environ)
    return None


@dataclass(frozen=True)
class _Service:
    path: str

    def image_id(self, name: str) -> str | None:
        try:
            with self._get(f"/images/{name}/json", _ANSWER_SECONDS) as body:
                found = str(json.loads(body.read(_MAX_ANSWER_BYTES))["Id"]) if body else None
            if found is None or is_digest(found):
                return found
            problem = "its answer has no id"
        except (OSError, ValueError, LookupError, TypeError, SandboxError) as error:
            problem = str(error)
        # The cached image may be out of date, so it is not used instead.
        raise SandboxError(
            f"cannot ask the engine at {self.path} for {name}: {problem}\n"
            "to use a cached image without it, give the digest that `sandbox images` shows"
        )

    @contextmanager
    def export(self, image_id: str) -> Iterator[io.BufferedReader]:
        with self._get(f"/images/{image_id}/get", None) as body:
            if body is None:
                raise SandboxError("the engine no longer has it")
            yield body

    @contextmanager
    def _get(self, target: str, timeout: float | None) -> Iterator[io.BufferedReader | None]:
        """In HTTP/1.0, a body is not chunked, and ends with the connection."""
        with socket.socket(socket.AF_UNIX) as connection, connection.makefile("rb") as answer:
            connection.settimeout(timeout)
            connection.connect(self.path)
            connection.sendall(f"GET {target} HTTP/1.0\r\nHost: localhost\r\n\r\n".encode())
            status = answer.readline(1024)[9:12]
            while answer.readline(1 << 16).strip():
                pass
            if status not in (b"200", b"404"):
                text = (status + b" " + answer.read(200)).decode(errors="replace").strip()
                raise SandboxError(f"the engine answered: {text or 'nothing'}")
            yield answer if status == b"200" else None
