"""A live Seatbelt sandbox: a private folder, a port, and one profile for all of its commands."""

import fcntl
import os
import subprocess
import termios
import threading
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path

import psutil

from sandbox.backends import guest_files
from sandbox.backends.base import ExecSpec, Instance, ProcessHandle, RunContext, SandboxSpec
from sandbox.backends.seatbelt import process_tree
from sandbox.backends.seatbelt.profile import compile_profile, to_guest_path
from sandbox.filesystem.mounts import within
from sandbox.util.errors import SandboxError
from sandbox.util.files import remove_tree

_RUN, _JOB = "SANDBOX_RUN", "SANDBOX_JOB"
# The folder is entered inside, where a symlink leads nowhere new. A shell also gives 126 and 127.
_START = 'cd "$1" || exit 126; shift; exec "$@"'


def private_folder(run: str) -> str:
    """Under /tmp, because the path of a unix socket must be short."""
    return os.path.realpath(f"/tmp/sandbox-{run}")


class SeatbeltInstance(Instance):
    def __init__(self, program: str, spec: SandboxSpec, context: RunContext) -> None:
        self._program, self._spec = program, spec
        self._jobs: set[_Process] = set()
        private, published = private_folder(spec.run), spec.policy.network.publish
        with ExitStack() as undo:
            os.mkdir(private, 0o700)
            context.watchdog.queue(remove_tree, private)
            context.watchdog.add(process_tree.end, _RUN, spec.run)
            undo.callback(remove_tree, private)
            undo.callback(lambda: process_tree.end(_RUN, spec.run, self._sessions()))
            port = spec.proxy.attach_port(context.loop, context.audit_log)
            inside, etc = spec.proxy.guest_env(f"{private}/etc"), f"{private}/etc"
            guest_files.write_files(etc, inside.files | guest_files.git_files(spec.mount_plan, etc))
            for name in ("home", "tmp"):
                os.mkdir(f"{private}/{name}")
            self._profile = compile_profile(spec.mount_plan, private, port, published)
            direct = ",".join(f"{host}:{each}" for each in published for host in ("localhost", "127.0.0.1"))
            self._variables = guest_files.variables(spec, inside, etc) | {
                "HOME": self._home(f"{private}/home"),
                "TMPDIR": f"{private}/tmp/",
                "TMPPREFIX": f"{private}/tmp/zsh",
                **dict.fromkeys(("no_proxy", "NO_PROXY"), direct),
            }
            self._cleanup = undo.pop_all()

    def spawn(self, job: ExecSpec) -> ProcessHandle:
        terminal = os.devnull if job.terminal is None else os.ttyname(job.terminal)
        # The variables get their names inside, or DYLD_INSERT_LIBRARIES would act before the profile does.
        env, argv = self._env(job), self._profile.command(self._program, terminal)
        script = "".join(f'export {name}="$SANDBOX_{n}"; unset SANDBOX_{n}; ' for n, name in enumerate(env))
        carried = {f"SANDBOX_{n}": value for n, value in enumerate(env.values())}
        argv += ["/bin/sh", "-c", script + _START, "sandbox", self.to_guest_path(job.cwd), *job.argv]
        child = _Process(argv, carried | {_RUN: self._spec.run, _JOB: os.urandom(8).hex()}, job)
        self._jobs = {each for each in self._jobs if each.running} | {child}
        return child

    def to_guest_path(self, path: str) -> str:
        return to_guest_path(self._spec.mount_plan.mounts, path)

    def freeze(self) -> Callable[[], None]:
        stopped = process_tree.freeze(_RUN, self._spec.run, self._sessions())

        def thaw() -> None:
            for process in sorted(stopped, key=lambda each: -each.pid):
                with suppress(psutil.Error):
                    process.resume()

        return thaw

    def close(self) -> None:
        self._cleanup.close()

    def _sessions(self) -> list[int]:
        return [each.pid for each in self._jobs if each.running]

    def _env(self, job: ExecSpec) -> dict[str, str]:
        chosen = {**self._variables, **job.env}
        return {
            name: value
            for name, value in chosen.items()
            if name.isascii() and name.isidentifier() and name != _RUN
        }

    def _home(self, fresh: str) -> str:
        """Tools look for themselves under home, so what is granted there is linked into the new one."""
        mount_plan = self._spec.mount_plan
        home = self.to_guest_path(mount_plan.home) if self._spec.policy.filesystem.keep_home else fresh
        for mount in mount_plan.mounts:
            if mount.role in ("toolchain", "grant") and within(mount.path, mount_plan.home):
                link = Path(home + mount.path[len(mount_plan.home) :])
                if os.path.realpath(link) == str(link):  # An earlier run may have laid links in a kept home.
                    with suppress(OSError):
                        link.parent.mkdir(parents=True, exist_ok=True)
                        link.symlink_to(mount.path)
        return home


class _Process(ProcessHandle):
    def __init__(self, argv: list[str], env: dict[str, str], job: ExecSpec) -> None:
        self._mark = env[_JOB]
        stdin, stdout, stderr = (subprocess.DEVNULL if each is None else each for each in job.stdio)
        terminal = job.terminal
        try:
            self._process = subprocess.Popen(
                argv,
                stdin=stdin,
                stdout=stdout,
                stderr=stderr,
                env=env,
                cwd="/",
                start_new_session=True,
                preexec_fn=None if terminal is None else lambda: fcntl.ioctl(terminal, termios.TIOCSCTTY, 0),
            )
        except (OSError, subprocess.SubprocessError) as error:
            raise SandboxError(f"the sandbox cannot start a command: {error}") from None
        self.pid = self._process.pid
        self._ended, ending = os.pipe()
        threading.Thread(target=self._await, args=(ending,), daemon=True).start()

    def _await(self, ending: int) -> None:
        self._process.wait()
        os.close(ending)

    @property
    def running(self) -> bool:
        return self._process.returncode is None

    def fileno(self) -> int:
        return self._ended

    def poll(self) -> int | None:
        return self._process.returncode

    def signal(self, number: int, *, group: bool = False) -> None:
        if self.running:
            with suppress(OSError):
                os.kill(-self.pid if group else self.pid, number)

    def kill(self) -> None:
        process_tree.end(_JOB, self._mark, [self.pid] if self.running else [])

    def close(self) -> None:
        os.close(self._ended)
