"""Turns the name of an image into its unpacked tree: from the cache if that is up to date, or else from its source."""

import os
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from typing import TYPE_CHECKING

from sandbox.backends.idmap import IdMap
from sandbox.backends.oci import drafts, engine, store
from sandbox.backends.oci.image import UnpackedImage
from sandbox.filesystem.programs import find_program
from sandbox.policy import image_names
from sandbox.policy.audit_table import Audit
from sandbox.policy.system_policy import SystemPolicy
from sandbox.policy.taint import Taint
from sandbox.util.errors import SandboxError
from sandbox.util.pathnames import within

if TYPE_CHECKING:
    from sandbox.backends.oci.fetch import Fetcher


def prepare(
    name: str,
    account: str | None,
    taint: Taint,
    environ: Mapping[str, str],
    workspace: str,
    cleanup: ExitStack,
    audit: Audit,
) -> tuple[UnpackedImage, IdMap]:
    """The image, with its files owned as `account` needs them. It cannot be removed until `cleanup` ends."""
    roots = roots_map(taint, environ)
    image = _Search(name, roots, taint, environ, workspace, cleanup, audit).find()
    uid, gid, home = image.accounts.resolve(account or "root")
    idmap = roots._replace(uid=uid, gid=gid)
    if not os.path.isdir(root := store.root(image.digest, idmap.key)):
        from sandbox.backends.oci import fetch

        fetch.copy_tree(name, image.digest, roots, idmap, environ)
    real = os.path.realpath(root)
    return UnpackedImage(
        image.digest, real, image.variables, image.user, image.workdir, uid, gid, home
    ), idmap


def pull(name: str, taint: Taint, environ: Mapping[str, str], workspace: str, audit: Audit) -> str:
    """Cache an image and return its digest. Unlike a start, this asks a registry again."""
    with ExitStack() as cleanup:
        return (
            _Search(name, roots_map(taint, environ), taint, environ, workspace, cleanup, audit, True)
            .find()
            .digest
        )


def keep(digest: str, holder: str) -> None:
    """Leave the image in the cache for as long as the path `holder` exists. Each holder keeps one image."""
    store.set_link("holders", store.ImageLink(os.path.abspath(holder), digest))


def roots_map(taint: Taint, environ: Mapping[str, str]) -> IdMap:
    return IdMap.find(0, 0, lambda program: find_program(program, taint, environ))


@dataclass(frozen=True)
class _Search:
    name: str
    idmap: IdMap
    taint: Taint
    environ: Mapping[str, str]
    workspace: str
    cleanup: ExitStack
    audit: Audit  # For the record of a pull.
    refresh: bool = False

    def find(self) -> store.StoredImage:
        drafts.sweep(self.idmap)
        digest = store.complete(self.name)
        if digest and (image := store.use_tree(digest, self.idmap.key, self.cleanup)):
            return image
        parsed = image_names.parse(self.name)
        if parsed.kind == "file":
            return self._from_file(parsed.target, parsed.choice)
        if parsed.kind == "registry":
            return self._from_registry(parsed.target)
        return self._by_plain_name()

    def _from_file(self, path: str, choice: str) -> store.StoredImage:
        real = self.taint.resolve(os.path.join(self.workspace, os.path.expanduser(path)))
        system = SystemPolicy.load()
        if not self._is_pinned(system):
            permitted = within(real, self.workspace) or system.permits_path("read", real, self.workspace)
            system.require(permitted, "image", real, system.path_bound("read"))
        elif not os.path.isabs(path):
            raise system.exceeded(f"the system policy's image, {self.name}, must have an absolute path")
        elif self.taint.is_hostile(f"{real}/index.json" if os.path.isdir(real) else real):
            raise system.exceeded(
                f"the system policy's image, {real}, lies where a sandbox could have written it"
            )
        try:
            stamp = store.file_stamp(real)
        except OSError as error:
            raise SandboxError(f"cannot use the image {self.name}: {real}: {error.strerror}") from None
        if not stamp:
            raise SandboxError(f"cannot use the image {self.name}: {real} does not exist")
        key = store.file_key(real, choice)
        return self._cached(key, stamp) or self._fetcher(key).from_file(real, choice, stamp)

    def _by_plain_name(self) -> store.StoredImage:
        key = image_names.with_tag(self.name)
        try:
            local = engine.find(self.environ, self.taint)
        except engine.EngineStoppedError:
            # A registry may have a stranger's image under the name of one that was built here.
            known = self._cached(key, None) or self._cached(image_names.REGISTRY_PREFIX + key, None)
            if known and not self.refresh:
                return known
            raise
        if local and (image_id := local.image_id(self.name)):
            if image := store.use_tree(image_id, self.idmap.key, self.cleanup):
                store.set_link("names", store.ImageLink(key, image_id, image_id))
                return image
            return self._cached(key, image_id) or self._fetcher(key).from_engine(local, image_id)
        if not self.refresh and (image := self._cached(key, None)):
            return image
        if self.name.startswith("sha256:") or image_names.id_digits(self.name):
            raise SandboxError(
                f"the image {self.name} is neither in the cache nor in an engine: give its name"
            )
        image = self._from_registry(self.name)
        store.remove_link("names", key)
        return image

    def _from_registry(self, name: str) -> store.StoredImage:
        key = image_names.REGISTRY_PREFIX + image_names.with_tag(name)
        if not self.refresh and (image := self._cached(key, None)):
            return image
        from sandbox.backends.oci import pull_log
        from sandbox.backends.oci.registry import Skopeo

        registry = Skopeo(name, self.taint, self.environ, is_pinned=self._is_pinned(SystemPolicy.load()))
        with pull_log.recorded(name, registry.server, self.audit, self.workspace, self.environ):
            return self._fetcher(key).from_registry(registry, refresh=self.refresh)

    def _is_pinned(self, system: SystemPolicy) -> bool:
        return bool(system.layer.tables.get("image") == self.name)

    def _cached(self, key: str, stamp: str | None) -> store.StoredImage | None:
        return store.use_name(key, stamp, self.idmap.key, self.cleanup)

    def _fetcher(self, key: str) -> "Fetcher":
        from sandbox.backends.oci.fetch import Fetcher

        return Fetcher(self.name, key, self.idmap, self.environ, self.cleanup)
