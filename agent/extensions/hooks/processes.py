"""Starts one hook's process, in the agent's sandbox or on the host."""

import os
import re
import shlex
import signal
import subprocess
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import IO

from sandbox.filesystem.programs import is_project_environment
from sandbox.policy.extension_tables import Hook
from sandbox.policy.taint import Taint
from sandbox.util import paths
from sandbox.util.errors import PolicyError

from ...core.interrupt import Interrupt
from ...environment import SandboxEnvironment
from ...tools import shell
from .. import planted_code

Exit = tuple[int | None, bytes, bytes]  # The status, which is None after a timeout, then stdout and stderr.

# A program that is missing gets status 127 and a message, as in a shell command.
_EXEC = ("/bin/sh", "-c", 'exec "$@"', "sh")
# A command's output ends when it exits, but a guard's answer may still be in a child, as after `exec > >(tee LOG)`.
# This waits up to two seconds more for stdout to close. Descriptor 5 carries the status, and closes when `cat` ends.
_AWAIT_OUTPUT = """exec 3>&1 4<&0
{ { "$@" <&4 3>&- 4<&- 5>&-; echo $? >&5; } | cat >&3 & } 5>&1 | {
  read -r status; exec 4<&0 2>/dev/null
  sleep 2 & timer=$!
  { read -r _ <&4; kill -9 $timer; } &
  wait $timer; exit "${status:-126}"; }"""
_NOT_FOUND_HINT = b"a host hook's PATH has no project's folders; name the program by its whole path"


def run_in_sandbox(
    hook: Hook, message: bytes, env: SandboxEnvironment, interrupt: Interrupt, variables: Mapping[str, str]
) -> Exit:
    variables = {**variables, "CLAUDE_PROJECT_DIR": env.to_guest_path(env.workspace)}
    argv = shell.shell_argv(hook.command) if hook.args is None else [*_EXEC, *_argv(hook, variables)]
    argv = ["/bin/sh", "-c", _AWAIT_OUTPUT, "sh", *argv]
    done = env.run(argv, interrupt, timeout=hook.timeout, input=message, env=variables, cwd=env.workspace)
    return None if done.timed_out else done.exit_code, done.stdout, done.stderr


def run_on_host(hook: Hook, message: bytes, sandbox: SandboxEnvironment, interrupt: Interrupt) -> Exit:
    """Neither the working folder nor a variable may lead the hook's programs to a file that a sandbox wrote."""
    environ, taint = {**sandbox.run_config.environ, "CLAUDE_PROJECT_DIR": sandbox.workspace}, sandbox.taint()
    env = planted_code.clean_environment(environ, taint)
    try:
        if trusted_scripts(hook, taint, environ):
            env["PYTHONSAFEPATH"] = "1"  # Python would import from beside the script.
    except PolicyError as error:
        return 126, b"", str(error).encode(errors="replace")
    # A shell command may still use such a variable, as in `>> $LOG`. It is just not exported.
    named = set(re.findall(r"\$\{?(\w+)", hook.command)).intersection(environ).difference(env, ["PWD"])
    script = "".join(f"{name}={shlex.quote(environ[name])}; " for name in named) + hook.command
    argv = ["/bin/sh", "-c", script] if hook.args is None else [*_EXEC, *_argv(hook, environ)]
    with host_scratch() as scratch, tempfile.TemporaryFile(dir=scratch) as stdin:
        stdin.write(message)
        stdin.seek(0)
        env["PATH"] = ":".join(_without_hostile_links(folder, taint, scratch) for folder in _search_path(env))
        env["CLAUDE_PROJECT_DIR"] = environ["CLAUDE_PROJECT_DIR"]
        code, stdout, stderr = _communicate(argv, stdin, env, hook.timeout, interrupt)
    return code, stdout, stderr + _NOT_FOUND_HINT * (code == 127)


@contextmanager
def host_scratch() -> Iterator[str]:
    """A folder that no sandbox can reach."""
    with tempfile.TemporaryDirectory(dir=paths.state(), prefix=".draft-") as folder:
        yield folder


def trusted_scripts(hook: Hook, taint: Taint, environ: Mapping[str, str]) -> list[str]:
    """The tainted files that a host hook runs. Raises PolicyError unless the user has trusted each."""
    variables = {**environ, **planted_code.clean_environment(environ, taint)}
    variables["PATH"] = ":".join(_search_path(variables))
    cure = "run it in the sandbox, without `host = true`, or move the code elsewhere"
    argv = ["sh", "-c", hook.command] if hook.args is None else _argv(hook, environ)
    return planted_code.check(f"the host hook {hook.line!r}", argv, variables, taint, cure)


def _argv(hook: Hook, variables: Mapping[str, str]) -> list[str]:
    """For a hook with `args`. Nothing but this placeholder is expanded."""
    words = (hook.command, *(hook.args or ()))
    return [word.replace("${CLAUDE_PROJECT_DIR}", variables["CLAUDE_PROJECT_DIR"]) for word in words]


def _search_path(environ: Mapping[str, str]) -> list[str]:
    folders = [folder for folder in environ["PATH"].split(":") if not is_project_environment(f"{folder}/-")]
    return folders or os.defpath.split(":")


def _without_hostile_links(folder: str, taint: Taint, scratch: str) -> str:
    """A folder of PATH, or a stand-in for it if some of its programs are symlinks into a tainted folder."""
    if not (hostile := planted_code.hostile_links(folder, taint)):
        return folder
    stand_in = tempfile.mkdtemp(dir=scratch)
    for name in set(os.listdir(folder)) - set(map(os.path.basename, hostile)):
        os.symlink(f"{folder}/{name}", f"{stand_in}/{name}")
    return stand_in


def _communicate(
    argv: Sequence[str], stdin: IO[bytes], env: Mapping[str, str], timeout: float, interrupt: Interrupt
) -> Exit:
    def kill() -> None:
        with suppress(OSError):
            os.killpg(process.pid, signal.SIGKILL)

    pipe, deadline = subprocess.PIPE, time.monotonic() + timeout
    with subprocess.Popen(
        argv, stdin=stdin, stdout=pipe, stderr=pipe, cwd="/", env=env, start_new_session=True
    ) as process:
        try:
            with interrupt.on_interrupt(kill):
                output = _output(process, deadline)
        except KeyboardInterrupt:
            kill()
            raise
        if not output:
            kill()
            return None, b"", b""
    if process.returncode:
        interrupt.check()
    return process.returncode, *output


def _output(process: subprocess.Popen[bytes], deadline: float) -> tuple[bytes, bytes] | None:
    """None after a timeout. A child of the hook may keep the pipes open, and may or may not have its answer."""
    while time.monotonic() < deadline:
        status = process.poll()
        try:
            return process.communicate(timeout=0.1)
        except subprocess.TimeoutExpired as so_far:
            stdout = so_far.stdout or b""
            if status == 2 or (status is not None and stdout.rstrip().endswith(b"}")):
                return stdout, so_far.stderr or b""
    return None
