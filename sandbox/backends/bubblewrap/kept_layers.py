"""A named sandbox's writable root, as overlay layers that its forks share. In its folder:

root.json       its image, the map of its users, and its frozen layers with the oldest first
top/            the layer that it writes
snapshot.json   the frozen copy of `top` that a fork made while it ran, with the state of each file then

A frozen layer is a folder of `root-layers` in the state folder. It is removed with the last sandbox that names it.
"""

import fcntl
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from sandbox.backends.bubblewrap import layer_copy
from sandbox.backends.idmap import IdMap
from sandbox.util import paths
from sandbox.util.errors import PolicyError, SandboxError

VERSION = 1
MAX_LAYERS = 100


def store_folder() -> str:
    return os.path.realpath(paths.state() / "root-layers")


class KeptLayers:
    def __init__(self, folder: str) -> None:
        self.folder, self._top, self._file = folder, f"{folder}/top", Path(folder, "root.json")
        self._name = Path(folder).parents[1].name

    def digest_of(self, image: str) -> str | None:
        """Layers fit only the image that they were written on, wherever its name points by now."""
        if (known := self._load()) and known["image"] != image:
            raise self._misfit(f"on the image {known['image']}")
        return str(known["digest"]) if known else None

    def open(self, image: str, digest: str, ids: IdMap, account: str) -> list[str]:
        """Returns the frozen layers, with the latest first."""
        if not (known := self._load()):
            known = {
                "v": VERSION,
                "image": image,
                "digest": digest,
                "account": account,
                "ids": ids._asdict(),
                "layers": [],
            }
            self._save(known)
        if IdMap(**known["ids"]).key != ids.key:
            raise self._misfit(
                f"as {known['account']}" if known["account"] != account else "with other subordinate ids"
            )
        with _locked(self.folder, fcntl.LOCK_EX):
            self._freeze_top(known)
        return list(reversed(known["layers"]))

    def copy_to(self, target: str, *, is_live: bool) -> None:
        with _locked(store_folder(), fcntl.LOCK_SH), _locked(self.folder, fcntl.LOCK_EX):
            if not (known := self._load()):
                return
            self._freeze_top(known)
            layers, new = known["layers"], os.urandom(5).hex()
            if len(layers) >= MAX_LAYERS:
                raise SandboxError(
                    f"a root can have at most {MAX_LAYERS} layers, and {self._name} has that many"
                )
            if is_live:
                ids, arguments = IdMap(**known["ids"]), (self._top, store_folder(), new, self._snapshot_file)
                layers = [*layers, *filter(None, [ids.with_access(layer_copy.snapshot, *arguments)])]
            elif _has_changes(self._top):
                layers = [*layers, new]
                self._save(known := known | {"layers": layers, "top": new})
                self._freeze_top(known)
            KeptLayers(target)._save(known | {"layers": layers})

    def remove(self) -> None:
        ids = IdMap(0, 0)
        with suppress(SandboxError):
            ids = IdMap(**known["ids"]) if (known := self._load()) else ids
        with _locked(store_folder(), fcntl.LOCK_EX):
            unused = set(os.listdir(store_folder()))
            for other in paths.state().glob("named/*/root/*/root.json"):
                try:
                    unused -= (
                        set()
                        if other.parent.samefile(self.folder)
                        else KeptLayers(str(other.parent))._in_use()
                    )
                except (SandboxError, FileNotFoundError):  # What cannot be read may use any of them.
                    unused.clear()
            ids.with_access(
                layer_copy.remove, [self.folder, *(f"{store_folder()}/{layer}" for layer in unused)]
            )

    def _freeze_top(self, known: dict[str, Any]) -> None:
        """The list names a layer before it is moved, so a fork that was killed leaves only this to be done."""
        if known["layers"] and not os.path.isdir(latest := f"{store_folder()}/{known['layers'][-1]}"):
            if known["layers"][-1] != known.get("top") or not os.path.isdir(self._top):
                raise SandboxError(
                    f"{latest} is missing; `sandbox rm --force {self._name}` removes what is left"
                )
            Path(self._snapshot_file).unlink(missing_ok=True)
            os.rename(self._top, latest)
        if known.pop("top", None):  # From now on, a layer that is missing has been lost.
            self._save(known)

    @property
    def _snapshot_file(self) -> str:
        return f"{self.folder}/snapshot.json"

    def _in_use(self) -> set[str]:
        return {*(self._load() or {}).get("layers", ()), layer_copy.last_snapshot(self._snapshot_file)[0]}

    def _load(self) -> dict[str, Any] | None:
        try:
            known: dict[str, Any] = json.loads(self._file.read_bytes())
            if known["v"] > VERSION:
                raise SandboxError(
                    f"the root of {self._name} was stored by a newer release: upgrade to use it"
                )
            IdMap(**known["ids"]), known["image"], known["digest"], known["account"]
        except FileNotFoundError:
            return None
        except (ValueError, KeyError, TypeError):
            raise SandboxError(
                f"{self._file} is damaged; `sandbox rm --force {self._name}` removes what is left"
            ) from None
        return known

    def _save(self, known: dict[str, Any]) -> None:
        paths.make_private(self._file.parent)
        paths.replace_file(self._file, json.dumps(known).encode(), durable=True)

    def _misfit(self, how: str) -> PolicyError:
        return PolicyError(
            f"the root of {self._name} was changed {how}, and those changes fit nothing else\n"
            f"to start afresh: sandbox rm {self._name}"
        )


def _has_changes(top: str) -> bool:
    try:
        return bool(os.listdir(f"{top}/files"))
    except OSError as error:
        return not isinstance(error, FileNotFoundError)


@contextmanager
def _locked(folder: str, kind: int) -> Iterator[None]:
    descriptor = os.open(paths.make_private(Path(folder)), os.O_RDONLY)
    try:
        fcntl.flock(descriptor, kind)
        yield
    finally:
        fcntl.flock(descriptor, fcntl.LOCK_UN)  # A forked child may still have the descriptor.
        os.close(descriptor)
