"""Turns bubblewrap's error output into an error that names the cause and has a hint."""

import os
import re
from contextlib import suppress
from pathlib import Path

from sandbox.backends.base import OverlayError
from sandbox.util import regex
from sandbox.util.errors import SandboxError, UnavailableError

_NAMESPACE_FAILURE = regex.lazy(
    r"namespace|uid map|gid map|setgroups|loopback: Failed|make / slave|pivot_root|mount tmpfs"
)


def diagnose(stderr: str, program: str, sysctl_root: Path = Path("/proc/sys")) -> SandboxError:
    def sysctl(name: str) -> str:
        with suppress(OSError):
            return (sysctl_root / name).read_text().strip()
        return ""

    message = stderr or "bwrap ended without a word"
    if "Unknown option" in message:
        return UnavailableError(f"{program} is too old: version 0.5 or later is needed ({message})")
    if re.search(r"overlay mount|mount overlay|Overlay", message):
        return OverlayError(f"cannot mount an overlay ({message})")
    if "mount proc" in message:
        hint = (
            "a new /proc is refused, as in a container that masks parts of its own\n"
            "start the container with --security-opt systempaths=unconfined"
        )
    elif not _NAMESPACE_FAILURE.search(message):
        return SandboxError(f"the sandbox could not be set up: {message}")
    elif "SANDBOX_RUN" in os.environ:
        hint = "this is already inside a sandbox, where no other can be made"
    elif sysctl("kernel/apparmor_restrict_unprivileged_userns") == "1":
        hint = (
            "AppArmor bars user namespaces to programs with no profile; to give bubblewrap one:\n"
            f"echo 'profile bwrap {program} flags=(unconfined) {{ userns, }}' | sudo tee /etc/apparmor.d/bwrap\n"
            "sudo apparmor_parser -r /etc/apparmor.d/bwrap"
        )
    elif sysctl("kernel/unprivileged_userns_clone") == "0":
        hint = (
            "user namespaces are switched off; to allow them: sudo sysctl kernel.unprivileged_userns_clone=1"
        )
    elif sysctl("user/max_user_namespaces") == "0" or "ENOSPC" in message:
        hint = "no more namespaces are allowed; to raise that: sudo sysctl user.max_user_namespaces=15000"
    elif os.path.exists("/.dockerenv") or os.path.exists("/run/.containerenv"):
        hint = (
            "this container bars namespaces; start it with --security-opt seccomp=unconfined\n"
            "--security-opt apparmor=unconfined --security-opt systempaths=unconfined"
        )
    else:
        hint = "user namespaces are barred here, by a security module, a seccomp filter or a chroot"
    return UnavailableError(f"{hint}\n({message})")
