"""The plan, and each of bubblewrap's isolation options."""

import os
import select
import subprocess

from support.env import SECRET, ok

from sandbox.backends.bubblewrap.backend import _ISOLATION

NAMESPACES = [f"/proc/self/ns/{name}" for name in ("user", "pid", "ipc", "uts", "cgroup", "net", "mnt")]
# The options alone. In a real launch, later checks would refuse to run without some of them.
BARE_BWRAP = ["bwrap", *(arg for step in _ISOLATION for arg in step.args), "--ro-bind", "/", "/"]


def shared_with_the_host(output):
    pairs = zip(NAMESPACES, output.split(), strict=True)
    return [path for path, namespace in pairs if namespace == os.readlink(path)]


def test_a_dry_run_prints_the_plan_and_does_nothing(env):
    plan = ok(env.run("touch", "ran", flags=["--dry-run", "-e", "SERVICE_TOKEN"]))
    assert f"--bind {env.work}" in plan and "SERVICE_TOKEN" in plan and SECRET not in plan
    assert not list(env.work.iterdir()) and not list(env.state.glob("runs/*"))


def test_the_isolation_options_unshare_every_namespace():
    readlink = ["readlink", *NAMESPACES]
    assert shared_with_the_host(subprocess.check_output(readlink, text=True)) == NAMESPACES
    assert shared_with_the_host(subprocess.check_output([*BARE_BWRAP, *readlink], text=True)) == []


def test_a_command_shares_no_namespace_with_the_host(env):
    assert shared_with_the_host(ok(env.run("readlink", *NAMESPACES))) == []


def test_a_command_is_not_in_the_launchers_session(env):
    """A session whose leader is outside the pid namespace has the id 0."""
    assert int(ok(env.python("import os; print(os.getsid(0))"))) != 0


def test_the_sandbox_dies_with_its_parent_without_the_watchdog():
    argv = ["sh", "-c", '"$@"; :', "parent", *BARE_BWRAP, "cat"]
    with subprocess.Popen(argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0) as parent:
        parent.stdin.write(b"up\n")
        assert parent.stdout.readline() == b"up\n"
        parent.kill()
        assert select.select([parent.stdout], [], [], 10)[0] and parent.stdout.read() == b""
