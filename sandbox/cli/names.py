"""The arguments that name a sandbox, their completion in the shell, and the options that go with a name."""

import functools
import inspect
import os
from collections.abc import Callable, Collection
from typing import TYPE_CHECKING, Annotated, Any

from sandbox.cli.options import SHARED_OPTIONS
from sandbox.cli.parameters import Argument, Option
from sandbox.util import names
from sandbox.util.errors import PolicyError, SandboxError
from sandbox.util.names import complete_name

if TYPE_CHECKING:
    from sandbox.runtime.named import SandboxState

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
                if not reads_config:  # Nothing is read of the user's folder, and -C names one in the sandbox.
                    given |= {"no_config": True, "workspace": "/"}
                else:
                    _use_its_workspace(joined, given)
            elif (name := given.get("name")) is not None and names.run_of(name):
                given["no_config"] |= not _use_its_workspace(name, given).discover
            return command(**given)

        return wrapper

    return decorate


def _use_its_workspace(name: str, given: dict[str, Any]) -> "SandboxState":
    """Unless the user names one. Relative paths in flags still start where the user is."""
    from sandbox.runtime.named import NamedSandbox

    state = NamedSandbox(name).load()
    if not os.path.isdir(state.workspace):
        raise SandboxError(
            f"the workspace of {name}, {state.workspace}, has been moved or removed\n"
            f"put it back, or drop {name} with any held changes: sandbox rm --force {name}"
        )
    if given["project"] is None and not ("invocation" in given and "workspace" in given["invocation"].typed):
        given["workspace"] = str(state.start_folder)
        given["project"] = state.cwd != state.workspace or state.saved.policy.filesystem.project
        for key in ("read", "write", "socket", "addon"):
            given[key] = given[key] and list(map(_from_here, given[key]))
        for key in ("upstream_ca", "capture"):
            given[key] = given[key] and _from_here(given[key])
    return state


def _from_here(path: str) -> str:
    return path if not path.strip() or path.startswith(("/", "~")) else os.path.join(os.getcwd(), path)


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
