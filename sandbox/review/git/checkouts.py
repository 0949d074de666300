"""Whether the user has switched branches or committed since a run began, in a way that its ref changes would upset.

A run's files and index belong to the commit that was checked out. On another, they would show up as staged work.
"""

from collections.abc import Container, Mapping

from sandbox.filesystem import git
from sandbox.review.blobs import BlobStore
from sandbox.review.entries import Change, Entry
from sandbox.review.git.originals import MAX_PACKED_BYTES
from sandbox.review.git.refs import HostRefs, parse_packed

Heads = dict[str, list[str]]  # For each git folder, the value of HEAD and the commit that it leads to.


def heads_at_start(originals: Mapping[str, Entry], blobs: BlobStore) -> Heads:
    heads = {}
    for folder in (path.removesuffix("/index") for path in originals if path.endswith("/index")):
        if head := originals.get(f"{folder}/HEAD"):
            commit, common = head.value, git.common_dir(folder)
            if commit.startswith("ref: "):
                loose = originals.get(f"{common}/{commit[5:]}")
                packed = (
                    b"" if loose else blobs.read(originals.get(f"{common}/packed-refs"), MAX_PACKED_BYTES)
                )
                commit = loose.value if loose else parse_packed(packed).get(commit[5:], "")
            heads[folder] = [head.value, commit]
    return heads


def still_pending(heads: Heads, changed: Container[str]) -> Heads:
    """Those whose HEAD or branch is `changed`. A resumed run starts from the user's present state of the others."""
    return {
        folder: head
        for folder, head in heads.items()
        if f"{folder}/HEAD" in changed or _branch(git.common_dir(folder), head[0]) in changed
    }


def checked_out(common: str, host_refs: HostRefs) -> dict[str, str]:
    """The path of the branch that each of a repository's git folders is on now."""
    linked = (f"{common}/worktrees/{name}" for name in host_refs.host.names(f"{common}/worktrees"))

    def head(folder: str) -> str:
        """A rebase detaches HEAD, and moves its branch when it ends."""
        names = (host_refs.loose(f"{folder}/{state}/head-name") for state in ("rebase-merge", "rebase-apply"))
        return next((f"ref: {name}" for name in names if name), host_refs.loose(f"{folder}/HEAD"))

    return {folder: _branch(common, head(folder)) for folder in (common, *linked)}


def conflict(change: Change, common: str, heads: Heads, host_refs: HostRefs, others: Container[str]) -> str:
    """Why a ref's change does not fit what is checked out, or "". `others` are the paths changed with it."""
    folder, name = host_refs.split(change.path)
    if name == "HEAD":
        if folder not in heads:
            return ""
        value, commit = heads[folder]
        now = host_refs.entry(branch := _branch(common, value))
        has_moved = branch and branch not in others and (now.value if now else "") != commit
        return f"{value[5:].removeprefix('refs/heads/')} has moved since the run left it" if has_moved else ""
    for folder, branch in checked_out(common, host_refs).items() if common in heads else ():
        was_on = folder in heads and _branch(common, heads[folder][0]) == change.path
        is_on = branch == change.path
        if f"{folder}/HEAD" in others:
            continue
        if is_on and not host_refs.loose(f"{folder}/HEAD").startswith("ref: "):
            return "you are rebasing it"
        if is_on and not was_on:
            return "you have checked it out since the run began"
        if was_on and not is_on and f"{folder}/index" in others:
            return "you have left this branch since the run began"
    return ""


def _branch(common: str, head: str) -> str:
    return f"{common}/{head[5:]}" if head.startswith("ref: ") else ""
