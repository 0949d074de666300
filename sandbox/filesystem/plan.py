"""Build the mount plan: allowed paths, then protected paths, then mounts that no config can override.

The plan is data, which each backend turns into its own mounts or rules. It is an allowlist: a host path
that no mount covers is out of the sandbox's reach. `_PlanBuilder.build` lists the steps in order.
"""

import os
import shlex
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Literal, NamedTuple

from sandbox.filesystem import (
    caches,
    dotenv,
    git,
    git_copies,
    globs,
    grants,
    guest_paths,
    hardlinks,
    installation,
    package_managers,
    repo_config,
    scratch,
    tool_settings,
    user_git,
)
from sandbox.filesystem.bounds import Bounds
from sandbox.filesystem.kept_home import KeptHome
from sandbox.filesystem.mounts import (
    CAPTURE_REASON,
    WORKTREE_MARKER,
    Access,
    Mount,
    Mounts,
    Role,
    check_count,
)
from sandbox.filesystem.protected import Inventory, bound_sockets, protected_paths, take_inventory
from sandbox.filesystem.scan import Scanner
from sandbox.filesystem.system import system_mounts
from sandbox.filesystem.toolchains import toolchain_paths
from sandbox.filesystem.user_settings import SettingsSource, UserSettings
from sandbox.policy.models import Filesystem, Policy
from sandbox.policy.taint import Taint, link_guards, planted_link_error
from sandbox.util import paths
from sandbox.util.errors import PolicyError
from sandbox.util.pathnames import Trace, ancestors, folders_above, moved, tracer, within, within_any

_KERNEL_FOLDERS = ("/proc", "/dev", "/sys")


class MountPlan(NamedTuple):
    """What a sandbox sees of the host's files, and what the quarantine scan needs to know afterwards."""

    workspace: str
    home: str
    kept_home: KeptHome | None  # Without one, the home is fresh.
    mounts: Mounts
    # One for each host folder that the sandbox can write.
    scanners: tuple[Scanner, ...]
    inventory: Inventory
    # Each built-in protected path with its reason, including paths that do not exist yet.
    protected_reasons: Mapping[str, str]
    # The user's `protect` globs. A mount covers only the matches that exist.
    protect_globs: tuple[str, ...]
    # Resolves a path as it was when the plan was made.
    trace: Callable[[str], Trace]
    # The paths that the user named with --write, which overrides their built-in protection.
    unprotected: tuple[str, ...]
    # The symlinks in writable folders that a guard depends on, with their targets.
    guard_links: Mapping[str, str]
    # The configs of which a backend may give the run a private copy.
    git_configs: tuple[str, ...]
    guest_git: user_git.GuestGit
    settings_source: SettingsSource
    # The user's settings that hold with any programs, and those that describe the host's own.
    settings: UserSettings
    tool_settings: UserSettings
    # Tells what this run or an earlier one could have written.
    taint: Taint
    # For the user, when the run ends.
    warnings: tuple[str, ...]
    # The toolchains that the system policy does not permit.
    left_out: tuple[str, ...]
    # Whether an overlay holds the workspace's changes for review.
    has_overlay: bool = False
    # Where commands find the workspace, if not at its own path. Every path in this plan is the host's.
    workspace_at: str | None = None
    # Whether an image replaces the system's mounts, and whether its files can be changed.
    image: Literal["read-only", "writable"] | None = None

    def to_guest(self, path: str) -> str:
        return moved(path, self.workspace, self.workspace_at) if self.workspace_at else path

    def to_host(self, path: str) -> str:
        return moved(path, self.workspace_at, self.workspace) if self.workspace_at else path

    def user_settings(self, *, host_tools: bool) -> UserSettings:
        return self.settings | self.tool_settings if host_tools else self.settings

    @property
    def roots(self) -> list[str]:
        """The host folders that the sandbox can write."""
        return [scanner.root for scanner in self.scanners]

    @property
    def writable_paths(self) -> list[str]:
        """Those, and the single files that it can write."""
        mounts = (m for m in self.mounts if m.access == "write" and not m.source and not m.folder)
        return [*self.roots, *(mount.path for mount in mounts)]


