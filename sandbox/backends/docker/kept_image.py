"""A named sandbox's writable root, as an image of the engine's. In its folder:

root.json   the fields of `KeptImage`
snapshot    absent if the root may have changed; otherwise empty, or the id of an image that is equal to it

Each sandbox has tags of its own, so the engine removes an image along with the last sandbox that uses it. Anyone can
move a tag, so images are found by id. No variable is in a container's config, and so none gets into an image.
"""

import fcntl
import json
import os
import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from docker.errors import APIError, NotFound

from sandbox.backends.docker.engine import KEPT_PREFIX, Engine, docker_errors, one_line
from sandbox.util import paths
from sandbox.util.errors import PolicyError, SandboxError

VERSION = 1
REPOSITORY = "localhost/sandbox-root"
_FIELDS = ("socket", "name", "key", "base", "image")
_MAX_LAYERS = 100  # Docker can stack 125.


@dataclass
class KeptImage:
    folder: Path
    socket: str  # The engine's.
    name: str  # The image's, as it was asked for.
    key: str  # It names the tags and the container.
    base: str  # The id of the image that the root was made on.
    image: str  # The id of the root as it was last saved.

    @classmethod
    def load(cls, folder: str) -> Self | None:
        file = Path(folder, "root.json")
        try:
            data = json.loads(file.read_bytes())
            if data["v"] > VERSION:
                raise SandboxError(f"{file} was written by a newer release: upgrade to use it")
            return cls(Path(folder), *(data[field] + "" for field in _FIELDS))
        except FileNotFoundError:
            return None
        except (ValueError, KeyError, TypeError):
            raise SandboxError(f"{file} is damaged; remove it to start from the image again") from None

    @classmethod
    def create(cls, folder: str, engine: Engine, name: str, base: str) -> Self:
        base = engine.api.inspect_image(base)["Id"]
        kept = cls(Path(folder), engine.path, name, os.urandom(12).hex(), base, base)
        kept._store(engine)
        return kept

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
            engine.api.inspect_image(self.image)
        except APIError:
            raise SandboxError(
                f"this engine does not have the sandbox's root, {REPOSITORY}:{self.key}\n"
                f"it was kept by the one at {self.socket}; use that, {afresh}"
            ) from None
        was_saved = self._snapshot.exists() and self._snapshot.read_text() == self.image
        self.socket = engine.path
        self._store(engine)
        return None if was_saved else "the last run's changes to the root are lost: its container is gone"

    def mark_changed(self) -> None:
        self._snapshot.unlink(missing_ok=True)

    def mark_idle(self) -> None:
        self._snapshot.touch()

    def save(self, engine: Engine) -> None:
        """End the container, if there is one, and make it the image. If that fails, it stays for another try."""
        with docker_errors("keep the sandbox's root"), self._locked(engine):
            try:
                engine.kill(self.container)
            except NotFound:
                return
            before = self.image
            is_deep = len(engine.api.inspect_image(before)["RootFS"]["Layers"]) >= _MAX_LAYERS
            self.image = self._flatten(engine) if is_deep else self._take_snapshot(engine, self.key)
            self._store(engine)
            engine.remove(self.container)
            with suppress(APIError):  # The engine refuses while a fork's image is built on that one.
                if is_deep and not engine.api.inspect_image(before)["RepoTags"]:
                    engine.api.remove_image(before)

    def copy(self, folder: str, *, is_live: bool) -> None:
        engine = Engine(self.socket)
        if not is_live:
            self.save(engine)
        copy = replace(self, folder=Path(folder), key=os.urandom(12).hex())
        with docker_errors("copy the sandbox's root"):
            copy._store(engine)
            if is_live:
                with self._locked(engine):
                    copy.image = self._take_snapshot(engine, copy.key)
                copy._store(engine)

    def remove(self) -> None:
        engine = Engine(self.socket)
        with docker_errors("remove the sandbox's root"):
            engine.remove(self.container)
            for tag in (self.key, f"{self.key}-base"):
                with suppress(NotFound):
                    engine.api.remove_image(f"{REPOSITORY}:{tag}")

    @property
    def _snapshot(self) -> Path:
        return self.folder / "snapshot"

    def _store(self, engine: Engine) -> None:
        """The file comes first, so that `remove` finds every tag."""
        data = {"v": VERSION} | {field: getattr(self, field) for field in _FIELDS}
        paths.replace_file(self.folder / "root.json", json.dumps(data).encode(), durable=True)
        self._snapshot.write_text(self.image)
        engine.api.tag(self.base, REPOSITORY, f"{self.key}-base")
        engine.api.tag(self.image, REPOSITORY, self.key)

    def _flatten(self, engine: Engine) -> str:
        answer = str(engine.api.import_image_from_stream(engine.api.export(self.container)))
        if not (found := re.search(r'"status": ?"(?:sha256:)?([0-9a-f]{64})"', answer)):
            raise SandboxError(f"the engine could not flatten the sandbox's root: {one_line(answer)}")
        return f"sha256:{found[1]}"

    def _take_snapshot(self, engine: Engine, tag: str) -> str:
        """Nothing may run in the container. The forks of one that stays idle share a single commit."""
        with suppress(FileNotFoundError, APIError):  # It went with the last fork that used it.
            if known := self._snapshot.read_text():
                engine.api.tag(known, REPOSITORY, tag)
                return known
        made = engine.api.commit(self.container, REPOSITORY, tag, pause=False)["Id"]
        image = f"sha256:{made.removeprefix('sha256:')}"
        with suppress(FileNotFoundError), open(self._snapshot, "r+") as file:
            file.write(image)
        return image

    @contextmanager
    def _locked(self, engine: Engine) -> Iterator[None]:
        """A large root takes longer to copy than any other call may."""
        with ExitStack() as undo:
            undo.callback(os.close, lock := os.open(self.folder, os.O_RDONLY))
            fcntl.flock(lock, fcntl.LOCK_EX)
            undo.callback(setattr, engine.api, "timeout", engine.api.timeout)
            engine.api.timeout = 3600
            yield


def after_kill(folder: str) -> None:
    if kept := KeptImage.load(folder):
        kept.save(Engine(kept.socket))
