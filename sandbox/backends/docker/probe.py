"""Looks at an image's files through the engine, in a container that is never started, so none of its programs runs."""

import base64
import io
import json
import tarfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress

from docker.errors import NotFound

from sandbox.backends.docker.engine import Engine
from sandbox.backends.oci.accounts import MAX_BYTES, Accounts
from sandbox.util.errors import SandboxError
from sandbox.util.pathnames import folders_above

_SYMLINK = 1 << 27  # Go's os.ModeSymlink.


class Probe:
    def __init__(self, engine: Engine, container: str) -> None:
        self._api, self._container = engine.api, container

    def accounts(self) -> Accounts:
        return Accounts.parse(self._read("/etc/passwd"), self._read("/etc/group"))

    def check_mount_points(self, paths: Iterable[str]) -> None:
        """Symlink attack: a link that leads through a mount would part a folder from its masks."""
        paths = set(paths)
        for path in sorted((paths | folders_above(paths)) - {"/"}):
            if self._link_target(path):
                raise SandboxError(
                    f"{path} is a symlink in the sandbox's root, and the engine would follow it to mount something\n"
                    "use an image without that link, or --backend bubblewrap"
                )

    def _link_target(self, path: str) -> str | None:
        url = self._api._url("/containers/{0}/archive", self._container)  # type: ignore[attr-defined]
        response = self._api.head(url, params={"path": path}, timeout=self._api.timeout)
        if header := response.headers.get("X-Docker-Container-Path-Stat"):
            status = json.loads(base64.urlsafe_b64decode(header))
            target = status["linkTarget"]  # Podman always has one: the real path.
            return str(target) if status["mode"] & _SYMLINK or target not in ("", path) else None
        if response.status_code != 404:
            raise SandboxError(f"the engine cannot look at {path} in the sandbox's root")
        return None

    def _read(self, path: str) -> bytes:
        with suppress(NotFound, tarfile.TarError):
            chunks, _ = self._api.get_archive(self._container, self._link_target(path) or path, MAX_BYTES)
            start = b""
            for chunk in chunks:
                if len(start := start + chunk) > MAX_BYTES:
                    break
            with tarfile.open(fileobj=io.BytesIO(start), mode="r:") as archive:
                if (entry := archive.next()) and entry.isfile():
                    return start[entry.offset_data :][: entry.size]
        return b""


@contextmanager
def probe(engine: Engine, run: str, image: str) -> Iterator[Probe]:
    config = {"Image": image, "User": "0:0", "Entrypoint": ["none"], "NetworkDisabled": True}
    container = engine.create(run, config, {"NetworkMode": "none", "IpcMode": "private"})
    try:
        yield Probe(engine, container)
    finally:
        engine.remove(container)
