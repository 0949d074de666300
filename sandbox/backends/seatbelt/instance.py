"""A running Seatbelt sandbox: a private folder, a proxy port, and one profile for all of its commands."""

import fcntl
import os
import socket
import subprocess
import termios
import threading
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path

import psutil

from sandbox.backends import guest_files
from sandbox.backends.base import JOB_VARIABLE, ExecSpec, Instance, ProcessHandle, RunContext, SandboxSpec
from sandbox.backends.seatbelt import process_tree
from sandbox.backends.seatbelt.profile import Marks, compile_profile, to_guest_path
from sandbox.backends.seatbelt.senders import MemberFinder
from sandbox.egress.attachment import OnHostPort
from sandbox.filesystem import scratch
from sandbox.util.errors import SandboxError
from sandbox.util.files import remove_tree
from sandbox.util.pathnames import within

# Changes folder once confined, so that a symlink grants nothing. The shell also supplies statuses 126 and 127.
_START_SCRIPT = 'cd "$1" || exit 126; shift; exec "$@"'


def private_folder(run: str) -> str:
    """The run's own folder. It is under /tmp, because the path of a unix socket must be short."""
    return os.path.realpath(f"/tmp/sandbox-{run}")


def fresh_home(spec: SandboxSpec) -> str:
    return os.path.realpath(scratch.host_folder(spec.run, spec.mount_plan.home))


def folder_variables(private: str) -> dict[str, str]:
    """For temporary files. The host's cache of xcrun stays closed, since it says which programs the host runs."""
    tmp = f"{private}/tmp/"
    return {"TMPDIR": tmp, "TMPPREFIX": f"{tmp}zsh", "xcrun_db": f"{tmp}xcrun_db"}


class SeatbeltInstance(Instance):
    def __init__(self, program: str, spec: SandboxSpec, context: RunContext) -> None:
        self._program, self._spec = program, spec
        self._processes: set[_SeatbeltProcess] = set()
        self._mark = Marks.of(spec.run, "").run
        private, published = private_folder(spec.run), spec.policy.network.ports
        with ExitStack() as undo:
            os.mkdir(private, 0o700)
            context.watchdog.add(remove_tree, private)
            context.watchdog.add(process_tree.kill, self._mark)
            undo.callback(remove_tree, private)
            undo.callback(lambda: process_tree.kill(self._mark, self._sessions()))
            listener = socket.create_server(("127.0.0.1", 0), backlog=1024)
            port = listener.getsockname()[1]
            senders = MemberFinder(
                self._sessions, lambda: process_tree.members(self._mark, self._sessions()), self._job_of
            )
            context.attach_egress(OnHostPort(listener, senders))
            guest_env, etc = spec.proxy.guest_env(f"{private}/etc"), f"{private}/etc"
            guest_files.write_files(etc, guest_env.files | guest_files.git_files(spec.mount_plan, etc))
            self._prefixes = _use_our_ca(etc) if "ca.pem" in guest_env.files else {}
            os.mkdir(f"{private}/tmp")
            self.scratch_folders = (f"{private}/tmp",)
            self._profile = compile_profile(spec.mount_plan, private, fresh_home(spec), port, published)
            no_proxy = ",".join(
                f"{host}:{number}" for number in published for host in ("localhost", "127.0.0.1")
            )
            self._variables = guest_files.variables(spec, guest_env, etc) | {
                "HOME": self._home(fresh_home(spec)),
                **folder_variables(private),
                **dict.fromkeys(("no_proxy", "NO_PROXY"), no_proxy),
            }
            self._cleanup = undo.pop_all()

    def spawn(self, command: ExecSpec) -> ProcessHandle:
        terminal = os.devnull if command.terminal is None else os.ttyname(command.terminal)
        marker = command.marker or os.urandom(8).hex()
        marks = Marks.of(self._spec.run, marker)
        # Variables get their real names only once confined, or DYLD_INSERT_LIBRARIES would act on sandbox-exec.
        env, argv = (
            self._env(command) | {JOB_VARIABLE: marker},
            self._profile.command(self._program, marks, terminal),
        )
        script = "".join(f'export {name}="$SANDBOX_{n}"; unset SANDBOX_{n}; ' for n, name in enumerate(env))
        renamed = {f"SANDBOX_{n}": value for n, value in enumerate(env.values())}
        argv += [
            "/bin/sh",
            "-c",
            script + _START_SCRIPT,
            "sandbox",
            self.to_guest_path(command.cwd),
            *command.argv,
        ]
        handle = _SeatbeltProcess(argv, renamed, command, marker, marks.job)
        self._processes = {other for other in self._processes if other.running} | {handle}
        return handle

    def to_guest_path(self, path: str) -> str:
        return to_guest_path(self._spec.mount_plan.mounts, path)

    def freeze(self) -> Callable[[], None]:
        stopped = process_tree.freeze(self._mark, self._sessions())

        def resume() -> None:
            for process in sorted(stopped, key=lambda process: -process.pid):
                with suppress(psutil.Error):
                    process.resume()

        return resume

    def close(self) -> None:
        self._cleanup.close()

    def _sessions(self) -> list[int]:
        return [process.pid for process in self._processes if process.running]

    def _job_of(self, pid: int) -> str | None:
        return next((job.marker for job in self._processes if process_tree.has_mark(pid, job.mark)), None)

    def _env(self, command: ExecSpec) -> dict[str, str]:
        """Names go into a shell script, so anything but an identifier is dropped to prevent shell injection."""
        merged = {**self._variables, **command.env}
        for name, (first, separator) in self._prefixes.items():
            merged[name] = separator.join(filter(None, (first, merged.get(name))))
        return {name: value for name, value in merged.items() if name.isascii() and name.isidentifier()}

    def _home(self, fresh: str) -> str:
        """Choose HOME, and symlink into it what is granted under the real home, where tools look for their files."""
        mount_plan = self._spec.mount_plan
        home = self.to_guest_path(mount_plan.home) if mount_plan.kept_home else fresh
        for mount in mount_plan.mounts:
            if mount.role in ("toolchain", "grant") and within(mount.path, mount_plan.home):
                link = Path(home + mount.path[len(mount_plan.home) :])
                # An earlier run may have planted symlinks in a kept home.
                if os.path.realpath(link) == str(link):
                    with suppress(OSError):
                        link.parent.mkdir(parents=True, exist_ok=True)
                        link.symlink_to(mount.path)
        return home


