"""`sandbox update`: change a named sandbox's network rules and published ports."""

from typing import Annotated

from typer import Option

from sandbox.cli.names import Name
from sandbox.cli.options import Many
from sandbox.policy.updates import Update
from sandbox.runtime import lifecycle
from sandbox.util.text import say


def command(
    name: Name,
    allow: Annotated[Many, Option(metavar="RULE", help="Allow [METHOD ]HOST[:PORT][/PATH-GLOB].")] = None,
    deny: Annotated[Many, Option(metavar="RULE", help="Refuse this, and cut its open connections.")] = None,
    publish: Annotated[
        Many, Option(metavar="[HOST_PORT:]PORT", help="Publish a port on the host's loopback.")
    ] = None,
    remove: Annotated[Many, Option(metavar="RULE|PORT", help="Take a rule or a published port away.")] = None,
) -> None:
    """Change a sandbox's network rules and published ports. That holds at once, and after a restart."""
    for warning in lifecycle.update(name, Update(allow or (), deny or (), publish or (), remove or ())):
        say(warning)
