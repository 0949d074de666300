"""Our images, built from the bases that scripts/test-images makes."""

import fcntl
import os
from functools import cache

BASES = {
    "SANDBOX_WORKSPACE_BASE": os.environ.get("SANDBOX_WORKSPACE_BASE", "sandbox-test-base"),
    "SANDBOX_PROXY_BASE": os.environ.get("SANDBOX_PROXY_BASE", "sandbox-test-python"),
}


@cache
def built(kind):
    from sandbox.backends import sockets
    from sandbox.backends.docker import engine, images

    with open(__file__) as turn:  # Tests run side by side, and one build is enough.
        fcntl.flock(turn, fcntl.LOCK_EX)
        return images.ensure_built(engine.Engine(sockets.find_socket(os.environ)), kind, BASES)
