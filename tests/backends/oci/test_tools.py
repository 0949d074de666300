import subprocess
import sys

import pytest
from support.env import alive, ok, put, sandbox_writing, wait_for

from sandbox.backends.oci import tools
from sandbox.policy.taint import Taint
from sandbox.util.errors import SandboxError


@pytest.mark.parametrize(
    "name",
    [
        ".config/containers/registries.conf",
        ".config/containers/registries.conf.d/a.conf",
        ".docker/config.json",
    ],
)
def test_skopeo_takes_no_setting_that_a_sandbox_could_write(env, name):
    setting = put(env.home / name, "")
    assert tools.output(["/bin/echo"], Taint(), env.environ) == b"\n"
    with sandbox_writing(setting.parent), pytest.raises(SandboxError, match=f"sandbox trust {setting}"):
        tools.output(["/bin/echo"], Taint(), env.environ)
    ok(env.cli("trust", setting))
    assert tools.output(["/bin/echo"], Taint(), env.environ) == b"\n"


def test_skopeo_finds_no_program_or_library_in_a_workspace(env):
    (env.home / "linked").mkdir()
    (env.home / "linked/docker-credential-x").symlink_to(put(env.work / "helper", "", 0o755))
    path = f"{env.work}/bin:bin::{env.home}/linked:{env.home}/bin"
    environ = env.environ | {"PATH": path, "LD_LIBRARY_PATH": str(env.work), "CLOUD_PROFILE": "a"}
    argv = ["/bin/sh", "-c", "echo $CLOUD_PROFILE $LD_LIBRARY_PATH $PATH"]
    seen = tools.output(argv, Taint([str(env.work)]), environ).decode()
    assert seen.startswith(f"a {env.home}/bin:/usr/local/bin:")


def test_a_download_ends_with_its_launcher(env):
    marker = str(env.root)
    argv = ["/bin/sh", "-c", "read a <$0/fifo", marker]
    source = f"from sandbox.backends.oci import tools; tools.output({argv}, tools.Taint(), {{}})"
    env.host(f"mkfifo {marker}/fifo")
    with subprocess.Popen([sys.executable, "-c", source]) as launcher:
        [child] = wait_for(lambda: [each for each in alive(marker) if each.info["cmdline"][0] == "/bin/sh"])
        env.cleanup.callback(lambda: alive(marker) and child.kill())
        launcher.kill()
    wait_for(lambda: not alive(marker), 5)
