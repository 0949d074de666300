"""Lists the cached images, and removes them."""

import fcntl
import os
import shlex
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from typing import Literal

from sandbox.backends.idmap import IdMap
from sandbox.backends.oci import drafts, store
from sandbox.policy import image_names
from sandbox.util.errors import SandboxError


@dataclass(frozen=True)
class CachedImage:
    digest: str
    names: list[str]  # Those that still lead to it, as far as can be told without an engine or a registry.
    state: Literal["in use", "kept", "unnamed", "idle"]
    used: float
    bytes: int
    holders: list[str]
    path: str


def entries() -> list[CachedImage]:
    """The most recently used come first."""
    names, holders, found = list(filter(_is_current, store.links("names"))), _holders(), []
    for digest in store.digests():
        own, held = (sorted(link.name for link in each if link.digest == digest) for each in (names, holders))
        image, used = store.load(digest), 0.0
        with suppress(FileNotFoundError):
            used = os.stat(store.image_file(digest)).st_mtime
        size = image.bytes * len(_keys(digest)) if image else 0
        is_locked = _is_locked(digest)
        found.append(
            CachedImage(
                digest,
                own,
                "in use" if is_locked else "kept" if held else "idle" if own else "unnamed",
                used,
                size,
                held,
                store.folder(digest),
            )
        )
    return sorted(found, key=lambda entry: -entry.used)


def find(name: str, workspace: str) -> str:
    """The digest of a cached image, by its name or by at least 12 of that digest's digits."""
    if digest := store.complete(name):
        return digest
    keys = [name]
    if not store.get_link("names", name):
        parsed = image_names.parse(name)
        if parsed.kind == "file":
            real = os.path.realpath(os.path.join(workspace, os.path.expanduser(parsed.target)))
            keys = [store.file_key(real, parsed.choice)]
        else:
            tagged = image_names.with_tag(parsed.target)
            keys = [tagged] * (parsed.kind == "plain") + [image_names.REGISTRY_PREFIX + tagged]
    for key in keys:
        if (link := store.get_link("names", key)) and os.path.isdir(store.folder(link.digest)):
            return link.digest
    raise SandboxError(f"{name} is not in the cache; `sandbox images` lists what is")


def remove(digest: str, idmap: IdMap) -> None:
    """With all its names. It leaves the cache in one step, so no run ever finds half of it."""
    folder = store.folder(digest)
    # A key ends in the first subordinate ids.
    if os.getuid() and any(key.split("-")[2:] not in ([], idmap.key.split("-")[2:]) for key in _keys(digest)):
        raise SandboxError(
            "its files belong to subordinate ids that you no longer have\n"
            f"to remove it: sudo rm -rf {shlex.quote(folder)}"
        )
    with drafts.draft(f"remove {digest}", idmap, "waiting for another removal") as trash, ExitStack() as held:
        try:
            if store.lock(store.image_file(digest), fcntl.LOCK_EX | fcntl.LOCK_NB, held, os.O_CREAT) is None:
                return
        except BlockingIOError:
            raise SandboxError("a run is using it") from None
        if holders := [link.name for link in _holders() if link.digest == digest]:
            raise SandboxError(
                f"a named sandbox has changes to it, in {holders[0]}\nremove that first, with `sandbox rm`"
            )
        for kind in ("names", "holders"):
            for link in store.links(kind):
                if link.digest == digest:
                    store.remove_link(kind, link.name)
        os.rename(folder, f"{trash}/image")


def _holders() -> list[store.ImageLink]:
    return [link for link in store.links("holders") if os.path.lexists(link.name)]


def _keys(digest: str) -> list[str]:
    return [name for name in store.listing(store.folder(digest)) if name != store.IMAGE_FILE]


def _is_current(link: store.ImageLink) -> bool:
    with suppress(OSError):
        return not link.name.startswith("/") or store.file_stamp(link.name.partition("//")[0]) == link.stamp
    return True


def _is_locked(digest: str) -> bool:
    with ExitStack() as held:
        try:
            store.lock(store.image_file(digest), fcntl.LOCK_EX | fcntl.LOCK_NB, held)
        except BlockingIOError:
            return True
    return False
