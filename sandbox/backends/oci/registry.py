"""Downloads an image from a registry, with skopeo."""

import hashlib
import os
import subprocess
from collections.abc import Mapping
from contextlib import suppress

from sandbox.backends.oci import manifests, store, tools
from sandbox.backends.oci.archives import Files
from sandbox.backends.oci.streams import CHUNK, ImageBudget, size_limit
from sandbox.filesystem.programs import find_program, passed_over
from sandbox.policy.image_names import REGISTRY_PREFIX
from sandbox.policy.system_policy import SystemPolicy
from sandbox.policy.taint import Taint
from sandbox.util import progress
from sandbox.util.errors import SandboxError

_HINTS = {
    "HTTP response to HTTPS client": (
        "to allow plain HTTP, put this in ~/.config/containers/registries.conf:\n"
        '[[registry]]\nlocation = "{host}"\ninsecure = true'
    ),
    "unauthorized": "check its name, or log in: skopeo login {host}",
    "denied": "check its name, or log in: skopeo login {host}",
}


class Skopeo:
    def __init__(self, name: str, taint: Taint, environ: Mapping[str, str], *, is_pinned: bool) -> None:
        """With `is_pinned`, the system policy itself names this image."""
        first, slash, _ = name.partition("/")
        is_host = slash and (first == "localhost" or first != first.lower() or set(first) & set(".:"))
        self.server = first if is_host else None  # For a short name, skopeo chooses one.
        # skopeo takes no tag beside a digest, and Docker ignores it.
        tagged, at, digest = name.partition("@")
        has_both = at and ":" in tagged.rpartition("/")[2]
        self._source = REGISTRY_PREFIX + (f"{tagged.rpartition(':')[0]}@{digest}" if has_both else name)
        self._taint, self._environ = taint, environ
        # skopeo fails if it may not look for logins there, as after `su`, or in a job with no session.
        if not os.access(environ.get("XDG_RUNTIME_DIR") or "/run/containers", os.X_OK):
            self._environ = {**environ, "XDG_RUNTIME_DIR": store.top()}
        self._check_system_policy(is_pinned)
        if not (program := find_program("skopeo", taint, environ)):
            raise SandboxError(
                f"fetching {name} from a registry needs skopeo: install it, as by `apt install skopeo`\n"
                "or pull the image with Docker or Podman, or name an archive" + passed_over("skopeo", environ)
            )
        self._program = program

    def digest(self) -> str | None:
        """What a download would give, if that can be told."""
        with suppress(SandboxError):
            argv = [self._program, "inspect", "--raw", "--config", self._source]
            return f"sha256:{hashlib.sha256(tools.output(argv, self._taint, self._environ)).hexdigest()}"
        return None

    def download(self, folder: str) -> tuple[Files, manifests.ImageContents]:
        """The `dir:` format converts nothing, so the image has the digest that an engine would show."""
        budget = ImageBudget(size_limit(self._environ))
        argv = [self._program, "copy", "--quiet", "--remove-signatures", self._source, f"dir:{folder}"]
        try:
            with (
                progress.FileCounter("downloading the image", unit="MiB") as counter,
                tools.running(argv, self._taint, self._environ) as process,
            ):
                counter.measure = lambda: _size(folder) // CHUNK
                while process.returncode is None:
                    with suppress(subprocess.TimeoutExpired):
                        process.wait(0.1)
                    budget.check(_size(folder))
        except SandboxError as error:
            hint = next((f"\n{hint}" for sign, hint in _HINTS.items() if sign in str(error)), "")
            raise SandboxError(f"{error}{hint.format(host=self.server or 'REGISTRY')}") from None

        def files(name: str) -> str | None:
            return path if os.path.isfile(path := f"{folder}/{name}") else None

        return files, manifests.from_manifest(files, "manifest.json", "")

    def _check_system_policy(self, is_pinned: bool) -> None:
        """skopeo runs outside the proxy."""
        system = SystemPolicy.load()
        if not is_pinned and self.server:
            system.check_server("the image's registry", f"https://{self.server}/v2", "GET")
        elif not is_pinned and (system.allow is not None or system.value("network", "deny")):
            raise system.exceeded(
                "the system policy bounds the network, so an image's name must start with its registry"
            )
        for scheme in ("http", "https"):
            if url := self._environ.get(f"{scheme.upper()}_PROXY") or self._environ.get(f"{scheme}_proxy"):
                system.check_proxies({scheme: url if "://" in url else f"http://{url}"})


def _size(folder: str) -> int:
    size = 0
    with suppress(FileNotFoundError), os.scandir(folder) as entries:
        for entry in entries:
            with suppress(FileNotFoundError):
                size += entry.stat().st_size
    return size
