"""The first thing to run inside. It says "ready" on descriptor 3 and starts nothing until it is told to.

bubblewrap's own `--block-fd` takes end-of-file for "go", so a command would outlive a launcher that died early.
"""

import os
import re
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from sandbox.backends.base import ExecSpec
from sandbox.backends.bubblewrap.args import Step, file_step
from sandbox.backends.guest_files import FOLDER
from sandbox.filesystem.plan import MountPlan

# A shell drops a variable with an odd name. Others would have it load the workspace's code before "go",
# or are the shell's own.
_UNFIT_FOR_SHELL = re.compile(
    r"LD_|GCONV_|GLIBC_|BASH|(?:SHELLOPTS|ENV|IFS|PS\d|OPTIND|PPID|E?UID|RANDOM|LINENO|LOCPATH)$|\d|.*\W",
    re.A | re.S,
)
_LONGEST_COMMAND = 1000  # Words. They count against bubblewrap's limit on arguments.


@dataclass(frozen=True)
class Entrypoint:
    steps: list[Step]
    argv: list[str]
    descriptors: list[int]  # From 4 upwards.
    supervised: bool


def choose(job: ExecSpec | None, variables: Mapping[str, str], mount_plan: MountPlan) -> Entrypoint:
    """One plain command needs only a shell, which starts much sooner than the supervisor."""
    if (
        job is None
        or job.terminal is not None
        or len(job.argv) > _LONGEST_COMMAND
        or job.argv[0].startswith("-")
    ):
        return _supervisor(mount_plan)
    variables = {**variables, **job.env}
    if any(map(_UNFIT_FOR_SHELL.match, variables)):
        return _supervisor(mount_plan)
    descriptors = list(dict.fromkeys(each for each in job.stdio if each is not None))
    sources = ["/dev/null" if each is None else f"&{4 + descriptors.index(each)}" for each in job.stdio]
    script = 'echo >&3 && read -r _ <&3 && exec "$@" <{} >{} 2>{} 3>&- 4>&- 5>&- 6>&-'.format(*sources)
    steps = [Step(("--chdir", job.cwd)), *(Step(("--setenv", *item)) for item in variables.items())]
    return Entrypoint(steps, ["/bin/sh", "-c", script, "sandbox", *job.argv], descriptors, False)


def _supervisor(mount_plan: MountPlan) -> Entrypoint:
    """It goes by another name than Python's, so that `pkill -f python` inside spares it."""
    python, prefix = os.path.realpath(sys.executable), os.path.realpath(sys.base_prefix)
    steps = [Step(("--as-pid-1", "--chdir", "/"))]
    over = mount_plan.mounts.over(prefix)
    if not (over and over.role == "system" and over.path != "/opt") and Path(python).is_relative_to(prefix):
        inner = f"{FOLDER}/runtime"
        steps.append(
            Step(("--ro-bind", python, f"{inner}/bin/python", "--ro-bind", f"{prefix}/lib", f"{inner}/lib"))
        )
        if sys.platlibdir != "lib":
            steps.append(Step(("--ro-bind", f"{prefix}/{sys.platlibdir}", f"{inner}/{sys.platlibdir}")))
        steps.append(Step(("--setenv", "LD_LIBRARY_PATH", f"{inner}/lib")))
        python = f"{inner}/bin/python"
    steps.append(Step(("--symlink", python, f"{FOLDER}/init")))
    steps.append(file_step(f"{FOLDER}/supervisor", str(Path(__file__).with_name("supervisor.py"))))
    return Entrypoint(steps, [f"{FOLDER}/init", "-ISB", "-Xutf8", f"{FOLDER}/supervisor"], [], True)
