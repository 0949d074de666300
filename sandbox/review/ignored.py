"""Ignored folders such as node_modules, which a diff shows as one line each."""

import os
from collections import Counter
from contextlib import suppress

from sandbox.filesystem import git
from sandbox.review.classify import ClassifiedChanges
from sandbox.review.entries import Change
from sandbox.review.git import index
from sandbox.review.git.scratch_repo import GitError
from sandbox.util.pathnames import ancestors

_DEFAULT_RULES = "node_modules/\n__pycache__/\n.venv/\n.pytest_cache/\n.mypy_cache/\n.ruff_cache/\n.tox/\n"
_MIN_NEW_FOLDER_CHANGES = 20
_MAX_RULES_BYTES = 1 << 20


def ignored_folders(classified: ClassifiedChanges, changes: list[Change]) -> set[str]:
    """The topmost ignored folders that contain any of `changes`.

    A run could hide an edit by adding it to .gitignore, so its own rules count only for large new folders.
    """
    prefix = f"{classified.workspace}/"
    counts = Counter(
        folder for change in changes for folder in ancestors(change.path) if folder.startswith(prefix)
    )
    if not counts:
        return set()
    ignored = set()
    with suppress(GitError):
        ignored = _check_ignore(classified, set(counts), new_rules=False)
        new = {
            folder
            for folder, count in counts.items()
            if count >= _MIN_NEW_FOLDER_CHANGES and not classified.host.status(folder)
        }
        if new - ignored and any(change.path.endswith("/.gitignore") for change in changes):
            ignored |= _check_ignore(classified, new, new_rules=True)
    return {folder for folder in ignored if ignored.isdisjoint(ancestors(folder))}


def _check_ignore(classified: ClassifiedChanges, folders: set[str], new_rules: bool) -> set[str]:
    """Ask git, in a scratch copy of the folder structure. A folder with a tracked file is not ignored."""
    git_dir = git.git_dir(f"{classified.workspace}/.git") or f"{classified.workspace}/.git"
    common = git.common_dir(git_dir)
    scratch = classified.scratch_repo(common)
    scratch.put_index(git_dir, classified.host.read(f"{git_dir}/index", index.MAX_BYTES))
    (scratch.git_dir / "info").mkdir(exist_ok=True)
    excluded = classified.host.read(f"{common}/info/exclude", _MAX_RULES_BYTES)
    (scratch.git_dir / "info/exclude").write_bytes(_DEFAULT_RULES.encode() + excluded)
    queries = []
    for folder in sorted({classified.workspace, *folders}):
        name = folder[len(classified.workspace) + 1 :]
        if name.count("/") < 8 and "node_modules/" not in name:
            (scratch.files / name).mkdir(parents=True, exist_ok=True)
            rules = classified.host.read(f"{folder}/.gitignore", _MAX_RULES_BYTES)
            if new_rules and (change := classified.changes.get(f"{folder}/.gitignore")):
                rules = classified.blobs.read(change.after, _MAX_RULES_BYTES)
            if rules:
                (scratch.files / name / ".gitignore").write_bytes(rules)
            queries += [f"./{name}\0"] if name else []
    answer = scratch.git("check-ignore", "-z", "--stdin", input_text="".join(queries), ok_statuses=(0, 1))
    return {os.path.normpath(f"{classified.workspace}/{name}") for name in answer.split("\0")[:-1]}
