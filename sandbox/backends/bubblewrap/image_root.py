"""An image as a sandbox's root: what is generated in it, which mounts move into it, and its writable layer."""

import os
import posixpath
import re
from collections.abc import Iterator, Mapping
from contextlib import ExitStack

from sandbox.backends import idmap, ownership
from sandbox.backends.base import DEFAULT_IMAGE_PATH, ImageInfo, RunContext, SandboxSpec
from sandbox.backends.bubblewrap.args import Step
from sandbox.backends.bubblewrap.kept_layers import KeptLayers, store_folder
from sandbox.backends.bubblewrap.remount import Change
from sandbox.backends.bubblewrap.root import HostRoot, leaves_link
from sandbox.backends.bubblewrap.switch_root import IMAGE, SETUP, WORK, NewRoot
from sandbox.backends.guest_files import CA_BUNDLE_PATHS, GUEST_FOLDER
from sandbox.backends.idmap import CAPABILITIES
from sandbox.filesystem import environment, scratch
from sandbox.filesystem.mounts import HOST_TOOL_ROLES, Mount, Mounts
from sandbox.filesystem.plan import MountPlan
from sandbox.policy.models import Policy, account_of
from sandbox.policy.taint import ctime
from sandbox.util.pathnames import ancestors

_OWN, _FROZEN = f"{SETUP}/own", f"{SETUP}/l"  # Short, since an overlay's options must fit in a page.


def without_host_programs(spec: SandboxSpec) -> tuple[SandboxSpec, list[Mount]]:
    """The spec with only the mounts that an image gets, and the host's folders that the entry point needs."""
    mounts, kept = spec.mount_plan.mounts, Mounts()
    for mount in mounts:
        above = mounts.above(mount.path)
        if mount.role in HOST_TOOL_ROLES and not mount.path.startswith("/sys/"):
            continue
        if not (above and above.role in HOST_TOOL_ROLES and mount.access in ("hide", "blank")):
            kept.add(mount)
    return spec._replace(mount_plan=spec.mount_plan._replace(mounts=kept)), needed_by_python(mounts)


def needed_by_python(mounts: Mounts) -> list[Mount]:
    tops = ("/usr", "/bin", "/lib", "/nix", "/gnu", "/etc/ld")
    return [mount for mount in mounts if mount.role in HOST_TOOL_ROLES and mount.path.startswith(tops)]


def fetch_image(policy: Policy, mount_plan: MountPlan, environ: Mapping[str, str]) -> str:
    from sandbox.backends.oci import cache

    with ExitStack() as in_use:
        where = mount_plan.taint, environ, mount_plan.workspace
        return cache.prepare(policy.image or "", account_of(policy), *where, in_use, policy.audit)[0].digest


