"""The generated files (/etc, git config) and the environment variables that a sandbox is given."""

import grp
import os
import pwd
import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from sandbox.backends.base import SandboxSpec
from sandbox.egress.guest_env import GuestEnv
from sandbox.filesystem import environment
from sandbox.filesystem.plan import MountPlan
from sandbox.util import paths

GUEST_FOLDER = "/.sandbox"  # Holds the generated files, on a backend with its own root filesystem.
# Where programs that ignore SSL_CERT_FILE look for CA certificates.
CA_BUNDLE_PATHS = (
    "/etc/ssl/certs/ca-certificates.crt",
    "/etc/ssl/cert.pem",
    "/etc/pki/tls/certs/ca-bundle.crt",
)


def variables(
    spec: SandboxSpec, guest_env: GuestEnv, folder: str, *, host_tools: bool = True
) -> dict[str, str]:
    """A command's environment. Placeholders come last, so that no `keep` or `set` lets a real secret in."""
    requested = environment.requested_variables(spec.policy.env, spec.environ)
    overrides = {name: value for name, value in guest_env.variables.items() if name in spec.policy.secrets}
    if java := [
        env["JAVA_TOOL_OPTIONS"] for env in (guest_env.variables, requested) if "JAVA_TOOL_OPTIONS" in env
    ]:
        overrides["JAVA_TOOL_OPTIONS"] = " ".join(java)
    return {
        **(environment.tool_variables(spec.environ) if host_tools else {}),
        **spec.mount_plan.user_settings(host_tools=host_tools).variables,
        **environment.default_variables(spec.environ, spec.mount_plan.home, spec.policy),
        **spec.mount_plan.guest_git.variables(folder, host_tools=host_tools),
        "SANDBOX_RUN": spec.run,
        **{name: value for name, value in requested.items() if name not in guest_env.variables},
        **guest_env.variables,
        **spec.policy.env.set,
        **overrides,
    }


def git_files(mount_plan: MountPlan, folder: str, *, host_tools: bool = True) -> dict[str, bytes]:
    """Git's config, which is named `gitconfig`, and the files that it names."""
    return mount_plan.guest_git.files(folder, host_tools=host_tools)


def etc_files(
    mount_plan: MountPlan, guest_env: GuestEnv, uid: int, gid: int, *, host_tools: bool = False
) -> dict[str, bytes]:
    """Files for /etc that name only the sandbox's user, `nobody` and the proxy's DNS resolver."""
    user, group, shell = "user", "user", "/bin/sh"
    with suppress(KeyError):
        user = (account := pwd.getpwuid(uid)).pw_name
        # Codex runs its commands in this shell, whatever $SHELL says.
        if host_tools and re.fullmatch(r"(/usr)?/bin/(ba|z)sh", account.pw_shell):
            shell = account.pw_shell
    with suppress(KeyError):
        group = grp.getgrgid(gid).gr_name
    home = re.sub("[:\n]", "_", mount_plan.home)
    files = {
        "passwd": f"{user}:x:{uid}:{gid}::{home}:{shell}\nnobody:x:65534:65534::/:/bin/false\n",
        "group": f"{group}:x:{gid}:\nnogroup:x:65534:\n",
        "nsswitch.conf": "passwd: files\ngroup: files\nhosts: files dns\n",
        "hosts": guest_env.hosts,
        "resolv.conf": guest_env.resolv_conf,
    }
    return {name: os.fsencode(text) for name, text in files.items()}


def run_folder(run: str) -> Path:
    """The host folder for the generated files, on a backend that cannot take them by descriptor."""
    return paths.state() / "live" / run


def write_files(folder: str, files: Mapping[str, bytes]) -> None:
    paths.make_private(Path(folder)).chmod(0o755)  # Its parents are private, which keeps other users out.
    for name, content in files.items():
        Path(folder, name).write_bytes(content)
        Path(folder, name).chmod(0o444)
