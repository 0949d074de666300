"""Ignored folders such as node_modules, which a diff shows as one line each."""

import os
from collections.abc import Callable
from contextlib import suppress

from sandbox.filesystem import git, gitconfig
from sandbox.review.git import index
from sandbox.review.git.scratch_repo import GitError, ScratchRepo
from sandbox.util import paths
from sandbox.util.pathnames import folders_above, topmost_of, within

_MAX_RULES_BYTES = 1 << 20
_MAX_DEPTH = 8
Read = Callable[[str, int], bytes]


def ignored_folders(
    workspace: str, folders: set[str], read: Read, scratch_repo: Callable[[str], ScratchRepo]
) -> set[str]:
    """Those of `folders` that the user's own rules ignore, and that have no tracked file.

    `read` must give a file as the user had it before the run, or a run could hide code by ignoring it.
    """
    top = git.enclosing_checkout(workspace) or workspace
    inside = {folder for folder in folders if folder.startswith(f"{top}/")}
    names = [
        folder[len(top) + 1 :]
        for folder in sorted(inside)
        if folder.count("/") <= workspace.count("/") + _MAX_DEPTH
    ]
    names = [name for name in names if "node_modules/" not in name]
    git_dir = git.git_dir(f"{top}/.git") or f"{top}/.git"
    common = git.common_dir(git_dir)
    rules = {
        name: read(f"{top}/{name}.gitignore", _MAX_RULES_BYTES) for name in ("", *(f"{n}/" for n in names))
    }
    excluded = _global_rules(workspace) + b"\n" + read(f"{common}/info/exclude", _MAX_RULES_BYTES)
    if not (names and (excluded.strip() or any(rules.values()))):
        return set()
    with suppress(GitError):
        scratch = scratch_repo(common)
        (scratch.git_dir / "info").mkdir(exist_ok=True)
        (scratch.git_dir / "info/exclude").write_bytes(excluded)
        for name, text in rules.items():
            # The run may have put a folder where the user has a .gitignore.
            with suppress(FileExistsError, NotADirectoryError, FileNotFoundError):
                (scratch.files / name).mkdir(exist_ok=True)
                if text:
                    (scratch.files / name / ".gitignore").write_bytes(text)
        queries = "".join(f"./{name}\0" for name in names)
        answer = scratch.git(
            "check-ignore", "--no-index", "-z", "--stdin", input_text=queries, ok_statuses=(0, 1)
        )
        ignored = {f"{top}/{name[2:]}" for name in answer.split("\0")[:-1]}
        if ignored:
            scratch.put_index(git_dir, read(f"{git_dir}/index", index.MAX_BYTES))
            tracked = [f"{top}/{name}" for name in scratch.git("ls-files", "-z").split("\0")[:-1]]
            in_submodule = topmost_of(tracked)
            ignored = {folder for folder in ignored - folders_above(tracked) if not in_submodule(folder)}
        # If the workspace itself is ignored, then so is all that is in it, and nothing is folded.
        if workspace not in ignored:
            return {folder for folder in ignored if folder.startswith(f"{workspace}/")}
    return set()


def _global_rules(workspace: str) -> bytes:
    home = str(paths.home())
    default = f"{os.environ.get('XDG_CONFIG_HOME') or f'{home}/.config'}/git/ignore"
    file = dict(gitconfig.user_entries(os.environ, home, workspace)).get("core.excludesfile", default)
    path = os.path.expanduser(file)
    # One in the workspace could be the run's own, once that is applied.
    is_outside = os.path.isabs(path) and not within(os.path.realpath(path), workspace)
    return os.fsencode(gitconfig.read_text(path)) if is_outside else b""
