"""`sandbox init`: write a starter config file, or print the config's schema."""

import os
from importlib.resources import files
from pathlib import Path
from typing import Annotated

import typer

from sandbox.cli import converted_config
from sandbox.cli.options import Workspace
from sandbox.filesystem.grants import real_workspace
from sandbox.policy import project, trust
from sandbox.policy.files import parse_layer
from sandbox.policy.layers import WORKSPACE_FILE, user_file, without_switch
from sandbox.policy.system_policy import SystemPolicy
from sandbox.policy.taint import Taint
from sandbox.util import paths
from sandbox.util.errors import SandboxError
from sandbox.util.text import say


def command(
    workspace: Workspace = ".",
    user: Annotated[bool, typer.Option("--user", help="Write your own config, for every workspace.")] = False,
    sources: Annotated[
        list[Path] | None,
        typer.Option("--from", metavar="FILE", help="Convert srt's or Claude Code's settings, grants too."),
    ] = None,
    schema: Annotated[bool, typer.Option("--schema", help="Print the config's JSON Schema instead.")] = False,
) -> None:
    """Write a starter sandbox.toml, which marks this folder as a project's top.

    It has the denials of any .srt-settings.json here, and of the `sandbox` block in .claude/settings.json.
    """
    if schema:
        import json

        from sandbox.policy.models import Policy

        print(
            json.dumps(
                {"$schema": "https://json-schema.org/draft/2020-12/schema", **Policy.model_json_schema()},
                indent=2,
            )
        )
        return
    if user:
        paths.make_private(Path(Taint().resolve(user_file().parent)))
    path = user_file() if user else real_workspace(workspace) / WORKSPACE_FILE
    may_mark = not user and SystemPolicy.load().value("filesystem", "project") is not False
    is_top = may_mark and project.can_be_top(path.parent)
    # The user's config is for every workspace, so no path counts as inside one.
    folder, place = (paths.home(), Path(os.devnull)) if user else (path.parent, path.parent)
    if sources:
        converted = converted_config.named(sources, place, is_users=user)
    else:
        converted = converted_config.discovered(folder, place, is_users=user)
    if converted:
        content = converted_config.render(converted, with_grants=bool(sources), is_top=is_top)
    else:
        content = files("sandbox.policy").joinpath("starter.toml").read_bytes()
        content = content.replace(b"# project = true", b"project = true  ") if is_top else content
    try:
        with open(path, "xb") as file:
            file.write(content)
    except FileExistsError:
        if sources:
            print(content.decode(), end="")
        hint = "\nthe converted settings are on stdout: merge them into it" * bool(sources)
        raise SandboxError(f"{path} already exists, and was left as it is{hint}") from None
    converted_config.report(converted, with_grants=bool(sources))
    # The converted file may be a stranger's, so the user must see its grants before they count.
    if grants := trust.widenings(without_switch(parse_layer(path, content)), {}):
        listing = "".join(f"\n  {line}" for line in grants)
        accept = "" if user else f"\nto accept that: {trust.command(path.parent)}"
        say(f"wrote {path}, which grants:{listing}{accept}")
    elif is_top:
        trust.trust(path, content)
        say(
            f"wrote {path}, so this folder is the workspace from its subfolders too\n"
            "after you edit it, run: sandbox trust"
        )
    else:
        say(f"wrote {path}" + ("" if user else "\nonce you have added a grant to it, run: sandbox trust"))