def build_mount_plan(
    policy: Filesystem,
    workspace: Path,
    environ: Mapping[str, str],
    run_policy: Policy | None = None,
    command: tuple[str, ...] = (),
    capture: str | None = None,
    own_home: KeptHome | None = None,
) -> MountPlan:
    """Plan the mounts for the host as it is now. `workspace` and the run's `capture` file must be real paths.

    `own_home` is a named sandbox's, which it uses unless the policy asks for the workspace's.
    """
    run_policy = run_policy or Policy()
    kept_home = KeptHome.of(str(workspace), run_policy.programs) if policy.keep_home else own_home
    builder = _PlanBuilder(guest_paths.with_hosts_patterns(policy), str(workspace), environ, kept_home)
    return builder.build(run_policy, command, capture)


class _PlanBuilder:
    def __init__(
        self, policy: Filesystem, workspace: str, environ: Mapping[str, str], kept_home: KeptHome | None
    ) -> None:
        self.policy, self.workspace, self.environ, self.kept_home = policy, workspace, environ, kept_home
        self.trace = tracer()
        self.home = self.trace(str(paths.home()))
        # This program's config and state: trust decisions, audit logs and keys.
        self.own_folders = [self.trace(str(folder)) for folder in paths.own_folders()]
        self.bounds = Bounds(workspace, self.home.real)
        self.mounts = Mounts()
        self.warnings: list[str] = []
        self.guard_links: dict[str, str] = {}
        # How each match of a pattern is to be guarded, including those that are out of reach anyway.
        self.matched: dict[str, Mount] = {}
        requested = [
            (option, grants.resolve(option, path, workspace, self.own_folders))
            for option, typed in (("write", policy.write), ("read", policy.read), ("socket", policy.sockets))
            for path in typed
        ]
        self.shared_git_dir = self.find_shared_git_dir()
        written = (grant.real for option, grant in requested if option == "write")
        # An attacker may have chosen anything under these, symlinks included.
        self.taint = Taint([workspace, *written, *filter(None, [self.shared_git_dir])])
        self.grants: dict[str, list[Trace]] = {"read": [], "write": [], "socket": []}
        # Symlink attack: a run makes `out` a link to ~/.ssh or to .git/hooks, and the next one has `--write out`.
        self.redirected: list[tuple[str, Trace, str]] = []
        for option, grant in requested:
            if link := grants.planted_link(grant, workspace, self.taint):
                self.redirected.append((option, grant, link))
            else:
                self.grants[option].append(grant)

    def build(self, run_policy: Policy, command: tuple[str, ...], capture: str | None) -> MountPlan:
        """The order matters: a later mount replaces an earlier one at the same path."""
        grants.check_workspace(self.workspace, self.own_folders)
        self.taint.past_roots(self.workspace)  # This raises if the list is damaged, even if no step needs it.

        self.add_defaults()
        self.add_grants()
        has_image = run_policy.image and run_policy.backend != "seatbelt"
        if not has_image:
            self.add_toolchains()
        if self.policy.host_caches and not has_image:
            self.add_caches()
        left_out = self.bounds.drop_toolchains(self.mounts)

        writable = [m.path for m in self.mounts if m.access == "write" and m.folder and not m.source]
        scanners = tuple(map(Scanner, writable))
        # A read-only workspace is scanned too, for dotenv files and sockets.
        scanned = scanners if self.workspace in writable else (Scanner(self.workspace), *scanners)
        scans = [scanner.scan() for scanner in scanned]
        if not self.policy.review:  # Refuse before the slow steps. A repository takes four mounts.
            matches = (path for scan in scans[len(scans) - len(scanners) :] for path in scan.matches)
            check_count(4 * sum(path.endswith("/.git") for path in matches))
        inventory = take_inventory(writable, scans)
        protected_reasons = protected_paths(inventory, self.taint, self.environ)

        self.add_protected_paths(protected_reasons)
        hidden_dotenvs = self.hide_dotenv_files(inventory)
        self.hide_unreadable_folders(inventory)
        self.add_sockets(inventory)
        self.add_user_restrictions()
        if has_image:
            self.warnings += guest_paths.void_patterns(
                self.policy, self.workspace, self.home.real, self.mounts
            )
        self.hide_captures(capture)
        self.guard_hard_links(hidden_dotenvs, [scanner.root for scanner in scanned])

        self.add_mandatory_mounts()
        self.keep_guard_links()
        self.add_worktree_markers(inventory)
        self.add_anti_rename_mounts(inventory)
        self.finish_private_folders()

        self.check_redirected_grants()
        self.bounds.check(self.mounts)
        git_dirs = {*inventory.git_dirs, *filter(None, map(git.git_dir, inventory.outer_dot_gits))}
        source = SettingsSource(
            self.environ,
            self.home.real,
            self.workspace,
            self.taint,
            self.mounts,
            self.is_hidden,
            git_dirs,
            run_policy,
            command,
            (*inventory.dot_gits, *inventory.outer_dot_gits),
        )
        guest_git = user_git.GuestGit(source)
        return MountPlan(
            workspace=self.workspace,
            home=self.home.real,
            kept_home=self.kept_home,
            mounts=self.mounts,
            scanners=scanners,
            inventory=inventory,
            protected_reasons=protected_reasons,
            protect_globs=self.policy.protect,
            trace=self.trace,
            unprotected=tuple(grant.real for grant in self.grants["write"]),
            guard_links=self.guard_links,
            git_configs=repo_config.select(self.mounts, inventory.git_dirs, protected_reasons),
            guest_git=guest_git,
            settings_source=source,
            settings=package_managers.settings(source) | UserSettings(hints=guest_git.hints),
            tool_settings=tool_settings.settings(source),
            taint=self.taint,
            warnings=(*self.warnings, *git_copies.warnings(self.mounts, self.workspace)),
            left_out=tuple(left_out),
            image=("writable" if self.policy.writable_root else "read-only") if has_image else None,
            workspace_at=guest_paths.workspace_place(self.policy, self.workspace, self.mounts),
        )

    # Allowed paths.

    def add_defaults(self) -> None:
        """The system's folders read-only, and private folders in place of /tmp and home."""
        for mount in system_mounts():
            self.mounts.add(mount)
        for path in ("/tmp", "/var/tmp"):
            self.mount(os.path.realpath(path), "scratch", "private", "private to this run")
        if self.kept_home:
            why = "this workspace's kept home" if self.policy.keep_home else "this sandbox's own home"
            self.mounts.add(Mount(self.home.real, "write", "private", why, self.kept_home.files))
        elif self.home.real != "/":
            self.mount(self.home.real, "scratch", "private", "a fresh home, private to this run")
        self.add_symlinks(self.home, "private")

    def find_shared_git_dir(self) -> str | None:
        shared = git.shared_dir(self.workspace)
        if shared and git.is_planted_pointer(f"{self.workspace}/.git", Taint()):
            self.warnings.append(
                f"{shared} was left out of reach, since a sandbox could have made the .git file that names it\n"
                f"if that is this checkout's repository: sandbox trust {shlex.quote(self.workspace + '/.git')}"
            )
            return None
        return shared

    def add_grants(self) -> None:
        """The workspace, its git folder if that lies outside it, and the --read and --write paths."""
        access: Access = "read" if self.policy.read_only else "write"
        for grant in self.grants["read"]:
            self.add_grant(grant, "read")
        self.mount(self.workspace, access, "workspace", "the workspace")
        if self.shared_git_dir:
            self.mount(
                self.shared_git_dir, access, "workspace", "the git folder that this checkout belongs to"
            )
        for grant in self.grants["write"]:
            self.add_grant(grant, "write")
        # git and editors save by renaming over a file, which fails on a mount point. So a file whose folder
        # is already writable gets no mount of its own.
        for grant in self.grants["write"]:
            if os.path.isfile(grant.real) and self.mounts.is_writable(os.path.dirname(grant.real)):
                self.mounts.remove(grant.real)

    def add_grant(self, grant: Trace, access: Access, role: Role = "grant") -> None:
        for path in _top_level_paths() if grant.real == "/" else [grant.real]:
            self.mount(path, access, role, f"granted by --{'socket' if role == 'socket' else access}")
        # The grant shows the host's own entries, so the default mounts and symlinks under it are redundant.
        for inner in self.mounts.below(grant.real):
            is_default = inner.access == "link" or inner.role == "system"
            if is_default and self.mounts.is_visible(os.path.dirname(inner.path)):
                self.mounts.remove(inner.path)
        self.add_symlinks(grant, role)

    def check_redirected_grants(self) -> None:
        """A grant through a planted symlink has added nothing. That is an error, unless there was nothing to add."""
        for option, grant, link in self.redirected:
            if not (self.mounts.is_writable if option == "write" else self.mounts.is_visible)(grant.real):
                raise planted_link_error(link, grant.real)

    def add_toolchains(self) -> None:
        """The parts that the programs on PATH need, read-only, without the credentials beside them."""
        found = toolchain_paths(self.environ, self.home.real, self.taint, self.mounts)
        for path in sorted(found.shown | found.masked):
            if self.mounts.at(path) or within_any(path, _KERNEL_FOLDERS):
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

    def add_caches(self) -> None:
        """The host's package caches, each under a private layer."""
        for usual, found in caches.host_caches(self.environ, self.home.real):
            resolved = self.trace(found)
            real, why = resolved.real, "a package cache, under a private layer"
            is_too_wide = real in ("/tmp", "/var/tmp") or any(within(home, real) for home in paths.homes())
            # Symlink attack: a run that could write a cache's parent links the cache to a folder of secrets.
            if link := self.taint.planted_link(resolved, strict=False):
                self.warnings.append(f"a cache was left out: {planted_link_error(link, real)}")
            elif not (is_too_wide or self.taint.is_current(real)):
                self.mounts.add(Mount(real, "read", "cache", why, layered=True))
                self.add_symlinks(resolved if usual == found else Trace(real, ((usual, real),)), "cache")

    def finish_private_folders(self) -> None:
        """Make the workspace's parents read-only, and let tools install packages beside the user's own."""
        for mount in list(scratch.read_only_parents(self.mounts, self.home.real)):
            self.mounts.add(mount)
        layered = [self.home.real] if self.kept_home else caches.install_folders(self.home.real)
        for mount in self.mounts.below(self.home.real):
            is_toolchain = (mount.role, mount.access, mount.folder) == ("toolchain", "read", True)
            if is_toolchain and within_any(mount.path, layered):
                self.mounts.add(mount._replace(why=f"{mount.why}, under a private layer", layered=True))

    # Protected and hidden paths.

    def add_protected_paths(self, protected_reasons: Mapping[str, str]) -> None:
        """Make read-only what the host would run, such as git hooks, unless the user made it writable by name."""
        named = {self.workspace, self.shared_git_dir, *(grant.real for grant in self.grants["write"])}
        for path, why in protected_reasons.items():
            real = self.follow_guard(path, unless=named)
            if real not in named and os.access(real, os.F_OK) and self.mounts.is_writable(real):
                self.mount(real, "read", "protected", why)

    def hide_dotenv_files(self, inventory: Inventory) -> dict[str, Mount]:
        """An untracked dotenv file usually holds secrets, so it is hidden unless it is granted by name.

        Returns how each is to be hidden, including those that are out of reach anyway.
        """
        named = {grant.real for grant in (*self.grants["read"], *self.grants["write"])}
        hidden = {}
        for name, mask in dotenv.masks(
            dotenv.candidates(inventory.dotenvs, self.workspace, self.taint), self.taint
        ):
            if (path := self.follow_guard(name)) not in named:
                hidden[path] = Mount(path, mask.access, "hidden", mask.why, folder=False)
                if self.mounts.is_visible(path) and self.taint.is_current(path):
                    self.mounts.add(hidden[path])
        return hidden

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
        for grant in self.grants["socket"]:
            self.add_grant(grant, "read", "socket")

    def add_user_restrictions(self) -> None:
        """The `protect` and `hide` globs, which override every grant."""
        search = globs.Search(self.mounts.copy(), self.workspace)
        protected, hidden = self.matches("protect", search), self.matches("hide", search)
        search.check_count(hidden, protected)
        for pattern, path in self.real_matches(protected):
            self.restrict(path, "read", "protected", why := f"protected by {pattern}")
            self.matched[path] = Mount(path, "read", "protected", why, folder=False)
        for pattern, path in self.real_matches(hidden):
            self.bounds.check_hidden(pattern, path)
            if path == self.workspace:
                raise PolicyError(f"--hide {pattern} would hide the workspace itself")
            self.restrict(path, "hide", "hidden", why := f"hidden by --hide {pattern}")
            self.matched[path] = Mount(path, "hide", "hidden", why, folder=False)

    def hide_captures(self, new: str | None) -> None:
        """Captured traffic, this run's or an earlier one's, is hidden whatever is granted."""
        above = self.mounts.above(new) if new else None
        if above and above.from_host and above.role in ("system", "toolchain", "cache"):
            raise PolicyError(f"every sandbox may read {above.path}, so name another place for the capture")
        granted = (m.path for m in self.mounts if m.from_host and m.role in ("grant", "toolchain", "cache"))
        found = (path for top in {*self.taint.current, *granted} for path in self.taint.captures_in(top))
        for path in {*found, *filter(None, [new])}:
            self.restrict(path, "hide", "hidden", CAPTURE_REASON)

    def matches(self, key: str, search: globs.Search) -> dict[str, list[str]]:
        """Each pattern of `hide` or `protect` with its matches."""
        found = {}
        for pattern in getattr(self.policy, key):
            self.follow_guard(globs.split(pattern, self.workspace)[0])
            found[pattern] = search.expand(pattern)
        for pattern, more in self.bounds.denied_from_above(key, search):
            found[pattern] = list(dict.fromkeys((*found.get(pattern, ()), *more)))
        return found

    def real_matches(self, matches: Mapping[str, Iterable[str]]) -> Iterator[tuple[str, str]]:
        return ((pattern, self.follow_guard(path)) for pattern in matches for path in matches[pattern])

    def is_hidden(self, real: str) -> bool:
        """Whether a `hide` pattern matches a path or a folder above it, even one that is not mounted."""
        found = (self.matched.get(path) for path in (real, *ancestors(real)))
        is_found = any(mount and mount.access == "hide" for mount in found)
        return is_found or any(globs.covers(pattern, self.workspace, real) for pattern in self.policy.hide)

    def guard_hard_links(self, hidden_dotenvs: Mapping[str, Mount], roots: list[str]) -> None:
        """A run can leave a second name for a file that the user fills in later, such as `.env`."""
        restricted = (m for m in self.mounts if m.role in ("hidden", "protected") and not m.folder)
        guarded = {**self.matched, **hidden_dotenvs, **{mount.path: mount for mount in restricted}}
        named = {grant.real for option in self.grants.values() for grant in option}
        for path, original in hardlinks.other_names(guarded, roots):
            if original is None:
                self.restrict(path, "hide", "hidden", "it cannot be searched for hard links to guarded files")
                continue
            mount = guarded[original]
            reachable = self.mounts.is_writable if mount.access == "read" else self.mounts.is_visible
            if reachable(path) and (path not in named or mount.overrides_grants):
                self.mounts.add(mount._replace(path=path))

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
        for path in map(self.follow_guard, installation.own_files()):
            if self.mounts.is_writable(path) and os.path.exists(path):
                if path == self.workspace:
                    raise PolicyError(
                        f"the workspace {path} is this program's own installation; add --read-only"
                    )
                self.restrict(path, "read", "mandatory", "the sandbox's own installation")

    def keep_guard_links(self) -> None:
        """A symlink cannot be mounted read-only. So it is remembered now, and restored when the run has ended."""
        self.taint.check_guard_links()
        for link in self.taint.guard_links:
            self.follow_guard(link)
        self.guard_links = {
            link: target
            for link, target in self.guard_links.items()
            if self.mounts.is_writable(link) and self.taint.is_users_link(link)
        }
        self.taint.remember(link_guards(self.guard_links))

    def add_worktree_markers(self, inventory: Inventory) -> None:
        """`git gc` and `git worktree prune` delete the index and HEAD of a worktree whose `.git` they cannot find."""
        for git_dir in (path for path in inventory.git_dirs if "/worktrees/" in path):
            dot_git = git.read_pointer(f"{git_dir}/gitdir", "") or ""
            is_missing = dot_git.endswith("/.git") and not (
                self.mounts.at(dot_git) or self.mounts.is_visible(dot_git)
            )
            if is_missing and git.read_pointer(dot_git) == git_dir:
                self.mounts.add(Mount(dot_git, "link", "private", WORKTREE_MARKER, git_dir, False))

    def add_anti_rename_mounts(self, inventory: Inventory) -> None:
        """Make a mount point, which cannot be renamed, of each git folder and each writable folder above a mount.

        Otherwise `mv .git old` would carry the read-only hooks away and free their path for new ones.
        """
        mount_points = [mount.path for mount in self.mounts if mount.access != "link"]
        git_dirs = [path for path in inventory.git_dirs if os.path.isdir(path) and not os.path.islink(path)]
        for path in {*git_dirs, *folders_above((*mount_points, *git_dirs, *self.guard_links))}:
            if not self.mounts.at(path) and self.mounts.is_writable(path):
                self.mount(path, "write", "anti-rename", "it holds a protected path, so it cannot be renamed")

    # Shared by the steps.

    def follow_guard(self, path: str, unless: Container[str | None] = ()) -> str:
        """The real path of something to guard. The guard then depends on each symlink on the way."""
        resolved = self.trace(path)
        if resolved.real not in unless:
            self.guard_links |= resolved.links
        return resolved.real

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
