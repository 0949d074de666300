"""`sandbox trust`: accept a workspace's config files by their content, or revoke that."""

import os
from typing import Annotated

import typer

from sandbox.cli.options import Workspace
from sandbox.filesystem.plan import real_workspace
from sandbox.policy import trust
from sandbox.policy.files import parse_layer, read_small
from sandbox.policy.layers import WORKSPACE_FILE, merged, user_layers
from sandbox.util.errors import SandboxError
from sandbox.util.text import printable

_OTHER_TOOLS_FILES = (".claude/settings.json", ".claude/settings.local.json", ".mcp.json")


def command(
    names: Annotated[list[str] | None, typer.Argument(metavar="[FILE...]", help="Only these files.")] = None,
    workspace: Workspace = ".",
    revoke: Annotated[bool, typer.Option("--revoke", help="Revoke the trust.")] = False,
) -> None:
    """Accept what this workspace's sandbox.toml asks for, exactly as it is now.

    Without one, or if you name them, this covers .claude/settings.json, .claude/settings.local.json and .mcp.json.
    """
    folder, known = real_workspace(workspace), (WORKSPACE_FILE, *_OTHER_TOOLS_FILES)
    named = [os.path.relpath(folder / name, folder) for name in names or ()]
    if unknown := [name for name in named if name not in known]:
        raise SandboxError(f"{unknown[0]} is not a file that needs trust; those are {', '.join(known)}")
    present = [name for name in known if os.path.lexists(folder / name)]
    if revoke:
        for name in named or known:
            trust.revoke(folder / name)
        print(f"no longer trusted: {', '.join(named or present) or 'anything here'}")
        return
    if not (named or present):
        raise SandboxError(f"there is nothing to trust in {folder}; `sandbox init` writes a {WORKSPACE_FILE}")
    # A user sent here by an error about sandbox.toml has seen only that file, and must not trust others unseen.
    untrusted = [name for name in present if not trust.is_trusted(folder / name, read_small(folder / name))]
    selected = named or ([WORKSPACE_FILE] if WORKSPACE_FILE in untrusted else untrusted or present)
    for path in (folder / name for name in selected):
        content = read_small(path)
        if path.name == WORKSPACE_FILE:
            lines = trust.widenings(parse_layer(path, content), merged(user_layers()))
        else:
            lines = content.decode("utf-8-sig", "replace").splitlines()
        trust.trust(path, content)
        print("\n  ".join(map(printable, (f"trusted {path}", *lines))))
    if others := [name for name in untrusted if name not in selected]:
        print(f"not trusted yet: {', '.join(others)}; to accept: sandbox trust {' '.join(others)}")
