"""Build the mount plan: allowed paths, then protected paths, then mounts that no config can override.

The plan is data, which each backend turns into its own mounts or rules. It is an allowlist: a host path
that no mount covers is out of the sandbox's reach. `_PlanBuilder.build` lists the steps in order.
"""

import os
import pwd
import sys
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from sandbox.filesystem import dotenv, git, gitconfig, globs
from sandbox.filesystem.mounts import Access, Mount, Mounts, Role
from sandbox.filesystem.protected import Inventory, bound_sockets, is_socket, protected_paths, take_inventory
from sandbox.filesystem.scan import Scanner
from sandbox.filesystem.system import system_mounts
from sandbox.filesystem.toolchains import toolchain_paths
from sandbox.policy.models import Filesystem
from sandbox.policy.taint import Taint
from sandbox.util import paths
from sandbox.util.errors import PolicyError
from sandbox.util.pathnames import Trace, ancestors, trace, within

_KERNEL_FOLDERS = ("/proc", "/dev", "/sys")


@dataclass(frozen=True)
class MountPlan:
    """What a sandbox sees of the host's files, and what the quarantine scan needs to know afterwards."""

    workspace: str
    home: str
    mounts: Mounts
    # One for each host folder that the sandbox can write.
    scanners: tuple[Scanner, ...]
    inventory: Inventory
    # Each built-in protected path with its reason, including paths that do not exist yet.
    protected_reasons: Mapping[str, str]
    # The paths that the user named with --write, which overrides their built-in protection.
    unprotected: tuple[str, ...]
    git_identity: Mapping[str, str]
    # Tells what this run or an earlier one could have written.
    taint: Taint
    # For the user, when the run ends.
    warnings: tuple[str, ...]

    @property
    def roots(self) -> list[str]:
        """The host folders that the sandbox can write."""
        return [scanner.root for scanner in self.scanners]

    @property
    def writable_paths(self) -> list[str]:
        """Those, and the single files that it can write."""
        mounts = (m for m in self.mounts if m.access == "write" and not m.source and not m.folder)
        return [*self.roots, *(mount.path for mount in mounts)]


def real_workspace(workspace: str | os.PathLike[str]) -> Path:
    """Resolve the workspace to the real path of an existing folder."""
    try:
        # Symlink attack: a run replaces `docs` with a link to ~/.ssh, and the next one starts in `docs`.
        real = Path(Taint().resolve(Path(workspace).expanduser()))
        real.stat()
    except (OSError, RuntimeError) as error:
        raise PolicyError(
            f"cannot use the workspace {workspace}: {getattr(error, 'strerror', error)}"
        ) from None
    if not real.is_dir():
        raise PolicyError(f"the workspace {workspace} is not a folder")
    return real


def build_mount_plan(policy: Filesystem, workspace: Path, environ: Mapping[str, str]) -> MountPlan:
    """Plan the mounts for the host as it is now. `workspace` must be a real path."""
    return _PlanBuilder(policy, str(workspace), environ).build()


