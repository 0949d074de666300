"""The arguments that name a sandbox, their completion in the shell, and the options that go with a name."""

import functools
import inspect
from collections.abc import Callable, Collection
from typing import Annotated, Any

from typer import Argument, Option

from sandbox.cli.options import SHARED_OPTIONS
from sandbox.util import names
from sandbox.util.errors import PolicyError
from sandbox.util.names import complete_name

Name = Annotated[str, Argument(metavar="NAME", show_default=False, autocompletion=complete_name)]
Inside = Annotated[
    str | None,
    Option("--in", metavar="NAME", autocompletion=complete_name, help="Use this running sandbox."),
]


def with_name[T](
    own_options: Collection[str], *, reads_config: bool
) -> Callable[[Callable[..., T]], Callable[..., T]]:
    """It goes around `with_policy`. A sandbox that exists has its own workspace, wherever the user now is.

    One that is joined has its own policy too, so of the shared options only `own_options` can be given.
    """

    def decorate(command: Callable[..., T]) -> Callable[..., T]:
        parameters = inspect.signature(command).parameters

        @functools.wraps(command)
        def wrapper(**given: Any) -> T:
            if (joined := given.get("inside")) is not None:
                refused = (*SHARED_OPTIONS, "name", *([] if reads_config else ["resume"]))
                for key in (key for key in refused if key in given and key not in own_options):
                    if given[key] not in (parameters[key].default, [], ()):
                        raise _not_with_in(key, given[key], joined)
                given["no_config"] |= not reads_config
            name = given.get("name") if joined is None else joined if reads_config else None
            if name is not None and (joined is not None or names.run_of(name)):
                from sandbox.runtime.named import NamedSandbox

                state = NamedSandbox(name).load()
                if given["workspace"] == "." and given["project"] is None:
                    given["workspace"] = str(state.start_folder)
                    given["project"] = state.cwd != state.workspace or state.saved.policy.filesystem.project
                given["no_config"] |= joined is None and not state.discover
            return command(**given)

        return wrapper

    return decorate


def _not_with_in(key: str, value: object, name: str) -> PolicyError:
    flag = "--in-place" if (key, value) == ("review", False) else f"--{key.replace('_', '-')}"
    if key in ("allow", "deny", "publish"):
        hint = f"\nto change that: sandbox update {name} {flag} ..."
    elif key in ("dry_run", "name", "resume", "workspace", "project", "no_config"):
        hint = ""
    else:
        more = "" if isinstance(value, bool) else " ..."
        hint = f"\nto change that: sandbox stop {name} && sandbox up {name} {flag}{more}"
    return PolicyError(f"{flag} does not go with --in, since a running sandbox has its own policy{hint}")
