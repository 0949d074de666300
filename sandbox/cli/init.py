"""`sandbox init`: write a starter config file, or print the config's schema."""

from importlib.resources import files
from pathlib import Path
from typing import Annotated

import typer

from sandbox.cli.options import Workspace
from sandbox.filesystem.grants import real_workspace
from sandbox.policy import project, trust
from sandbox.policy.layers import WORKSPACE_FILE, user_file
from sandbox.policy.system_policy import SystemPolicy
from sandbox.policy.taint import Taint
from sandbox.util import paths
from sandbox.util.errors import SandboxError
from sandbox.util.text import say


def command(
    workspace: Workspace = ".",
    user: Annotated[bool, typer.Option("--user", help="Write your own config, for every workspace.")] = False,
    schema: Annotated[bool, typer.Option("--schema", help="Print the config's JSON Schema instead.")] = False,
) -> None:
    """Write a starter sandbox.toml, which marks this folder as a project's top."""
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
    content = files("sandbox.policy").joinpath("starter.toml").read_bytes()
    may_mark = not user and SystemPolicy.load().value("filesystem", "project") is not False
    if is_top := may_mark and project.can_be_top(path.parent):
        content = content.replace(b"# project = true", b"project = true  ")
    try:
        with open(path, "xb") as file:
            file.write(content)
    except FileExistsError:
        raise SandboxError(f"{path} already exists, and was left as it is") from None
    if is_top:
        trust.trust(path, content)
        say(
            f"wrote {path}, so this folder is the workspace from its subfolders too\n"
            "after you edit it, run: sandbox trust"
        )
    else:
        say(f"wrote {path}" + ("" if user else "\nonce you have added a grant to it, run: sandbox trust"))
