"""Translates a container's settings from Docker's API to Podman's own.

Podman serves Docker's `create` too, but not safely. It joins a mount's fields with commas, so that a file's name can
add options or replace the source. It also drops its warnings about limits.
"""

from collections.abc import Iterator, Mapping
from typing import Any

from sandbox.backends.base import DEFAULT_IMAGE_PATH
from sandbox.backends.limits.cgroups import CPU_PERIOD
from sandbox.util.errors import SandboxError
from sandbox.util.pathnames import within_any

API = "/v4.0.0/libpod"
OLDEST = (4, 3)
# Podman leaves out a mount of its own whose place is taken. It would make the first three writable, and the default
# mounts.conf of Fedora and RHEL puts the host's subscription keys into the last.
_COVERED = ("/run", "/tmp", "/var/tmp", "/run/secrets")
# What Docker always does, and Podman would take from containers.conf or do otherwise.
_FIXED = {
    "privileged": False,
    "pidns": {"nsmode": "private"},
    "utsns": {"nsmode": "private"},
    "cgroupns": {"nsmode": "private"},
    "userns": {"nsmode": "host"},
    "cgroups_mode": "enabled",
    "env_host": False,
    "httpproxy": False,
    "unsetenvall": True,
    "manage_password": False,
    "image_volume_mode": "anonymous",
    "systemd": "false",
    "sdnotifyMode": "ignore",
    "umask": "0022",
    "stop_timeout": 0,
    "selinux_opts": ["disable"],  # Otherwise the user's files would have to be relabelled.
}
_RENAMED = {
    "Name": "name",
    "Labels": "labels",
    "User": "user",
    "Entrypoint": "entrypoint",
    "Cmd": "command",
    "WorkingDir": "work_dir",
    "OpenStdin": "stdin",
    "Healthcheck": "healthconfig",
    "AutoRemove": "remove",
    "ReadonlyRootfs": "read_only_filesystem",
    "CapDrop": "cap_drop",
    "CapAdd": "cap_add",
    "Init": "init",
    "ShmSize": "shm_size",
    "Sysctls": "sysctl",
}
# Podman needs none of these. It gives the host the name that `ExtraHosts` would.
_IMPLIED = {"Image", "NetworkDisabled", "ExposedPorts", "ExtraHosts", "StdinOnce"}
_IMPLIED |= {"AttachStdin", "AttachStdout", "AttachStderr"}


def container_spec(settings: Mapping[str, Any], image: Mapping[str, Any]) -> dict[str, Any]:
    """`settings` are Docker's Config and HostConfig together, and `image` is the result of inspecting the image."""
    left = {key: value for key, value in settings.items() if key not in _IMPLIED}
    spec = _FIXED | {new: left.pop(old) for old, new in _RENAMED.items() if old in left}
    # Podman would fill in an image's variable that has no value from its own environment.
    variables = (item.split("=", 1) for item in image["Config"].get("Env") or () if "=" in item)
    is_read_only = bool(settings.get("ReadonlyRootfs", True))
    spec |= {
        "read_write_tmpfs": is_read_only,  # Otherwise /dev/shm would be read-only too.
        "image": image["Id"],
        "env": {"PATH": DEFAULT_IMAGE_PATH} | dict(variables),
        "netns": _namespace(left.pop("NetworkMode")),
        "ipcns": _namespace(left.pop("IpcMode")),
        "log_configuration": {"driver": left.pop("LogConfig")["Type"]},
        "mounts": list(mounts(left.pop("Mounts", []), left.pop("Tmpfs", {}), is_read_only)),
        "portmappings": [
            {
                "container_port": int(port.removesuffix("/tcp")),
                "host_ip": binding["HostIp"],
                "host_port": int(binding["HostPort"] or 0),
            }
            for port, [binding] in left.pop("PortBindings", {}).items()
        ],
    }
    options = dict(option.partition("=")[::2] for option in left.pop("SecurityOpt"))
    spec["no_new_privileges"] = options.pop("no-new-privileges", None) is not None
    spec["seccomp_profile_path"] = options.pop("seccomp", "")
    spec["r_limits"] = [
        {"type": each["Name"], "soft": each["Soft"], "hard": each["Hard"]} for each in left.pop("Ulimits", ())
    ] or None
    limits: dict[str, Any] = {}
    if "Memory" in left:
        limits["memory"] = {"limit": left.pop("Memory"), "swap": left.pop("MemorySwap")}
    if "PidsLimit" in left:
        limits["pids"] = {"limit": left.pop("PidsLimit")}
    if "NanoCpus" in left:
        limits["cpu"] = {"quota": left.pop("NanoCpus") * CPU_PERIOD // 10**9, "period": CPU_PERIOD}
    if left or options:  # Each may be a guard.
        raise SandboxError(f"Podman cannot be given these settings: {', '.join(left | options)}")
    return spec | {"resource_limits": limits or None}


def _namespace(mode: str) -> dict[str, str]:
    kind, _, container = mode.partition(":")
    return {"nsmode": kind, "value": container}


def mounts(
    binds: list[dict[str, Any]], tmpfs: dict[str, str], is_read_only: bool = True
) -> Iterator[dict[str, Any]]:
    for bind in binds:
        kind = "bind" if bind.get("BindOptions", {}).get("NonRecursive") else "rbind"
        options = [kind, "ro" if bind["ReadOnly"] else "rw", "rprivate"]
        yield {"type": "bind", "source": bind["Source"], "destination": bind["Target"], "options": options}
    bound = [bind["Target"] for bind in binds]
    covered = _COVERED if is_read_only else _COVERED[-1:]
    covers = {path: "ro,mode=755" for path in covered if not within_any(path, bound)}
    for path, text in (covers | tmpfs).items():
        # By default Podman fills a tmpfs with the files that it covers, which are the ones to hide.
        options = [*text.split(","), "nosuid", "nodev", "notmpcopyup"]
        yield {"type": "tmpfs", "source": "tmpfs", "destination": path, "options": options}
