"""The image cache on disk, in the state folder.

DIGEST/image.json   the image's settings and accounts; runs lock it, and its mtime is the last use
DIGEST/KEY/root     its files, with their owners as in one `IdMap`
names/HASH          the digest that a name last led to
holders/HASH        the digest that a path needs for as long as it exists
drafts/             work in progress
"""

import fcntl
import json
import os
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from sandbox.backends.oci.accounts import Accounts
from sandbox.policy.image_names import id_digits, is_digest
from sandbox.util import paths
from sandbox.util.errors import SandboxError

VERSION = 1
IMAGE_FILE = "image.json"


@dataclass(frozen=True)
class StoredImage:
    digest: str
    variables: dict[str, str]
    user: str
    workdir: str
    bytes: int  # Of one tree.
    accounts: Accounts


@dataclass(frozen=True)
class ImageLink:
    """From a name or a holder to an image."""

    name: str
    digest: str
    stamp: str = ""  # What the source looked like: the engine's id for the name, or the file's `stamp`.


def top() -> str:
    return f"{paths.state()}/images"


def folder(digest: str) -> str:
    return f"{top()}/{digest.removeprefix('sha256:')}"


def image_file(digest: str) -> str:
    return f"{folder(digest)}/{IMAGE_FILE}"


def root(digest: str, key: str) -> str:
    return f"{folder(digest)}/{key}/root"


def digests() -> list[str]:
    return list(filter(is_digest, (f"sha256:{name}" for name in listing(top()))))


def complete(name: str) -> str | None:
    """The one cached digest that starts with these digits."""
    digits = id_digits(name)
    matches = [digest for digest in digests() if digest[7:].startswith(digits)] if digits else []
    return matches[0] if len(matches) == 1 else None


def listing(path: str) -> list[str]:
    try:
        return sorted(os.listdir(path))
    except FileNotFoundError:
        return []


def lock(path: str, operation: int, cleanup: ExitStack, flags: int = 0) -> int | None:
    """Lock a file until `cleanup` ends. Returns None if it is missing, or was removed while we waited."""
    with ExitStack() as opened, suppress(FileNotFoundError):
        descriptor = os.open(path, os.O_RDWR | flags, 0o600)
        opened.callback(os.close, descriptor)
        fcntl.flock(descriptor, operation)
        if os.path.samestat(os.fstat(descriptor), os.stat(path)):
            cleanup.enter_context(opened.pop_all())
            return descriptor
    return None


def use(digest: str, cleanup: ExitStack) -> StoredImage | None:
    """The image, if it is cached. It then cannot be removed until `cleanup` ends."""
    path = image_file(digest)
    if (descriptor := lock(path, fcntl.LOCK_SH, cleanup)) is None:
        return None
    os.utime(descriptor)
    if not (image := load(digest)):
        raise SandboxError(f"{path} is damaged\nto remove the image: sandbox images rm {digest}")
    return image


def use_tree(digest: str, key: str, cleanup: ExitStack) -> StoredImage | None:
    """Likewise, if it has the tree for the `IdMap` with this key."""
    image = use(digest, cleanup)
    return image if image and os.path.isdir(root(digest, key)) else None


def use_name(name: str, stamp: str | None, key: str, cleanup: ExitStack) -> StoredImage | None:
    """Likewise by its name, unless the source has changed. `stamp` is None if that cannot be known."""
    link = get_link("names", name)
    return use_tree(link.digest, key, cleanup) if link and stamp in (None, link.stamp) else None


def load(digest: str) -> StoredImage | None:
    with suppress(TypeError, KeyError):
        fields = read(image_file(digest))
        fields["accounts"] = Accounts(**fields["accounts"])
        return StoredImage(**fields)
    return None


def get_link(kind: str, name: str) -> ImageLink | None:
    return _link(_link_path(kind, name))


def links(kind: str) -> Iterator[ImageLink]:
    names = (name for name in listing(f"{top()}/{kind}") if not name.startswith("."))
    return filter(None, (_link(f"{top()}/{kind}/{name}") for name in names))


def set_link(kind: str, link: ImageLink) -> None:
    if get_link(kind, link.name) != link:
        write(_link_path(kind, link.name), asdict(link))


def remove_link(kind: str, name: str) -> None:
    with suppress(FileNotFoundError):
        os.unlink(_link_path(kind, name))


def stamp(path: str) -> str:
    """Differs after any change to a file, since nobody can set a ctime. It is empty for a missing file."""
    try:
        status = os.stat(path)
    except (FileNotFoundError, NotADirectoryError):
        return ""
    return f"{status.st_ino} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"


def file_key(real: str, choice: str) -> str:
    """The name under which a file's image is stored. A real path never has two slashes in a row."""
    return f"{real}//{choice}" if choice else real


def file_stamp(real: str) -> str:
    """Of an archive, or of a layout folder, whose other files are named by their content."""
    return stamp(f"{real}/index.json") or stamp(real)


def read(path: str) -> dict[str, Any]:
    """It is empty if the file is missing or damaged."""
    try:
        with open(path, "rb") as file:
            fields = dict(json.loads(file.read()))
        if fields.pop("v") != VERSION:
            raise SandboxError(f"{path} was written by a newer release: upgrade to use it")
    except (FileNotFoundError, ValueError, TypeError, KeyError):
        return {}
    return fields


def write(path: str, fields: dict[str, Any]) -> None:
    paths.replace_file(Path(path), json.dumps({"v": VERSION} | fields).encode(), durable=True)


def _link_path(kind: str, name: str) -> str:
    return f"{top()}/{kind}/{paths.hashed(name)}"


def _link(path: str) -> ImageLink | None:
    with suppress(TypeError):
        link = ImageLink(**read(path))
        return link if is_digest(link.digest) else None
    return None
