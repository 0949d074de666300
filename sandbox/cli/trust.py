"""`sandbox trust`: accept a workspace's config, or any other file, by its content, or revoke that."""

import hashlib
import os
from contextlib import suppress
from pathlib import Path
from typing import Annotated

import typer

from sandbox.cli.options import Workspace
from sandbox.filesystem import git_authorship
from sandbox.filesystem.grants import real_workspace
from sandbox.policy import project, taint_store, trust
from sandbox.policy.files import parse_layer, read_small
from sandbox.policy.layers import WORKSPACE_FILE, merged, user_layers
from sandbox.policy.taint import Taint, link_guards
from sandbox.util.errors import PolicyError, SandboxError
from sandbox.util.pathnames import Trace, trace
from sandbox.util.text import printable

_WORKSPACE_FILES = (WORKSPACE_FILE, ".claude/settings.json", ".claude/settings.local.json", ".mcp.json")


def command(
    names: Annotated[list[str] | None, typer.Argument(metavar="[FILE]...", help="Only these files.")] = None,
    workspace: Workspace = ".",
    revoke: Annotated[bool, typer.Option("--revoke", help="Revoke the trust, and stop guarding it.")] = False,
) -> None:
    """Accept what this workspace's sandbox.toml asks for, exactly as it is now.

    Without one, or if you name them, this covers .claude/settings.json, .claude/settings.local.json and .mcp.json.
    You can also name any other file or symlink that a sandbox could have written, such as a program.
    """
    # The current folder may itself be behind the symlink that is to be trusted.
    folder = (
        Path(workspace).resolve() if names and all(map(os.path.isabs, names)) else real_workspace(workspace)
    )
    if not (names or any(os.path.lexists(folder / name) for name in _WORKSPACE_FILES)):
        folder = _project_with_files(folder)
    named = [os.path.relpath(folder / os.path.expanduser(name), folder) for name in names or ()]
    present = [name for name in _WORKSPACE_FILES if os.path.lexists(folder / name)]
    if revoke:
        for name in named or _WORKSPACE_FILES:
            for step in (os.path.normpath(folder / name), *trace(str(folder / name)).steps):
                trust.revoke(Path(step))
                taint_store.add_guards({("link", step): "", ("config", step): ""})
        print(printable(f"no longer trusted: {', '.join(named or present) or 'anything here'}"))
        return
    if not (named or present):
        raise SandboxError(f"there is nothing to trust in {folder}; `sandbox init` writes a {WORKSPACE_FILE}")
    # A user sent here by an error about sandbox.toml has seen only that file, and must not trust others unseen.
    untrusted = [name for name in present if not trust.is_trusted(folder / name, read_small(folder / name))]
    selected = named or ([WORKSPACE_FILE] if WORKSPACE_FILE in untrusted else untrusted or present)
    for name in selected:
        path = Path(os.path.normpath(folder / name))
        lines = _trust_config(path) if name in _WORKSPACE_FILES else _vouch_for(path)
        print("\n  ".join(map(printable, (f"trusted {path}", *lines))))
    if others := [name for name in untrusted if name not in selected]:
        print(f"not trusted yet: {', '.join(others)}; to accept: {trust.command(folder)} {' '.join(others)}")


def _project_with_files(folder: Path) -> Path:
    """The nearest folder with a sandbox.toml in the project that `folder` lies in, or else the project's top."""
    top = project.find_top(folder)
    return next((each for each in project.holding(WORKSPACE_FILE, folder) if each.is_relative_to(top)), top)


def _trust_config(path: Path) -> list[str]:
    """Returns what the file asks for."""
    content = read_small(path)
    if path.name == WORKSPACE_FILE:
        lines = trust.widenings(parse_layer(path, content), merged(user_layers()))
    else:
        lines = content.decode("utf-8-sig", "replace").splitlines()
    trust.trust(path, content)
    _accept_link_changes(trace(str(path)))
    return lines


def _vouch_for(path: Path) -> list[str]:
    """Accept a file and each symlink on the way to it. Returns a description of them."""
    resolved = trace(str(path))
    lines = [f"the symlink {link} -> {target}" for link, target in resolved.links]
    if not (path.is_symlink() and path.is_dir()):
        content = read_small(resolved.real, trust.MAX_PROGRAM_BYTES)
        lines.append(f"SHA-256 {hashlib.sha256(content).hexdigest()}")
        if path.suffix.lower() == ".toml":
            with suppress(PolicyError):  # It may be another program's file.
                lines += trust.widenings(parse_layer(path, content), {})
        trust.trust(Path(resolved.real), content)
        git_authorship.note([resolved.real])  # Its remotes stay trusted when git next rewrites it.
    for link, target in resolved.links:
        trust.trust_link(link, target)
    _accept_link_changes(resolved)
    return lines


def _accept_link_changes(resolved: Trace) -> None:
    """Otherwise a run that is going on would put the earlier symlink back."""
    taint = Taint()
    taint.remember(link_guards(link for link, _ in resolved.links if taint.expected_target(link)))
