"""Brings an image from its source into the cache. A start with a cached image does not load this."""

import fcntl
import os
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

from sandbox.backends.idmap import IdMap
from sandbox.backends.oci import archives, drafts, manifests, store, trees
from sandbox.backends.oci.engine import ImageEngine
from sandbox.backends.oci.registry import Skopeo
from sandbox.backends.oci.streams import size_limit
from sandbox.util import progress
from sandbox.util.errors import PolicyError, SandboxError
from sandbox.util.text import say

type _Read = Callable[[str], tuple[archives.Files, manifests.ImageContents]]  # Puts the files in this folder.


@dataclass(frozen=True)
class Fetcher:
    """Each `from_` method returns the image, locked until `cleanup` ends, and stores the name `key` for it."""

    name: str
    key: str
    idmap: IdMap  # Root's.
    environ: Mapping[str, str]
    cleanup: ExitStack

    def from_file(self, real: str, choice: str, stamp: str) -> store.StoredImage:
        def read(folder: str) -> tuple[archives.Files, manifests.ImageContents]:
            _outwait_clock_tick(stamp)
            if os.path.isdir(real):
                files = archives.from_folder(real, folder, size_limit(self.environ))
            else:
                with archives.open_regular(real) as file:
                    files = archives.from_tar(file, folder, size_limit(self.environ))
            return files, manifests.from_archive(files, choice)

        return self._fetch(read, stamp, "")

    def from_engine(self, engine: ImageEngine, image_id: str) -> store.StoredImage:
        def read(folder: str) -> tuple[archives.Files, manifests.ImageContents]:
            with engine.export(image_id) as file:  # By id, since the tag may move meanwhile.
                files = archives.from_tar(file, folder, size_limit(self.environ))
            return files, manifests.from_archive(files, "")

        return self._fetch(read, image_id, " from the engine")

    def from_registry(self, registry: Skopeo, *, refresh: bool) -> store.StoredImage:
        digest = registry.digest() if refresh and store.get_link("names", self.key) else None
        if digest and (image := store.use_tree(digest, self.idmap.key, self.cleanup)):
            store.set_link("names", store.ImageLink(self.key, digest))
            return image
        return self._fetch(registry.download, "", " from its registry", refresh=refresh)

    def _fetch(self, read: _Read, stamp: str, origin: str, *, refresh: bool = False) -> store.StoredImage:
        with _explained(self.name), drafts.draft(self.key, self.idmap, _waiting(self.name)) as folder:
            if not refresh and (image := store.use_name(self.key, stamp, self.idmap.key, self.cleanup)):
                return image
            if progress.is_enabled():
                say(f"fetching the image {self.name}{origin}, which happens once")
            files, contents = read(folder)
            image = self._unpack(files, contents)
            store.set_link("names", store.ImageLink(self.key, image.digest, stamp))
            return image

    def _unpack(self, files: archives.Files, contents: manifests.ImageContents) -> store.StoredImage:
        digest, key = contents.digest, self.idmap.key
        with drafts.draft(f"unpack {digest}", self.idmap, _waiting(self.name)) as folder:
            if image := store.use_tree(digest, key, self.cleanup):
                return image
            blobs = [(manifests.path_of(files, name), layer) for name, layer in contents.layers]
            os.mkdir(new := f"{folder}/image", 0o700)
            os.mkdir(f"{new}/{key}", 0o700)
            limit, terminal = size_limit(self.environ), _terminal(self.environ)
            found = self.idmap.run(
                trees.unpack, f"{new}/{key}/root", blobs, limit, self.idmap.has_others, terminal
            )
            if store.use(digest, self.cleanup):  # It was unpacked when the user had other subordinate ids.
                os.rename(f"{new}/{key}", f"{store.folder(digest)}/{key}")
            else:
                settings = {
                    "variables": contents.variables,
                    "user": contents.user,
                    "workdir": contents.workdir,
                }
                store.write(f"{new}/{store.IMAGE_FILE}", {"digest": digest} | settings | found)
                store.lock(f"{new}/{store.IMAGE_FILE}", fcntl.LOCK_SH, self.cleanup)
                os.rename(new, store.folder(digest))
        image = store.load(digest)
        assert image
        return image


def copy_tree(name: str, digest: str, roots: IdMap, idmap: IdMap, environ: Mapping[str, str]) -> None:
    """Make the tree for `idmap` from the one for `roots`. The caller has locked the image."""
    target = f"{store.folder(digest)}/{idmap.key}"
    with _explained(name), drafts.draft(f"copy {digest} {idmap.key}", idmap, _waiting(name)) as folder:
        if not os.path.exists(target):
            os.mkdir(new := f"{folder}/tree", 0o700)
            arguments = store.root(digest, roots.key), f"{new}/root", idmap.uid, idmap.gid, _terminal(environ)
            drafts.with_all_ids(idmap).run(trees.copy, *arguments)
            os.rename(new, target)


@contextmanager
def _explained(name: str) -> Iterator[None]:
    try:
        yield
    except PolicyError:
        raise
    except (OSError, SandboxError) as error:
        problem = (
            f"{error.filename}: {error.strerror}" if isinstance(error, OSError) and error.filename else error
        )
        is_full = any(sign in str(problem) for sign in ("No space left", "no space left", "quota exceeded"))
        hint = f"\nmake room in {store.top()}; see `sandbox images`" * is_full
        raise SandboxError(f"cannot use the image {name}: {problem}{hint}") from None


def _waiting(name: str) -> str:
    return f"waiting for another run, which is preparing the image {name}"


def _terminal(environ: Mapping[str, str]) -> str | None:
    return environ.get("TERM", "") if progress.is_enabled() else None


def _outwait_clock_tick(stamp: str) -> None:
    """A second write within one tick of the file system's clock would leave the stamp as it is."""
    changed = int(stamp.rpartition(" ")[2])
    tick = 0.02 if changed % 10**9 else 2
    time.sleep(min(max(changed / 1e9 + tick - time.time(), 0), tick))
