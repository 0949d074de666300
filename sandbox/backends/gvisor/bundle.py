"""What runsc is given: its flags, its OCI config, and a root of its own with the host's Python and our code."""

import json
import marshal
import os
import resource
from collections.abc import Iterator
from functools import cache
from importlib.util import find_spec
from typing import Any, TypedDict

from sandbox.backends.bubblewrap.args import Step, file_step
from sandbox.backends.bubblewrap.entrypoint import python_steps
from sandbox.backends.idmap import CAPABILITIES
from sandbox.filesystem.mounts import Mounts

FOLDER = "/dev/.gvisor"  # /dev moves into an image with all that it holds, and gVisor shows its own.
TREE = "/tree"  # The sandbox's files, in the roots of runsc and of gVisor's first process.
_GUEST = f"{FOLDER}/guest"
_SYSTEM_PATHS = ("/usr", "/lib", "/lib64", "/nix/store", "/gnu/store", "/etc/ld.so.cache")
_SHARED = ("gvisor.privileges", "gvisor.relay")
_MODULES = {
    "bridge": (*_SHARED, "gvisor.bridge"),
    "init": (
        *_SHARED,
        "gvisor.forwarder",
        "gvisor.terminal",
        "gvisor.output",
        "bubblewrap.supervisor",
        "gvisor.init",
    ),
}
# Each module's code comes compiled, in one file, since a lookup in gVisor is slow.
_LOADER = """import marshal, sys
with open(sys.argv.pop(), "rb") as file: settings, modules = marshal.loads(file.read())
for name, code in modules:
    parent, _, last = name.rpartition(".")
    module = sys.modules[name] = type(sys)(name)
    setattr(sys.modules.setdefault(parent, type(sys)(parent)), last, module)
    exec(marshal.loads(code), vars(module))
module.main(settings)"""
_SET_UP_CAPABILITIES = ("SYS_ADMIN", "SYS_CHROOT", "NET_ADMIN", "MKNOD", "SETPCAP", "SETFCAP")
_MANY_FILES = 65536  # The forwarder needs two for each connection.


class Settings(TypedDict):
    argv: list[str]
    folder: str
    tree: str
    resolver: str
    ids: tuple[int, int]
    has_others: bool  # Otherwise runsc sees the only user as root.
    capabilities: int  # The supervisor's, as a mask.
    filter: bytes
    shared_memory: int
    is_single: bool  # The sandbox runs one command, with no terminal.


def flags(*, has_sockets: bool) -> list[Step]:
    return [
        Step(("--network=none",), "gVisor's own stack, with only loopback"),
        # The kernel refuses to rename or remove a mount point only for a process in the same mount namespace.
        Step(("--directfs=false",), "only the gofer touches files, so the host's mounts bind every access"),
        Step(("--overlay2=none", "--file-access-mounts=shared"), "both sides see each other's changes"),
        Step((f"--host-uds={'open' if has_sockets else 'none'}",)),
        Step(("--rootless", "--ignore-cgroups", "--root=/state")),
        Step(("--app-huge-pages=true",), "the default; a runsc that is too old refuses the flag"),
    ]


def command(options: list[Step]) -> list[str]:
    words = (word for step in options for word in step.args)
    return ["/runsc", *words, "run", "--bundle=/", "--pass-fd=3:3", "--pass-fd=4:4", "sandbox"]


def build(runsc: str, host_mounts: Mounts, settings: Settings, pids: int) -> tuple[list[Step], list[str]]:
    """The steps that make runsc's root, and the command line of the bridge."""
    runtime, python, libraries = python_steps(host_mounts, _GUEST)
    variables = [f"LD_LIBRARY_PATH={libraries.removeprefix(_GUEST)}"] if libraries else []
    config = _config(variables, [*CAPABILITIES, *_SET_UP_CAPABILITIES], pids)
    folders = ("/proc", "/tmp", TREE, *(f"/guest{path}" for path in (TREE, "/proc", "/sys", "/dev")))
    values: Any = settings
    steps = [
        Step(("--tmpfs", FOLDER, *(word for path in folders for word in ("--dir", FOLDER + path)))),
        Step(("--ro-bind", runsc, f"{FOLDER}/runsc", "--dev-bind", "/dev/null", f"{FOLDER}/dev/null")),
        file_step(f"{FOLDER}/config.json", json.dumps(config).encode()),
        *_system_steps(),
        *runtime,
        Step(("--symlink", python.removeprefix(_GUEST), f"{_GUEST}/init")),
        file_step(f"{_GUEST}/load", _LOADER.encode()),
        *(
            file_step(f"{_GUEST}/{name}.code", marshal.dumps((values, list(map(_compiled, modules)))))
            for name, modules in _MODULES.items()
        ),
    ]
    return steps, _python_command(python, _GUEST, "bridge")


def _system_steps() -> Iterator[Step]:
    """What Python may load, whatever the policy shows. No command can reach this root."""
    for path in filter(os.path.exists, _SYSTEM_PATHS):
        is_link = os.path.islink(path) and os.path.isdir(path)
        yield Step(
            ("--symlink", os.readlink(path), _GUEST + path) if is_link else ("--ro-bind", path, _GUEST + path)
        )


@cache
def _compiled(module: str) -> tuple[str, bytes]:
    name = f"sandbox.backends.{module}"
    return name, marshal.dumps(find_spec(name).loader.get_code(name))  # type: ignore[union-attr]


def _python_command(python: str, folder: str, name: str) -> list[str]:
    return [python, "-ISB", "-Xutf8", f"{folder}/load", f"{folder}/{name}.code"]


def _config(variables: list[str], capabilities: list[str], pids: int) -> object:
    files, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    names = [f"CAP_{name}" for name in capabilities]
    return {
        "ociVersion": "1.0.0",
        "hostname": os.uname().nodename,
        "root": {"path": "/guest", "readonly": True},
        "mounts": [
            {"destination": TREE, "source": TREE, "type": "bind", "options": ["rbind"]},
        ],
        "process": {
            "args": _python_command("/init", "", "init"),
            "cwd": "/",
            "env": [*variables, "HOME=/", "LC_ALL=C"],
            "user": {"uid": 0, "gid": 0, "umask": _umask()},
            "capabilities": dict.fromkeys(("bounding", "effective", "permitted"), names),
            "rlimits": [
                {"type": "RLIMIT_NPROC", "soft": pids, "hard": pids},
                {
                    "type": "RLIMIT_NOFILE",
                    "soft": max(files, min(most_files, _MANY_FILES)),
                    "hard": most_files,
                },
            ],
        },
        "linux": {"namespaces": [{"type": kind} for kind in ("pid", "ipc", "uts", "mount")]},
    }


def _umask() -> int:
    with open("/proc/self/status", "rb") as status:
        return int(status.read().partition(b"Umask:")[2].split()[0], 8)
