"""Takes images from Podman by its program, when it runs no service."""

import io
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import cast

from sandbox.backends.oci import store
from sandbox.policy.image_names import is_digest
from sandbox.policy.taint import Taint
from sandbox.util.errors import SandboxError

_LIST_OF_IMAGES = "{{.Store.GraphRoot}}/{{.Store.GraphDriverName}}-images/images.json"
_VARIABLES = ("HOME", "XDG_CONFIG_HOME", "XDG_DATA_HOME", "CONTAINERS_STORAGE_CONF", "STORAGE_DRIVER")


@dataclass(frozen=True)
class Podman:
    program: str
    taint: Taint
    environ: Mapping[str, str]

    def image_id(self, name: str) -> str | None:
        """Podman is slow to start, so an answer is kept for as long as its list of images is unchanged."""
        path, setup = f"{store.top()}/podman.json", self._setup()
        known = store.read(path)
        if known.get("setup") != setup:
            listed = self._output("info", "--format", _LIST_OF_IMAGES)
            known = {"setup": setup, "list": listed, "stamp": None}
        if known["stamp"] != (stamp := store.stamp(known["list"])) or not stamp:
            known |= {"stamp": stamp, "ids": {}}
        if name not in known["ids"]:
            known["ids"][name] = self._ask(name)
            store.write(path, known)
        return cast(str | None, known["ids"][name])

    @contextmanager
    def export(self, image_id: str) -> Iterator[io.BufferedReader]:
        from sandbox.backends.oci import tools

        with tools.running([self.program, "save", "--quiet", image_id], self.taint, self.environ) as process:
            yield cast(io.BufferedReader, process.stdout)

    def _ask(self, name: str) -> str | None:
        try:
            found = "sha256:" + self._output("image", "inspect", "--format", "{{.Id}}", name).removeprefix(
                "sha256:"
            )
        except SandboxError as error:
            if "image not known" in str(error):
                return None
            raise
        if not is_digest(found):
            raise SandboxError(f"Podman gave no id for {name}")
        return found

    def _setup(self) -> list[str]:
        """What decides where Podman keeps its images."""
        config = self.environ.get("XDG_CONFIG_HOME") or f"{self.environ.get('HOME')}/.config"
        files = [f"{folder}/containers/storage.conf" for folder in (config, "/etc")]
        files.append(self.environ.get("CONTAINERS_STORAGE_CONF", ""))
        return [*(self.environ.get(name, "") for name in _VARIABLES), *map(store.stamp, files)]

    def _output(self, *arguments: str) -> str:
        from sandbox.backends.oci import tools

        return (
            tools.output([self.program, *arguments], self.taint, self.environ)
            .decode(errors="replace")
            .strip()
        )