class ImageRoot(HostRoot):
    """`etc` has the generated files by name, `bundle` the CA certificates, and `copies` the user's settings."""

    runtime_folder = SETUP

    def __init__(
        self, spec: SandboxSpec, etc: Mapping[str, bytes], bundle: bytes | None, copies: Mapping[str, bytes]
    ) -> None:
        super().__init__(spec)
        self._account = account_of(spec.policy)
        self._accounts = {
            f"/etc/{name}": etc[name].splitlines(keepends=True)[0] for name in ("passwd", "group")
        }
        self._files = {path: copies[path] for path in copies if not spec.mount_plan.mounts.is_visible(path)}
        self._files |= {f"/etc/{name}": etc[name] for name in ("hosts", "resolv.conf")}
        if bundle:
            # apt takes no variable, and `update-ca-certificates` replaces the system's bundle.
            self._files["/etc/apt/apt.conf.d/00sandbox-ca"] = (
                f'Acquire::https::CaInfo "{GUEST_FOLDER}/ca.pem";\n'.encode()
            )
            self._files |= dict.fromkeys(CA_BUNDLE_PATHS, bundle)
        self._is_writable, self._keeps_home = (
            spec.policy.filesystem.writable_root,
            spec.policy.filesystem.keep_home,
        )
        self._frozen: list[str] = []
        self._foreign: list[str] = []

    def describe(self) -> Iterator[str]:
        how = "under a private, writable layer" if self._is_writable else "read-only"
        yield f"root    the image {self.spec.policy.image}, {how}, in place of the host's programs"
        yield from super().describe()
        if self._account:
            yield f"root's capabilities: {' '.join(CAPABILITIES)}"

    def prepare(self, context: RunContext, cleanup: ExitStack) -> None:
        from sandbox.backends.oci import cache

        spec, plan, name = self.spec, self.mount_plan, self.spec.policy.image or ""
        kept = KeptLayers(spec.kept_root) if spec.kept_root else None
        wanted = (kept and kept.digest_of(name)) or spec.image_digest or name
        image, ids = cache.prepare(
            wanted, self._account, plan.taint, spec.environ, plan.workspace, cleanup, spec.policy.audit
        )
        self._image, self.image = image, ImageInfo(image.digest, image.user, image.workdir)
        self._home = self._choose_home()
        # The one folder that has an overlay's upper and work folders.
        self._own = scratch.run_folder(spec.run)
        if self._account:
            self._choose_users(ids, context, cleanup)
        if kept:
            self._frozen = kept.open(name, image.digest, ids, self._account or "")
            cache.keep(image.digest, kept.folder)
            self._own = kept.folder
        elif plan.kept_home and not self._keeps_home:
            self._own = str(plan.kept_home.folder)
        if self._is_writable:
            self.upper = f"{self._own}/top/files"
            os.makedirs(f"{self._own}/top/work", exist_ok=True)
            if not os.path.exists(self.upper):
                os.mkdir(self.upper)
                os.chmod(self.upper, 0o755)
        # Scripts tell a distribution by such folders, so an image that lacks one does not get it.
        absent = tuple(f"{top}/" for top in ("/etc/apt", "/etc/pki") if not os.path.isdir(image.root + top))
        self._files = {path: self._files[path] for path in self._files if not path.startswith(absent)}
        if self._is_writable and not self._keeps_home:
            settings = scratch.home_files(scratch.host_folder(spec.run, plan.home))
            self._files |= {f"{self._home}/{name}": content for name, content in settings.items()}
        elif not self._keeps_home:
            os.makedirs(f"{self._own}/home-work", exist_ok=True)

    def own_ids(self) -> tuple[int, int]:
        return (self._image.uid, self._image.gid) if self._account else super().own_ids()

    def steps(self) -> Iterator[Step]:
        yield Step(("--ro-bind", self._image.root, IMAGE, "--dir", WORK, "--bind", self._own, _OWN))
        yield Step(("--chmod", "1777", "/dev/shm"))
        if self._frozen:
            yield Step(("--ro-bind", store_folder(), _FROZEN))
        if self._account and not self.ids:
            yield Step(("--uid", str(self._image.uid), "--gid", str(self._image.gid)))
        for name in CAPABILITIES if self.has_capabilities else ():
            yield Step(("--cap-add", f"CAP_{name}"))

    def variables(self, ours: Mapping[str, str]) -> Mapping[str, str]:
        """The image's give way to ours and to those that the user asked for, but not to the host's preferences."""
        images, spec = self._image.variables, self.spec
        requested = environment.requested_variables(spec.policy.env, spec.environ)
        preferences = environment.preferences(spec.environ).keys() - requested.keys()
        variables = {"PATH": DEFAULT_IMAGE_PATH, **images}
        variables |= {name: ours[name] for name in ours if not (name in preferences and name in images)}
        if (java := "JAVA_TOOL_OPTIONS") in images and java in ours:
            variables[java] = f"{images[java]} {ours[java]}"
        return variables | ({} if "HOME" in requested else {"HOME": self._home})

    def changes(self) -> Iterator[Change]:
        plan, home = self.mount_plan, self.mount_plan.mounts.at(self.mount_plan.home)
        home = home if home and home.role == "private" else None
        tops = [m for m in plan.mounts if m is not home and plan.mounts.above(m.path) in (None, home)]
        links = {mount.path: mount.source or "" for mount in tops if mount.access == "link"}
        has_private_home = home and (self._keeps_home or not self._is_writable)
        # Where it can, the workspace goes straight to its place, which leaves nothing in the writable layer.
        goes_straight = (
            plan.workspace_at
            and not has_private_home
            and leaves_link(self.spec)
            and plan.mounts.at(plan.workspace) in tops
            and not plan.mounts.covering(plan.workspace_at)
        )
        moves = [(path, path, True) for path in ("/proc", "/dev", GUEST_FOLDER)]
        moves += [
            (mount.path, plan.to_guest(mount.path) if goes_straight else mount.path, mount.folder)
            for mount in tops
            if mount.access != "link"
        ]
        self.anchors += (path for _, path, _ in moves)
        if at := plan.workspace_at:
            links |= {plan.workspace: at} if goes_straight else {}
        volatile = ",volatile" * (self._own == scratch.run_folder(self.spec.run))
        private = plan.kept_home.files if plan.kept_home else scratch.host_folder(self.spec.run, plan.home)
        options = f"upperdir={_OWN}/{os.path.basename(private)},workdir={_OWN}/home-work{volatile}"
        lowers = [f"{_FROZEN}/{layer}/files" for layer in self._frozen]
        new = NewRoot(
            files=self._files,
            prepended={} if self._account else dict(self._accounts),
            folders=list(filter(None, [at])),
            links=links,
            moves=moves,
            home=self._home,
            private_home=home.path if home else None,
            home_options=("" if self._keeps_home else options) if has_private_home else None,
            layers=(lowers, f"{_OWN}/top/files", f"workdir={_OWN}/top/work{volatile}")
            if self._is_writable
            else None,
        )
        # These are not given back afterwards, so nothing may be planted in them.
        yield from (("read", folder) for folder in self._foreign)
        yield "root", "/", new
        if not goes_straight:
            yield from super().changes()

    def reclaim(self) -> None:
        if self.ids:
            ownership.reclaim(self.ids._asdict(), self._shared, self._skipped, self._started)

    def _choose_home(self) -> str:
        """A kept home is at the same path in every run, since tools store that path in it."""
        home, plan = self._image.home, self.mount_plan
        is_usable = home == posixpath.normpath(home) and re.fullmatch(
            r"/(?!(dev|proc|sys)\b)[^/\0][^\0]*", home
        )
        # Some accounts have /bin, which is a symlink that a home must not replace.
        for folder in reversed([home, *ancestors(home)]) if is_usable else ():
            if os.path.islink(in_image := self._image.root + folder) or os.path.isfile(in_image):
                return plan.home
        is_granted = plan.mounts.is_visible(plan.home)
        return home if self._account and is_usable and not (self._keeps_home or is_granted) else plan.home

    def _choose_users(self, ids: idmap.IdMap, context: RunContext, cleanup: ExitStack) -> None:
        plan, run = self.mount_plan, self.spec.run
        self.has_capabilities = ids.has_others or ids.uid == 0
        if not ids.has_others:
            self.fakes_chown = self._is_writable and ids.uid == 0
            if self.fakes_chown:
                self._files["/etc/apt/apt.conf.d/00sandbox-user"] = b'APT::Sandbox::User "root";\n'
            if self._is_writable or ids.uid:
                effect = ", and chown did nothing" * self.fakes_chown
                context.warn(
                    f"{self._account} was the only user, so it owned all of the image's files{effect}\n"
                    + idmap.HOW_TO_GET_MORE
                )
            return
        self.ids, self._started = ids, ctime(scratch.run_folder(run))
        self.user = self._account if ids.uid else None
        sources = [mount.source for mount in plan.mounts if mount.source and mount.access == "write"]
        uppers = [upper for upper, _ in self.spec.overlays.values()]
        # The host reads these while the sandbox lasts.
        self._shared = [*plan.writable_paths, *sources, *uppers]
        self._skipped = [mount.path for mount in plan.mounts.restrictions() if mount.access != "write"]
        self._foreign = ownership.foreign_folders(ids, plan.roots, self._skipped)
        self._skipped += self._foreign
        folders = [*self._shared, scratch.run_folder(run)]
        folders += (work for _, work in self.spec.overlays.values())
        if plan.kept_home:
            folders.append(f"{plan.kept_home.folder}/home-work")
        context.watchdog.add(ownership.reclaim, ids._asdict(), folders, self._skipped, self._started)
        cleanup.callback(ownership.reclaim, ids._asdict(), folders, self._skipped, self._started)
