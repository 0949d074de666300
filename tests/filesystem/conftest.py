import json
import subprocess
import sys

import pytest
from support.env import ok

from sandbox.filesystem.plan import build_mount_plan
from sandbox.policy.models import Filesystem


@pytest.fixture
def make_plan(env):
    """Build the mount plan for the scratch workspace from [filesystem] settings. Nothing is mounted."""
    return lambda **settings: build_mount_plan(Filesystem(**settings), env.work, env.environ)


@pytest.fixture
def unprivileged(env):
    """Run Python that prints JSON, in a user namespace, where file modes bind even if the tests run as root."""
    prelude = (
        "import json, os, pathlib\n"
        "from sandbox.filesystem import plan, quarantine\n"
        "from sandbox.policy.models import Filesystem\n"
        "def make_plan(**settings):\n"
        "    return plan.build_mount_plan(Filesystem(**settings), pathlib.Path.cwd(), os.environ)\n"
    )

    def run(source):
        argv = ["unshare", "--user", sys.executable, "-I", "-c", prelude + source]
        return json.loads(ok(subprocess.run(argv, env=env.environ, capture_output=True, text=True)))

    return run