def _use_our_ca(etc: str) -> dict[str, tuple[str, str]]:
    """Turn pip and Go from trustd to the run's CA. Returns each variable's first item, and its separator.

    trustd stays closed, because it fetches the URLs in any certificate that it is shown, past the proxy.
    """
    guest_files.write_files(etc, {"sitecustomize.py": Path(__file__).with_name("pip_hook.py").read_bytes()})
    # Go reads SSL_CERT_FILE from 1.27 on, but without this only if the program's go.mod names such a version.
    return {"PYTHONPATH": (etc, ":"), "GODEBUG": ("x509sslcertoverrideplatform=1", ",")}


class _SeatbeltProcess(ProcessHandle):
    def __init__(
        self, argv: list[str], env: dict[str, str], command: ExecSpec, marker: str, mark: str
    ) -> None:
        self.marker, self.mark = marker, mark
        stdin, stdout, stderr = (subprocess.DEVNULL if fd is None else fd for fd in command.stdio)
        terminal = command.terminal
        try:
            self._process = subprocess.Popen(
                argv,
                stdin=stdin,
                stdout=stdout,
                stderr=stderr,
                env=env,
                cwd="/",
                umask=-1 if command.umask is None else command.umask,
                start_new_session=True,
                preexec_fn=None if terminal is None else lambda: fcntl.ioctl(terminal, termios.TIOCSCTTY, 0),
            )
        except (OSError, subprocess.SubprocessError) as error:
            raise SandboxError(f"the sandbox cannot start a command: {error}") from None
        self.pid = self._process.pid
        self._exit_read, exit_write = os.pipe()
        threading.Thread(target=self._await, args=(exit_write,), daemon=True).start()

    def _await(self, exit_write: int) -> None:
        self._process.wait()
        os.close(exit_write)

    @property
    def running(self) -> bool:
        return self._process.returncode is None

    def fileno(self) -> int:
        return self._exit_read

    def poll(self) -> int | None:
        return self._process.returncode

    def signal(self, number: int, *, group: bool = False) -> None:
        if self.running:
            with suppress(OSError):
                os.kill(-self.pid if group else self.pid, number)

    def kill(self) -> None:
        process_tree.kill(self.mark, [self.pid] if self.running else [])

    def close(self) -> None:
        os.close(self._exit_read)
