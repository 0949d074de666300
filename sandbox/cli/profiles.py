"""`sandbox profiles`: list the profiles, or print one."""

from typing import Annotated

from typer import Argument, Option

from sandbox.audit import tables
from sandbox.policy import profiles
from sandbox.policy.models import Policy
from sandbox.util.errors import PolicyError
from sandbox.util.text import printable, say


def command(
    name: Annotated[
        str | None, Argument(metavar="[NAME]", autocompletion=profiles.complete, show_default=False)
    ] = None,
    as_json: Annotated[bool, Option("--json", help="Print a line of JSON for each.")] = False,
) -> None:
    """List the profiles that -p takes, or print one's file. Your own go in `profiles`, beside your config."""
    if name is not None:
        *bases, profile = profiles.resolve(Policy(profiles=name).profiles)
        if as_json:
            tables.print_json([_row(profile.name)])
            return
        print(printable("\n".join(profile.content.decode("utf-8-sig").splitlines()), keep="\n\t"), flush=True)
        if bases:
            say(f"it extends {', '.join(base.name for base in bases)}; `sandbox profiles NAME` prints each")
    elif as_json:
        tables.print_json(map(_row, profiles.files()))
    else:
        rows = [list(_row(each).values()) for each in profiles.files()]
        tables.print_aligned(("name", "from", "description"), rows.copy)


def _row(name: str) -> dict[str, str]:
    """A file that cannot be used is listed with the reason, and does not keep the others from being listed."""
    try:
        profile = profiles.resolve([name])[-1]
    except PolicyError as error:
        reason = f"cannot be used: {str(error).splitlines()[0]}"
        return {"name": name, "from": str(profiles.files()[name][0]), "description": reason}
    origin = "built in" if profile.is_built_in else str(profile.path)
    return {"name": name, "from": origin, "description": profile.description}
