"""For tests of the Docker backend's users and roots."""

import os
import shlex
import stat
import subprocess
from pathlib import Path

import docker
import support.env
from support import images
from support.env import put

from sandbox.backends import sockets

BASE = images.BASES["SANDBOX_WORKSPACE_BASE"]
NOBODY = 65534
ROOT = ["--writable-root"]


def on_engine(env):
    images.built("proxy")
    env.backend, env.settings = "docker", {"backend": "docker", "image": BASE}
    env.flags = ["--backend", "docker", "--image", BASE]
    return env


def api():
    return docker.APIClient(f"unix://{sockets.find_socket(os.environ)}", version="auto")


def owners(top):
    return {path.lstat().st_uid for path in (top, *top.rglob("*"))}


def become_ordinary(env, monkeypatch):
    """From now on the command runs as `nobody`, in the group that may use the engine. Returns the caller's uid."""
    if os.getuid():
        return os.getuid()
    checkout, script = Path(__file__).resolve().parents[2], "#!/usr/bin/env -S unshare --mount sh -e\n"
    # As in scripts/test-as-user, a tmpfs replaces a closed folder above the checkout.
    if closed := [folder for folder in checkout.parents if not folder.stat().st_mode & stat.S_IXOTH]:
        here, cover = shlex.quote(str(checkout)), shlex.quote(str(closed[-1]))
        script += f"""(cd {here}; mount -t tmpfs -o mode=755 cover {cover}; umask 022; mkdir -p {here}
            mount --no-canonicalize --bind . {here})\n"""
    group = os.stat(sockets.find_socket(os.environ)).st_gid
    script += f'exec setpriv --reuid={NOBODY} --regid={NOBODY} --groups={group} {shlex.quote(support.env.COMMAND)} "$@"'
    monkeypatch.setattr(support.env, "COMMAND", str(put(env.root / "as-nobody", script, 0o755)))
    env.environ["SANDBOX_WARM"] = "0"
    subprocess.run(["chown", "-hR", f"{NOBODY}:{NOBODY}", env.root], check=True)
    return NOBODY
