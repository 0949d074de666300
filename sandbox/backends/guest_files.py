"""The files and variables that every backend gives a sandbox."""

import grp
import os
import pwd
import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from sandbox.backends.base import SandboxSpec
from sandbox.egress.guest_env import GuestEnv
from sandbox.filesystem import environment, git, gitconfig
from sandbox.filesystem.plan import MountPlan
from sandbox.util import paths

FOLDER = "/.sandbox"  # Where our files are, if the backend has a root of its own.


def variables(spec: SandboxSpec, inside: GuestEnv, folder: str, *, host_tools: bool = True) -> dict[str, str]:
    """Stand-ins for secrets come last, so that no `keep` lets a real value in beside them."""
    chosen = environment.chosen_variables(spec.policy.env, spec.environ)
    ours = {name: value for name, value in inside.variables.items() if name in spec.policy.secrets}
    if java := [
        each["JAVA_TOOL_OPTIONS"] for each in (inside.variables, chosen) if "JAVA_TOOL_OPTIONS" in each
    ]:
        ours["JAVA_TOOL_OPTIONS"] = " ".join(java)
    return {
        **(environment.tool_variables(spec.environ) if host_tools else {}),
        **environment.default_variables(spec.environ, spec.mount_plan.home),
        "GIT_CONFIG_SYSTEM": f"{folder}/gitconfig",
        "SANDBOX_RUN": spec.run,
        **{name: value for name, value in chosen.items() if name not in inside.variables},
        **inside.variables,
        **spec.policy.env.set,
        **ours,
    }


def git_files(mount_plan: MountPlan, folder: str) -> dict[str, bytes]:
    """The user's name and email, and an ignore list so that `git add -A` passes over hidden dotenv files."""
    entries = [*mount_plan.git_identity.items(), ("safe.directory", "*")]
    ignored = ""
    for path in (mount.path for mount in mount_plan.mounts if mount.access == "blank"):
        name = os.path.relpath(path, git.enclosing_checkout(os.path.dirname(path)) or mount_plan.workspace)
        ignored += "/" + re.sub(r"([\\*?\[ ])", r"\\\1", name).replace("\n", "?") + "\n"
    if ignored:
        entries.append(("core.excludesFile", f"{folder}/gitignore"))
    files = {"gitconfig": gitconfig.render(entries), "gitignore": ignored}
    return {name: os.fsencode(text) for name, text in files.items() if text}


def etc_files(mount_plan: MountPlan, inside: GuestEnv, uid: int, gid: int) -> dict[str, bytes]:
    """An /etc that knows of one user and of our resolver."""
    user, group = "user", "user"
    with suppress(KeyError):
        user = pwd.getpwuid(uid).pw_name
    with suppress(KeyError):
        group = grp.getgrgid(gid).gr_name
    home = re.sub("[:\n]", "_", mount_plan.home)
    files = {
        "passwd": f"{user}:x:{uid}:{gid}::{home}:/bin/sh\nnobody:x:65534:65534::/:/bin/false\n",
        "group": f"{group}:x:{gid}:\nnogroup:x:65534:\n",
        "nsswitch.conf": "passwd: files\ngroup: files\nhosts: files dns\n",
        "hosts": inside.hosts,
        "resolv.conf": inside.resolv_conf,
    }
    return {name: os.fsencode(text) for name, text in files.items()}


def run_folder(run: str) -> Path:
    """Where these files lie on the host, for a backend that cannot be handed them."""
    return paths.state() / "live" / run


def write_files(folder: str, files: Mapping[str, bytes]) -> None:
    paths.make_private(Path(folder)).chmod(0o755)  # The folders above it keep others out.
    for name, content in files.items():
        Path(folder, name).write_bytes(content)
        Path(folder, name).chmod(0o444)
