"""When bubblewrap cannot start, the error names the cause."""

import subprocess

import pytest
from support.env import COMMAND, put

from sandbox.backends.bubblewrap.diagnosis import diagnose
from sandbox.util.errors import UnavailableError


def test_where_namespaces_are_barred_nothing_runs_and_the_cause_is_named(env):
    barred = ["bwrap", "--dev-bind", "/", "/", "--unshare-user", "--disable-userns"]
    command = [*barred, COMMAND, "exec", "--backend=bubblewrap", "touch", "ran"]
    result = subprocess.run(command, env=env.environ, capture_output=True, text=True)
    assert result.returncode == 125 and "namespaces" in result.stderr and not (env.work / "ran").exists()


@pytest.mark.parametrize(
    ("stderr", "sysctl", "hint"),
    [
        (
            "setting up uid map: Permission denied",
            "kernel/apparmor_restrict_unprivileged_userns",
            "apparmor_parser",
        ),
        ("Can't mount proc on /newroot/proc: Operation not permitted", "other", "systempaths=unconfined"),
        ("Unknown option --perms", "other", "0.5 or later"),
    ],
)
def test_each_known_failure_has_its_hint(tmp_path, stderr, sysctl, hint):
    put(tmp_path / sysctl, "1\n")
    error = diagnose(f"bwrap: {stderr}", "/usr/bin/bwrap", tmp_path)
    assert isinstance(error, UnavailableError) and hint in str(error)
