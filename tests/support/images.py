"""Our images, built from the bases that scripts/test-images makes."""

import fcntl
import os
from functools import cache
from pathlib import Path

BASES = {
    "SANDBOX_WORKSPACE_BASE": os.environ.get("SANDBOX_WORKSPACE_BASE", "sandbox-test-base"),
    "SANDBOX_PROXY_BASE": os.environ.get("SANDBOX_PROXY_BASE", "sandbox-test-python"),
}
DEBIAN_ARCHIVE = Path(__file__).parents[2] / ".tools/images/debian.tar"  # For a user who has no engine.


def use_debian(env, tmp_path_factory):
    """Give a `backend_env` a plain Debian image. The tests share one cache, so that it is unpacked only once."""
    image = BASES["SANDBOX_WORKSPACE_BASE"] if env.backend == "docker" else str(DEBIAN_ARCHIVE)
    env.settings, env.flags = env.settings | {"image": image}, ["--backend", env.backend, "--image", image]
    return share_cache(env, tmp_path_factory)


def share_cache(env, tmp_path_factory):
    base = tmp_path_factory.getbasetemp()
    (shared := (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "images").mkdir(exist_ok=True)
    env.state.mkdir(0o700, parents=True, exist_ok=True)
    (env.state / "images").symlink_to(shared)
    return env


@cache
def built(kind):
    from sandbox.backends import sockets
    from sandbox.backends.docker import engine, images

    with open(__file__) as turn:  # Tests run side by side, and one build is enough.
        fcntl.flock(turn, fcntl.LOCK_EX)
        return images.ensure_built(engine.Engine(sockets.find_socket(os.environ)), kind, BASES)
