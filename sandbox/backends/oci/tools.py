"""Runs skopeo and Podman on the host, with no setting or helper program that a sandbox could have written."""

import os
import shlex
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from glob import escape, glob

from sandbox.filesystem.programs import SYSTEM_PATH, is_project_environment
from sandbox.policy.taint import Taint
from sandbox.util.errors import SandboxError

# PR_SET_PDEATHSIG, so that a download does not go on after we are killed.
_TIED = "import ctypes, os, sys; ctypes.CDLL(None).prctl(1, 9); os.execv(sys.argv[1], sys.argv[1:])"
# These often name a project's folders. The rest is passed on, since credential helpers need all sorts.
_CODE_VARIABLES = ("LD_", "PYTHON", "NODE_", "GCONV_PATH", "BASH_ENV")
_FILE_VARIABLES = (
    *(
        "REGISTRY_AUTH_FILE",
        "REGISTRIES_CONFIG_PATH",
        "CONTAINERS_REGISTRIES_CONF",
        "CONTAINERS_STORAGE_CONF",
    ),
    *("CONTAINERS_CONF", "CONTAINERS_CONF_OVERRIDE", "SSL_CERT_FILE"),
)


@contextmanager
def running(argv: list[str], taint: Taint, environ: Mapping[str, str]) -> Iterator["subprocess.Popen[bytes]"]:
    """The program, with its output in a pipe. If the block ends well, the program must too."""
    env = _environment(taint, environ)
    with (
        tempfile.TemporaryFile() as errors,
        subprocess.Popen(
            [sys.executable, "-IS", "-c", _TIED, *argv],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=errors,
            cwd="/",
            env=env,
        ) as process,
    ):
        try:
            yield process
            process.communicate()
        except SandboxError:
            with suppress(subprocess.TimeoutExpired):
                process.wait(0.3)
            if not process.returncode:  # Otherwise its own message says more.
                raise
        finally:
            process.kill()
        if process.returncode:
            errors.seek(max(errors.seek(0, os.SEEK_END) - 2000, 0))
            last = errors.read().decode(errors="replace").strip().rpartition("\n")[2]
            message = last.partition(" msg=")[2][1:-1].replace('\\"', '"') or last
            raise SandboxError(f"{os.path.basename(argv[0])} failed: {message or process.returncode}")


def output(argv: list[str], taint: Taint, environ: Mapping[str, str]) -> bytes:
    with running(argv, taint, environ) as process:
        assert process.stdout
        return process.stdout.read()


def _environment(taint: Taint, environ: Mapping[str, str]) -> dict[str, str]:
    """Their settings choose the server that an image comes from and a login goes to, and name programs to run."""
    for path in _settings(environ):
        if os.path.isfile(path) and taint.is_hostile(path):
            raise SandboxError(
                f"{path} decides how images are fetched, and lies where a sandbox could have written it\n"
                f"read the file and accept it: sandbox trust {shlex.quote(path)}"
            )
    folders = filter(os.path.isabs, (*environ.get("PATH", "").split(":"), *SYSTEM_PATH))
    clean = (path for path in folders if not _may_hold_planted_program(path, taint))
    kept = {name: value for name, value in environ.items() if not name.startswith(_CODE_VARIABLES)}
    return kept | {"PATH": ":".join(dict.fromkeys(clean))}


def _may_hold_planted_program(folder: str, taint: Taint) -> bool:
    helpers = glob(f"{escape(folder)}/docker-credential-*")
    return is_project_environment(folder) or any(map(taint.is_hostile, (folder, *helpers)))


def _settings(environ: Mapping[str, str]) -> Iterator[str]:
    """Relative paths start at the programs' working folder."""
    home = environ.get("HOME", "")
    for parent in filter(
        None, {f"{home}/.config", *map(environ.get, ("XDG_CONFIG_HOME", "XDG_RUNTIME_DIR"))}
    ):
        for pattern in ("*.conf", "*.json", "*.d/*", "certs.d/*/*"):
            yield from glob(f"{escape(os.path.join('/', parent))}/containers/{pattern}")
    docker = environ.get("DOCKER_CONFIG") or f"{home}/.docker"
    named = (f"{docker}/config.json", f"{home}/.dockercfg", *map(environ.get, _FILE_VARIABLES))
    yield from (os.path.join("/", path) for path in named if path)
