"""Ignored folders such as node_modules, which a diff shows as one line each."""

import os
from collections import Counter
from contextlib import suppress

from sandbox.filesystem import git
from sandbox.filesystem.mounts import ancestors
from sandbox.review.classify import Assessment
from sandbox.review.entries import Change
from sandbox.review.git import index
from sandbox.review.git.scratch_repo import GitError

_ALWAYS = "node_modules/\n__pycache__/\n.venv/\n.pytest_cache/\n.mypy_cache/\n.ruff_cache/\n.tox/\n"
_MANY = 20
_LARGEST_RULES = 1 << 20


def ignored_folders(found: Assessment, changes: list[Change]) -> set[str]:
    """A run must not hide an edit by ignoring it, so its own rules count only for large new folders."""
    inside = f"{found.workspace}/"
    counts = Counter(
        folder for change in changes for folder in ancestors(change.path) if folder.startswith(inside)
    )
    if not counts:
        return set()
    ignored = set()
    with suppress(GitError):
        ignored = _ignored(found, set(counts), new_rules=False)
        new = {folder for folder, count in counts.items() if count >= _MANY and not found.host.status(folder)}
        if new - ignored and any(change.path.endswith("/.gitignore") for change in changes):
            ignored |= _ignored(found, new, new_rules=True)
    return {folder for folder in ignored if ignored.isdisjoint(ancestors(folder))}


def _ignored(found: Assessment, folders: set[str], new_rules: bool) -> set[str]:
    """Git decides, in a skeleton of the workspace. A folder with a tracked file in it is not ignored."""
    own = git.git_dir(f"{found.workspace}/.git") or f"{found.workspace}/.git"
    common = git.common_dir(own)
    bench = found.bench(common)
    bench.put_index(own, found.host.read(f"{own}/index", index.LARGEST))
    (bench.git_dir / "info").mkdir(exist_ok=True)
    excluded = found.host.read(f"{common}/info/exclude", _LARGEST_RULES)
    (bench.git_dir / "info/exclude").write_bytes(_ALWAYS.encode() + excluded)
    asked = []
    for folder in sorted({found.workspace, *folders}):
        name = folder[len(found.workspace) + 1 :]
        if name.count("/") < 8 and "node_modules/" not in name:
            (bench.files / name).mkdir(parents=True, exist_ok=True)
            rules = found.host.read(f"{folder}/.gitignore", _LARGEST_RULES)
            if new_rules and (change := found.changes.get(f"{folder}/.gitignore")):
                rules = found.blobs.read(change.after, _LARGEST_RULES)
            if rules:
                (bench.files / name / ".gitignore").write_bytes(rules)
            asked += [f"./{name}\0"] if name else []
    answer = bench.git("check-ignore", "-z", "--stdin", given="".join(asked), fine=(0, 1))
    return {os.path.normpath(f"{found.workspace}/{name}") for name in answer.split("\0")[:-1]}
