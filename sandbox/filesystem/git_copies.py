"""Warns of hidden files that a sandbox can still read, because git has a copy."""

import os
import shlex
from collections.abc import Iterator
from functools import cache

from sandbox.filesystem import git
from sandbox.filesystem.gitindex import GitIndex
from sandbox.filesystem.mounts import Mount, Mounts
from sandbox.filesystem.sensitive import is_dotenv
from sandbox.util.text import listing

_EXAMPLE_ENDINGS = (".example", ".sample", ".template", ".dist")


def warnings(mounts: Mounts, workspace: str) -> Iterator[str]:
    """Git has a copy if its index lists the path, or if it has the file's present content as an object."""
    index_of, copied = cache(GitIndex), dict[str, list[str]]()
    for mount in (mount for mount in mounts if mount.role == "hidden"):
        for checkout in git.enclosing_checkouts(os.path.dirname(mount.path)):
            if git_dir := git.git_dir(f"{checkout}/.git"):
                common = git.common_dir(git_dir)
                if mounts.is_visible(f"{common}/objects") and _has_copy(
                    mount, checkout, index_of(git_dir), common
                ):
                    copied.setdefault(common, []).append(mount.path)
    for common, paths in copied.items():
        folder = shlex.quote(os.path.relpath(common, workspace))
        yield f"hidden, but readable from git's history: {listing(paths, workspace)}\nto hide that too: --hide {folder}"


def _has_copy(mount: Mount, checkout: str, index: GitIndex, common_dir: str) -> bool:
    name = os.path.relpath(mount.path, checkout)
    if mount.folder:
        return index.lists_below(name)
    # By default a tracked dotenv file is hidden only for the sake of what git does not have.
    by_default = is_dotenv(os.path.basename(name)) and not mount.overrides_grants
    if not by_default and index.content_id(name):
        return True
    blobs = git.blob_ids(mount.path, skip_empty=True)
    if by_default and any(git.blob_ids(mount.path + ending) == blobs for ending in _EXAMPLE_ENDINGS):
        return False  # An unchanged copy of the project's example is no secret.
    return any(git.has_object(common_dir, blob) for blob in blobs)
