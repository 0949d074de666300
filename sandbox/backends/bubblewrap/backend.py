"""The bubblewrap backend: finds `bwrap`, and plans its namespaces, mounts and generated files."""

import os
from collections.abc import Mapping
from functools import cached_property

from sandbox.backends import accounts, guest_files, masks
from sandbox.backends.base import Backend, Capabilities, SandboxSpec
from sandbox.backends.bubblewrap import late_mounts
from sandbox.backends.bubblewrap.args import Step, copy_steps, file_step, read_only_steps, root_steps
from sandbox.backends.bubblewrap.config_copies import ConfigCopies
from sandbox.backends.bubblewrap.layers import PrivateLayers
from sandbox.backends.bubblewrap.plan import BubblewrapPlan
from sandbox.backends.bubblewrap.root import HostRoot, check_workspace_place
from sandbox.backends.guest_files import GUEST_FOLDER
from sandbox.filesystem.mounts import Mount
from sandbox.filesystem.plan import MountPlan
from sandbox.filesystem.programs import find_program, passed_over
from sandbox.policy.models import Policy
from sandbox.util.errors import PolicyError, UnavailableError

_ISOLATION = (
    Step(("--unshare-user", "--unshare-pid", "--unshare-ipc", "--unshare-uts", "--unshare-cgroup-try")),
    Step(("--unshare-net",), "only loopback, where the proxy listens"),
    Step(("--cap-drop", "ALL")),
    # Leaving the launcher's session gives up its controlling terminal, which prevents TIOCSTI injection.
    Step(("--new-session", "--die-with-parent")),
)


class Bubblewrap(Backend):
    name = "bubblewrap"
    capabilities = Capabilities(
        host_tools=True,
        layers=True,
        mounts=True,
        own_network=True,
        limits=True,
        quick_spawn=True,
        trace=True,
        images=True,
    )

    def __init__(self, mount_plan: MountPlan, environ: Mapping[str, str]) -> None:
        program = find_program("bwrap", mount_plan.taint, environ)
        if not program:
            raise UnavailableError(
                "bubblewrap is not installed (outside the folders that a sandbox can write)\n"
                "install it: sudo apt install bubblewrap, or the same with dnf, pacman or zypper"
                + passed_over("bwrap", environ)
            )
        self.program = program

    @classmethod
    def check(cls, policy: Policy) -> None:
        super().check(policy)
        if policy.filesystem.writable_root and not policy.image:
            raise PolicyError(
                "--writable-root needs an image, since the host's programs stay read-only: add --image"
            )

    @cached_property
    def overlays(self) -> bool:  # type: ignore[override]
        # Searching the binary for the option is quicker than running it.
        with open(self.program, "rb") as file:
            return b"--overlay-src" in file.read()

    def plan(self, spec: SandboxSpec) -> BubblewrapPlan:
        host_mounts, host_tools, user = spec.mount_plan.mounts, not spec.policy.image, spec.policy.user
        for_entrypoint: list[Mount] = []
        if not host_tools:
            from sandbox.backends.bubblewrap.image_root import ImageRoot, without_host_programs

            spec, for_entrypoint = without_host_programs(spec)
        check_workspace_place(spec)
        mount_plan, mounts = spec.mount_plan, spec.mount_plan.mounts
        guest_env = spec.proxy.guest_env(GUEST_FOLDER)
        own_files = guest_env.files | guest_files.git_files(mount_plan, GUEST_FOLDER, host_tools=host_tools)
        ids = accounts.on_host(user) if user and host_tools else (os.getuid(), os.getgid())
        etc = guest_files.etc_files(mount_plan, guest_env, *ids, host_tools=host_tools)
        generated = {f"/etc/{name}": data for name, data in etc.items()}
        generated["/etc/gitconfig"] = own_files["gitconfig"]
        if bundle := guest_env.files.get(os.path.basename(guest_env.variables.get("SSL_CERT_FILE", ""))):
            generated |= dict.fromkeys(filter(os.path.exists, guest_files.CA_BUNDLE_PATHS), bundle)
        copies = mount_plan.user_settings(host_tools=host_tools).copies
        late = late_mounts.select(mounts, copies)
        early = [*for_entrypoint, *(mount for mount in mounts if mount.path not in late)]
        steps = (
            *_ISOLATION,
            *root_steps(spec, early, generated),
            *copy_steps(mounts, copies),
            Step(("--dir", late_mounts.PINS)),
            *PrivateLayers(spec).steps(),
            *ConfigCopies(spec).steps(late),
            *(file_step(f"{GUEST_FOLDER}/{name}", content) for name, content in own_files.items()),
            *(
                file_step(f"{GUEST_FOLDER}/{name}", b"", "to hide files with", mode)
                for name, mode in masks.MODES.items()
            ),
        )
        variables = guest_files.variables(spec, guest_env, GUEST_FOLDER, host_tools=host_tools)
        root = HostRoot(spec) if host_tools else ImageRoot(spec, etc, bundle, copies)
        last_steps = tuple(read_only_steps(early))
        return BubblewrapPlan(self.program, spec, steps, last_steps, late, variables, root, host_mounts)

    def fetch(self, policy: Policy, mount_plan: MountPlan, environ: Mapping[str, str]) -> str | None:
        from sandbox.backends.bubblewrap.image_root import fetch_image

        return fetch_image(policy, mount_plan, environ)

    @classmethod
    def copy_root(cls, source: str, target: str, live_run: str | None) -> None:
        from sandbox.backends.bubblewrap.kept_layers import KeptLayers

        KeptLayers(source).copy_to(target, is_live=bool(live_run))

    @classmethod
    def remove_root(cls, folder: str) -> None:
        from sandbox.backends.bubblewrap.kept_layers import KeptLayers

        KeptLayers(folder).remove()
