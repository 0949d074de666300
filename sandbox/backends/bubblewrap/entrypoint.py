"""The first program in the sandbox: a shell for one plain command, or else the supervisor.

Either writes "ready" to descriptor 3, and starts no command until the launcher answers "go", which it
does once every guard is in place. bubblewrap's own `--block-fd` treats end-of-file as "go", so it would
run the command if the launcher died early.
"""

import os
import re
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from sandbox.backends.base import ExecSpec
from sandbox.backends.bubblewrap.args import Step, file_step
from sandbox.filesystem.mounts import Mounts
from sandbox.util import regex

# Variables that cannot go through the shell. Some would make it load untrusted code before "go" (LD_PRELOAD,
# BASH_ENV), some it sets itself, and it drops those whose names are not identifiers.
_UNFIT_FOR_SHELL = regex.lazy(
    r"LD_|GCONV_|GLIBC_|BASH|(?:SHELLOPTS|ENV|IFS|PS\d|OPTIND|PPID|E?UID|RANDOM|LINENO|LOCPATH|OLDPWD)$|\d|.*\W",
    re.A | re.S,
)
_MAX_SHELL_ARGS = 1000  # They count against bubblewrap's limit on arguments.


class Entrypoint(NamedTuple):
    steps: list[Step]
    argv: list[str]
    descriptors: list[int]  # Passed to the sandbox as descriptors 4, 5 and 6.
    supervised: bool


def choose_entrypoint(
    command: ExecSpec | None, variables: Mapping[str, str], host_mounts: Mounts, folder: str
) -> Entrypoint:
    """Use a shell where one will do, since it starts much faster than the supervisor, whose files go in `folder`."""
    if (
        command is None
        or command.terminal is not None
        or len(command.argv) > _MAX_SHELL_ARGS
        or command.argv[0].startswith("-")
    ):
        return _supervisor_entrypoint(host_mounts, folder)
    variables = {**variables, **command.env}
    if any(map(_UNFIT_FOR_SHELL.match, variables)):
        return _supervisor_entrypoint(host_mounts, folder)
    descriptors = list(dict.fromkeys(fd for fd in command.stdio if fd is not None))
    sources = ["/dev/null" if fd is None else f"&{4 + descriptors.index(fd)}" for fd in command.stdio]
    # The shell enters its folder only after "go", or it would be beneath the mounts that are made until then.
    script = (
        "echo >&3 && read -r _ <&3 || exit; exec <{} >{} 2>{} 3>&- 4>&- 5>&- 6>&-; "
        'cd -P "$1" || exit 126; shift; unset OLDPWD; exec "$@"'
    ).format(*sources)
    steps = [Step(("--chdir", "/")), *(Step(("--setenv", *item)) for item in variables.items())]
    argv = ["/bin/sh", "-c", script, "sandbox", command.cwd, *command.argv]
    return Entrypoint(steps, argv, descriptors, False)


def traced_entrypoint(host_mounts: Mounts, folder: str) -> Entrypoint:
    """Always the supervisor, since neither bubblewrap nor a shell can install a seccomp filter with a listener."""
    from sandbox.backends.bubblewrap.trace import calls

    plain, path = _supervisor_entrypoint(host_mounts, folder), f"{folder}/trace-filter"
    steps = [*plain.steps, file_step(path, calls.program())]
    return Entrypoint(steps, [*plain.argv, path, str(calls.number("seccomp"))], [], True)


def python_steps(host_mounts: Mounts, folder: str) -> tuple[list[Step], str, str | None]:
    """Show our Python in `folder`, unless it is the system's. Also returns its path, and any LD_LIBRARY_PATH."""
    python, prefix = os.path.realpath(sys.executable), os.path.realpath(sys.base_prefix)
    over, guest = host_mounts.covering(prefix), f"{folder}/runtime"
    if (over and over.role == "system" and over.path != "/opt") or not Path(python).is_relative_to(prefix):
        return [], python, None
    binds = {python: "bin/python", **{f"{prefix}/{name}": name for name in ("lib", sys.platlibdir)}}
    steps = [Step(("--ro-bind", source, f"{guest}/{name}")) for source, name in binds.items()]
    return steps, f"{guest}/bin/python", f"{guest}/lib"


def _supervisor_entrypoint(host_mounts: Mounts, folder: str) -> Entrypoint:
    """The supervisor runs under the name `init`, so that `pkill -f python` in the sandbox does not match it."""
    runtime, python, libraries = python_steps(host_mounts, folder)
    steps = [Step(("--as-pid-1", "--chdir", "/")), *runtime]
    if libraries:
        steps.append(Step(("--setenv", "LD_LIBRARY_PATH", libraries)))
    steps.append(Step(("--symlink", python, f"{folder}/init")))
    steps.append(file_step(f"{folder}/supervisor", str(Path(__file__).with_name("supervisor.py"))))
    return Entrypoint(steps, [f"{folder}/init", "-ISB", "-Xutf8", f"{folder}/supervisor"], [], True)