class _PlanBuilder:
    def __init__(self, policy: Filesystem, workspace: str, environ: Mapping[str, str]) -> None:
        self.policy, self.workspace, self.environ = policy, workspace, environ
        self.home = trace(str(paths.home()))
        # This program's config and state: trust decisions, audit logs and keys.
        self.own_folders = [trace(str(folder)) for folder in paths.own_folders()]
        self.mounts = Mounts()
        self.write_grants = [self.resolve_grant("write", path) for path in policy.write]
        self.read_grants = [self.resolve_grant("read", path) for path in policy.read]
        # An attacker may have chosen anything under these, symlinks included, in an earlier run.
        self.taint = Taint([workspace, *(grant.real for grant in self.write_grants)])
        self.untrusted_roots = self.taint.current
        self.warnings: list[str] = []

    def build(self) -> MountPlan:
        """The order matters: a later mount replaces an earlier one at the same path."""
        self.check_workspace()

        self.add_defaults()
        self.add_grants()
        self.add_toolchains()

        writable = [m.path for m in self.mounts if m.access == "write" and m.folder and not m.source]
        scanners = tuple(map(Scanner, writable))
        # A read-only workspace is scanned too, for dotenv files and sockets.
        scanned = scanners if self.workspace in writable else (Scanner(self.workspace), *scanners)
        inventory = take_inventory(writable, [scanner.scan() for scanner in scanned])
        git_settings = gitconfig.user_settings(self.environ, self.home.real, self.workspace)
        protected_reasons = protected_paths(inventory, git_settings.get("core.hookspath"))

        self.add_protected_paths(protected_reasons)
        self.hide_dotenv_files(inventory)
        self.hide_unreadable_folders(inventory)
        self.add_sockets(inventory)
        self.add_user_restrictions()

        self.add_mandatory_mounts()
        self.add_anti_rename_mounts(inventory)
        return MountPlan(
            workspace=self.workspace,
            home=self.home.real,
            mounts=self.mounts,
            scanners=scanners,
            inventory=inventory,
            protected_reasons=protected_reasons,
            unprotected=tuple(grant.real for grant in self.write_grants),
            git_identity={k: git_settings[k] for k in ("user.name", "user.email") if k in git_settings},
            taint=self.taint,
            warnings=tuple(self.warnings),
        )

    # What can never be granted.

    def resolve_grant(self, option: str, typed: str) -> Trace:
        """Resolve the path that the user typed after `--option`."""
        grant = trace(os.path.join(self.workspace, os.path.expanduser(typed)))
        if not os.path.exists(grant.real):
            raise PolicyError(
                f"--{option} {typed}: {grant.real} does not exist; create it or correct the path"
            )
        if any(within(grant.real, own.real) for own in self.own_folders):
            raise PolicyError(f"--{option} {typed}: the sandbox's own config and records are never granted")
        if within(grant.real, "/proc") or grant.real == "/dev":
            raise PolicyError(f"--{option} {typed}: the sandbox has its own /proc and /dev")
        return grant

    def check_workspace(self) -> None:
        # $HOME may differ from the account's home, and keys may be in either.
        homes = [self.home.real]
        with suppress(KeyError):
            homes.append(os.path.realpath(pwd.getpwuid(os.getuid()).pw_dir))
        if any(within(home, self.workspace) for home in homes):
            raise PolicyError(
                f"the workspace cannot be {self.workspace}: that would open the whole home folder\n"
                "change to a project's folder, or name one with -C"
            )
        forbidden = ("/proc", "/sys", *(own.real for own in self.own_folders))
        if any(within(self.workspace, folder) for folder in forbidden):
            raise PolicyError(f"the workspace cannot be {self.workspace}, which no sandbox may see")
        if self.workspace in ("/dev", "/etc", "/usr"):
            raise PolicyError(f"the workspace cannot be the system folder {self.workspace}")

    # Allowed paths.

    def add_defaults(self) -> None:
        """The system's folders read-only, and private folders in place of /tmp and home."""
        for mount in system_mounts():
            self.mounts.add(mount)
        for path in ("/tmp", "/var/tmp"):
            self.mount(os.path.realpath(path), "scratch", "private", "private to this run")
        if self.policy.keep_home:
            kept_home = os.path.realpath(paths.make_private(paths.workspace_state(self.workspace) / "home"))
            self.mount(self.home.real, "write", "private", "this workspace's kept home", kept_home)
        elif self.home.real != "/":
            self.mount(self.home.real, "scratch", "private", "a fresh home, private to this run")
        self.add_symlinks(self.home, "private")

    def add_grants(self) -> None:
        """The workspace, its git folder if that lies outside it, and the --read and --write paths."""
        access: Access = "read" if self.policy.read_only else "write"
        if shared_git_dir := git.shared_dir(self.workspace):
            self.untrusted_roots.append(shared_git_dir)
        for grant in self.read_grants:
            self.add_grant(grant, "read")
        self.mount(self.workspace, access, "workspace", "the workspace")
        if shared_git_dir:
            self.mount(shared_git_dir, access, "workspace", "the git folder that this checkout belongs to")
        for grant in self.write_grants:
            self.add_grant(grant, "write")
        # git and editors save by renaming over a file, which fails on a mount point. So a file whose folder
        # is already writable gets no mount of its own.
        for grant in self.write_grants:
            if os.path.isfile(grant.real) and self.mounts.is_writable(os.path.dirname(grant.real)):
                self.mounts.remove(grant.real)

    def add_grant(self, grant: Trace, access: Access, role: Role = "grant") -> None:
        # Symlink attack: a run replaces `data` with a link to ~/.ssh, and the next one has `--read data`.
        for link, _ in grant.links:
            if any(within(link, root) and not within(grant.real, root) for root in self.untrusted_roots):
                raise PolicyError(
                    f"{link} is a symlink that a sandbox could have made, and it leads to {grant.real}\n"
                    "if you mean that path, grant it by that name"
                )
        for path in _top_level_paths() if grant.real == "/" else [grant.real]:
            self.mount(path, access, role, f"granted by --{'socket' if role == 'socket' else access}")
        # The grant shows the host's own entries, so the default mounts and symlinks under it are redundant.
        for inner in self.mounts.below(grant.real):
            is_default = inner.access == "link" or inner.role == "system"
            if is_default and self.mounts.is_visible(os.path.dirname(inner.path)):
                self.mounts.remove(inner.path)
        self.add_symlinks(grant, role)

    def add_toolchains(self) -> None:
        """The parts that the programs on PATH need, read-only, without the credentials beside them."""
        found = toolchain_paths(self.environ, self.home.real, self.taint, self.mounts)
        for path in sorted(found.shown | found.masked):
            if self.mounts.at(path) or any(within(path, folder) for folder in _KERNEL_FOLDERS):
                continue
            if path in found.shown:
                if not self.mounts.is_visible(path):
                    self.mount(path, "read", "toolchain", "a toolchain on PATH")
            elif (
                (above := self.mounts.above(path))
                and above.from_host
                and above.role in ("system", "toolchain")
            ):
                # conda stops at settings that it cannot read, but not at empty ones.
                access: Access = "blank" if above.role == "system" and os.path.isfile(path) else "hide"
                self.mount(path, access, "toolchain", "no toolchain needs it, and it may hold credentials")
        self.add_symlinks(Trace("", tuple(found.links.items())), "toolchain")
        self.warnings += found.warnings(self.mounts)

    # Protected and hidden paths.

    def add_protected_paths(self, protected_reasons: Mapping[str, str]) -> None:
        """Make read-only what the host would run, such as git hooks, unless the user made it writable by name."""
        for path, why in protected_reasons.items():
            if os.path.exists(path):
                real = os.path.realpath(path)
                # Skip a path that is itself a --write grant, the workspace or its git folder.
                if self.mounts.is_writable(real) and real not in self.untrusted_roots:
                    self.mount(real, "read", "protected", why)

    def hide_dotenv_files(self, inventory: Inventory) -> None:
        """An untracked dotenv file usually holds secrets, so it reads as empty unless it is granted by name."""
        granted = {grant.real for grant in (*self.read_grants, *self.write_grants)}
        for path in map(os.path.realpath, dotenv.untracked(self.workspace, inventory.dotenvs)):
            if self.mounts.is_visible(path) and path not in granted and self.is_untrusted(path):
                self.mount(path, "blank", "hidden", "an untracked dotenv file")

    def hide_unreadable_folders(self, inventory: Inventory) -> None:
        """The sandbox could chmod such a folder open, and then write the protected paths that the scan missed."""
        for path in inventory.unreadable:
            if path == self.workspace:
                raise PolicyError(f"cannot list the workspace {path}: permission denied")
            self.restrict(path, "hide", "hidden", "it cannot be searched for protected files")

    def add_sockets(self, inventory: Inventory) -> None:
        """Hide the host's unix sockets, except those of --socket. A read-only mount does not stop connect()."""
        for path in {*inventory.sockets, *bound_sockets()}:
            if self.mounts.is_visible(path):
                self.mount(path, "hide", "socket", "a socket of the host")
        for typed in self.policy.sockets:
            grant = self.resolve_grant("socket", typed)
            if not is_socket(grant.real):
                raise PolicyError(f"--socket {typed}: {grant.real} is not a unix socket")
            self.add_grant(grant, "read", "socket")

    def add_user_restrictions(self) -> None:
        """The `protect` and `hide` globs, which override every grant."""
        for pattern in self.policy.protect:
            for path in globs.expand(pattern, self.workspace):
                self.restrict(os.path.realpath(path), "read", "protected", f"protected by {pattern}")
        for pattern in self.policy.hide:
            for path in map(os.path.realpath, globs.expand(pattern, self.workspace)):
                if path == self.workspace:
                    raise PolicyError(f"--hide {pattern} would hide the workspace itself")
                self.restrict(path, "hide", "hidden", f"hidden by --hide {pattern}")

    # Mounts that no config can override.

    def add_mandatory_mounts(self) -> None:
        """Keep a sandbox from this program's config, logs and code, with which it could control the next run."""
        for own in self.own_folders:
            # A symlink cannot be a mount point, so only a read-only parent keeps it from being replaced.
            for link, _ in own.links:
                if self.mounts.is_writable(link):
                    parent = os.path.dirname(link)
                    self.restrict(parent, "read", "mandatory", "it holds a link to our own files")
            if self.mounts.is_visible(own.real):
                # A missing folder is created so that it can be hidden. Otherwise the sandbox could create
                # it, or read it once the host has.
                with suppress(PermissionError):
                    paths.make_private(Path(own.real))
                    self.restrict(own.real, "hide", "mandatory", "the sandbox's own config and records")
        for path in _installation_paths():
            if self.mounts.is_writable(path) and os.path.exists(path):
                if path == self.workspace:
                    raise PolicyError(
                        f"the workspace {path} is this program's own installation; add --read-only"
                    )
                self.restrict(path, "read", "mandatory", "the sandbox's own installation")

    def add_anti_rename_mounts(self, inventory: Inventory) -> None:
        """Make a mount point, which cannot be renamed, of each git folder and each writable folder above a mount.

        Otherwise `mv .git old` would carry the read-only hooks away and free their path for new ones.
        """
        mount_points = [mount.path for mount in self.mounts if mount.access != "link"]
        git_dirs = [path for path in inventory.git_dirs if not os.path.islink(path)]
        parents = [parent for path in (*mount_points, *git_dirs) for parent in ancestors(path)]
        for path in {*git_dirs, *parents}:
            if not self.mounts.at(path) and self.mounts.is_writable(path):
                self.mount(path, "write", "anti-rename", "it holds a protected path, so it cannot be renamed")

    # Shared by the steps.

    def is_untrusted(self, path: str) -> bool:
        return any(within(path, root) for root in self.untrusted_roots)

    def mount(self, path: str, access: Access, role: Role, why: str, source: str | None = None) -> None:
        is_folder = access == "scratch" or os.path.isdir(source or path)
        self.mounts.add(Mount(path, access, role, why, source, is_folder))

    def add_symlinks(self, resolved: Trace, role: Role) -> None:
        """Recreate the symlinks on the way to a path, so that its usual name works in the sandbox."""
        for link, target in resolved.links:
            if not self.mounts.is_visible(link) and not self.mounts.below(link):
                self.mounts.add(Mount(link, "link", role, "as on the host", target, False))

    def restrict(self, path: str, access: Access, role: Role, why: str) -> None:
        """Hide `path` or make it read-only, with every grant below it. This never adds access.

        Hiding a folder above the workspace leaves the workspace visible.
        """
        hiding = access == "hide"
        keeps_workspace = hiding and within(self.workspace, path)
        # `--review` makes mounts with the role "protected" writable, since it holds their changes. So those
        # get the new role here too, although they are already read-only, and then stay read-only.
        for inner in self.mounts.below(path):
            if keeps_workspace and within(inner.path, self.workspace):
                continue
            if hiding and inner.role != "private":
                self.mounts.remove(inner.path)
            elif (inner.access == "write" and not inner.source) or inner.role == "protected":
                self.mount(inner.path, "read", role, why)
        covering = self.mounts.covering(path)
        is_protected = covering is not None and covering.role == "protected"
        if self.mounts.is_writable(path) or is_protected or (hiding and self.mounts.is_visible(path)):
            if hiding and path == self.home.real:
                # Programs need a home that they can write.
                self.mount(path, "scratch", "private", why)
            else:
                self.mount(path, access, role, why)


def _top_level_paths() -> list[str]:
    """What a grant of `/` covers. The sandbox keeps its own /proc, /dev, /sys and /tmp."""
    entries = (f"/{name}" for name in os.listdir("/"))
    return [path for path in entries if path not in (*_KERNEL_FOLDERS, "/tmp") and not os.path.islink(path)]


def _installation_paths() -> Iterable[str]:
    """What the next run will execute or obey on the host: Python, this program and the system policy."""
    root = Path(__file__).resolve().parents[2]
    names = ["sandbox", paths.PROXY_PACKAGE, paths.AGENT_PACKAGE]
    # A source checkout is started by its scripts, and keeps the packages under their folder names.
    if (root / "pyproject.toml").exists():
        names += ["proxy", "agent", "images", "scripts", "bin", "pyproject.toml", "constraints.txt", ".tools"]
    own_code = [f"{root}/{name}" for name in names]
    return set(
        map(os.path.realpath, (sys.prefix, sys.base_prefix, str(paths.SYSTEM_POLICY.parent), *own_code))
    )
