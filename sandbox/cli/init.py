"""`sandbox init`: write a starter config file, or print the config's schema."""

from importlib.resources import files
from pathlib import Path
from typing import Annotated

import typer

from sandbox.cli.options import Workspace
from sandbox.filesystem.grants import real_workspace
from sandbox.policy.layers import WORKSPACE_FILE, user_file
from sandbox.policy.taint import Taint
from sandbox.util import paths
from sandbox.util.errors import SandboxError
from sandbox.util.text import say


def command(
    workspace: Workspace = ".",
    user: Annotated[bool, typer.Option("--user", help="Write your own config, for every workspace.")] = False,
    schema: Annotated[bool, typer.Option("--schema", help="Print the config's JSON Schema instead.")] = False,
) -> None:
    """Write a starter sandbox.toml, in which every setting is a comment."""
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
    try:
        with open(path, "xb") as file:
            file.write(files("sandbox.policy").joinpath("starter.toml").read_bytes())
    except FileExistsError:
        raise SandboxError(f"{path} already exists, and was left as it is") from None
    say(f"wrote {path}" + ("" if user else "\nonce you have added a grant to it, run: sandbox trust"))
