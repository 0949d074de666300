"""A named sandbox's writable root, as an image of the engine's. In its folder:

root.json   the engine, the image's name as it was asked for, and the key that names its two tags and its container
snapshot    absent if the root may have changed; otherwise empty, or the id of an image that is equal to it

Each sandbox has tags of its own, so the engine removes an image along with the last sandbox that uses it. No variable
is in a container's config, and so none gets into an image.
"""

import fcntl
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from docker.errors import APIError, NotFound

from sandbox.backends.docker.engine import KEPT_PREFIX, Engine, docker_errors
from sandbox.util import paths
from sandbox.util.errors import PolicyError, SandboxError

VERSION = 1
_REPOSITORY = "localhost/sandbox-root"
_MAX_LAYERS = 100  # Docker can stack 125.


@dataclass(frozen=True)
class KeptImage:
    folder: Path
    socket: str
    name: str
    key: str

    @classmethod
    def load(cls, folder: str) -> Self | None:
        file = Path(folder, "root.json")
        try:
            data = json.loads(file.read_bytes())
            if data["v"] > VERSION:
                raise SandboxError(f"{file} was written by a newer release: upgrade to use it")
            return cls(Path(folder), *(data[field] + "" for field in ("socket", "name", "key")))
        except FileNotFoundError:
            return None
        except (ValueError, KeyError, TypeError):
            raise SandboxError(f"{file} is damaged; remove it to start from the image again") from None

    @classmethod
    def create(cls, folder: str, engine: Engine, name: str, base: str) -> Self:
        kept = cls(Path(folder), engine.path, name, os.urandom(12).hex())
        kept._begin(engine, base, base)
        kept._mark_saved(engine)
        return kept

    @property
    def image(self) -> str:
        return f"{_REPOSITORY}:{self.key}"

    @property
    def base(self) -> str:
        """The image that it was made on."""
        return f"{self.image}-base"

    @property
    def container(self) -> str:
        return KEPT_PREFIX + self.key

    def resume(self, engine: Engine, name: str) -> str | None:
        """Before a start. Returns a warning, if there is one."""
        afresh = "or start afresh with `sandbox rm`"
        if name != self.name:
            made_on = f"--image {self.name}" if self.name else "the default image"
            raise PolicyError(f"this sandbox's root was made on {made_on}\nuse that, {afresh}")
        self.save(engine)
        try:
            current = engine.api.inspect_image(self.image)["Id"]
        except NotFound:
            raise SandboxError(
                f"this engine does not have the sandbox's root, {self.image}\n"
                f"it was kept by the one at {self.socket}; use that, {afresh}"
            ) from None
        was_saved = self._snapshot.exists() and self._snapshot.read_text() == current
        self._snapshot.write_text(current)
        return None if was_saved else "the last run's changes to the root are lost: its container was removed"

    def mark_changed(self) -> None:
        self._snapshot.unlink(missing_ok=True)

    def mark_idle(self) -> None:
        self._snapshot.touch()

    def save(self, engine: Engine) -> None:
        """End the container, if there is one, and make it the image. If that fails, it stays for another try."""
        with docker_errors("keep the sandbox's root"), self._locked(engine):
            try:
                before = engine.api.inspect_container(self.container)["Image"]
            except NotFound:
                return
            engine.kill(self.container)
            if is_deep := len(engine.api.inspect_image(before)["RootFS"]["Layers"]) >= _MAX_LAYERS:
                engine.api.import_image_from_stream(engine.api.export(self.container), _REPOSITORY, self.key)
            else:
                self._take_snapshot(engine, self)
            self._mark_saved(engine)
            engine.remove(self.container)
            with suppress(APIError):  # The engine refuses while a fork's image is built on that one.
                if is_deep and not engine.api.inspect_image(before)["RepoTags"]:
                    engine.api.remove_image(before)

    def copy(self, folder: str, *, is_live: bool) -> None:
        engine, copy = Engine(self.socket), replace(self, folder=Path(folder), key=os.urandom(12).hex())
        if not is_live:
            self.save(engine)
        with docker_errors("copy the sandbox's root"):
            copy._begin(engine, self.base, self.image)
            if is_live:
                with self._locked(engine):
                    self._take_snapshot(engine, copy)
            copy._mark_saved(engine)

    def remove(self) -> None:
        engine = Engine(self.socket)
        with docker_errors("remove the sandbox's root"):
            engine.remove(self.container)
            for tag in (self.image, self.base):
                with suppress(NotFound):
                    engine.api.remove_image(tag)

    @property
    def _snapshot(self) -> Path:
        return self.folder / "snapshot"

    def _begin(self, engine: Engine, base: str, image: str) -> None:
        """The file comes first, so that `remove` finds every tag."""
        data = {"v": VERSION, "socket": self.socket, "name": self.name, "key": self.key}
        paths.replace_file(self.folder / "root.json", json.dumps(data).encode(), durable=True)
        engine.api.tag(base, _REPOSITORY, f"{self.key}-base")
        engine.api.tag(image, _REPOSITORY, self.key)

    def _mark_saved(self, engine: Engine) -> None:
        self._snapshot.write_text(engine.api.inspect_image(self.image)["Id"])

    def _take_snapshot(self, engine: Engine, target: "KeptImage") -> None:
        """Nothing may run in the container. The forks of one that stays idle share a single commit."""
        with suppress(FileNotFoundError, NotFound):
            if known := self._snapshot.read_text():
                engine.api.tag(known, _REPOSITORY, target.key)
                return
        image = engine.api.commit(self.container, _REPOSITORY, target.key, pause=False)["Id"]
        with suppress(FileNotFoundError), open(self._snapshot, "r+") as file:
            file.write(image)

    @contextmanager
    def _locked(self, engine: Engine) -> Iterator[None]:
        """A large root takes longer to copy than any other call may."""
        with open(self.folder / "root.json", "rb") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            timeout, engine.api.timeout = engine.api.timeout, 3600
            try:
                yield
            finally:
                engine.api.timeout = timeout


def after_kill(folder: str) -> None:
    if kept := KeptImage.load(folder):
        kept.save(Engine(kept.socket))
