"""Limits under systemd and cgroup v2. `scripts/test-hosts systemd` runs this as root in a throwaway guest.

It fills the machine's memory and process table, so it is named for pytest not to collect it anywhere else.
The user `dev` is logged in, and `ci` is not.
"""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from support.env import COMMAND, TIMEOUT_SECONDS, ok, put, wait_for

CGROUPS = Path("/sys/fs/cgroup")
FILL = "dd if=/dev/zero of=/dev/null bs={}M count=1 status=none; echo status $?"
FORK_ALL = """#include <stdio.h>
#include <unistd.h>
int main(void) {
    int count = 0;
    for (int pid; count < 20000 && (pid = fork()) >= 0; count++) if (!pid) pause();
    perror("fork failed");
    printf("%d\\n", count);
    return 1;
}"""


@pytest.fixture
def service():
    """Runs a line of shell in a system service, in a new home. There `x` is `sandbox exec`."""
    home = Path(ok(run("mktemp", "-d", "/var/tmp/home-XXXXXX")).strip())
    (home / "project").mkdir()

    def service(user, script, *properties):
        ok(run("chown", "-R", user, home))
        options = [f"--property={each}" for each in (f"WorkingDirectory={home}/project", *properties)]
        variables = [f"--setenv={each}" for each in (f"HOME={home}", "SANDBOX_WARM=0")]
        put(home / "script", f'x() {{ {COMMAND} exec "$@"; }}\n{script}')
        return run(
            "systemd-run", "-qPG", "--wait", f"--uid={user}", *options, *variables, "sh", home / "script"
        )

    service.home = home
    yield service
    wait_for(lambda: not [name for _, names, _ in os.walk(CGROUPS) for name in names if "sandbox-" in name])


def run(*argv):
    return subprocess.run(
        argv, capture_output=True, text=True, stdin=subprocess.DEVNULL, timeout=TIMEOUT_SECONDS
    )


@pytest.mark.parametrize(("user", "properties"), [("ci", ["Delegate=yes"]), ("dev", []), ("root", [])])
def test_only_the_process_at_the_memory_limit_dies_and_the_user_is_told(service, user, properties):
    result = service(
        user, f"x --memory 48M sh -c '{FILL.format(9)}; {FILL.format(90)}; sleep 4; echo on'", *properties
    )
    assert ok(result) == "status 0\nstatus 137\non\n" and "memory limit of 48 MiB" in result.stderr


def test_a_service_with_no_cgroup_to_use_is_refused_and_told_what_it_needs(service):
    result = service("ci", "x --memory 48M touch ran")
    assert result.returncode == 125 and "Delegate=yes" in result.stderr
    assert not (service.home / "project/ran").exists()


@pytest.mark.parametrize(
    ("user", "flags", "properties"),
    [
        ("dev", "--pids 50", []),
        ("dev", "--cpus 1", []),
        ("dev", "--memory 1G", []),
        ("root", "--memory 1G", []),
        ("ci", "--memory 1G", ["Delegate=yes"]),
    ],
)
def test_no_flag_lifts_a_services_own_memory_limit(service, user, flags, properties):
    script = f"x {flags} sh -c '{FILL.format(9)}; {FILL.format(300)}'"
    result = service(user, script, "MemoryMax=200M", "OOMPolicy=continue", *properties)
    assert ok(result) == "status 0\nstatus 137\n" and "--memory" not in result.stderr


@pytest.mark.parametrize(("user", "flags"), [("dev", "--pids 50"), ("root", "--pids 50"), ("root", "")])
def test_a_process_limit_leaves_the_sandbox_in_its_service_and_the_service_as_it_was(service, user, flags):
    own = f"{CGROUPS}$(cut -d: -f3 /proc/self/cgroup)"
    script = f"x {flags} cat /proc/self/cgroup; cat {own}/cgroup.type {own}/cgroup.subtree_control"
    assert ok(service(user, script, "MemoryMax=1G")) == "0::/\ndomain\n"


def test_roots_process_limit_outlasts_a_reload_of_systemd(service):
    inside = "touch up; until [ -e go ]; do sleep 1; done; for n in $(seq 30); do sleep 60 & done"
    outside = "until [ -e up ]; do sleep 1; done; systemctl daemon-reload; x true; touch go; wait $!"
    result = service("root", f"x --pids 20 sh -c '{inside}' & {outside}")
    assert result.returncode and "limit of 20 processes was reached" in result.stderr


def test_a_limit_that_cannot_be_copied_is_not_left(service):
    result = service("dev", "x --memory 1G touch ran", "AllowedCPUs=0")
    assert result.returncode == 125 and "Delegate=yes" in result.stderr
    assert not (service.home / "project/ran").exists()


def test_a_delegated_service_runs_several_at_once_and_does_not_nest_deeper_with_each(service):
    script = "for flag in '--memory 99M' '--pids 30' '--cpus 1'; do x $flag echo ran & done; wait"
    lines = ok(
        service(
            "ci",
            f"{script}; x --memory 99M cat /proc/self/cgroup /dev/null; cat /proc/self/cgroup",
            "Delegate=yes",
        )
    )
    assert lines.count("ran\n") == 3 and lines.endswith(".service/launcher\n")


def test_roots_runs_with_and_without_a_limit_can_overlap_and_leave_the_service_as_it_was(service):
    script = f"""x sh -c 'touch up; until [ -e go ]; do sleep 1; done' & until [ -e up ]; do sleep 1; done
        x --memory 48M sh -c '{FILL.format(90)}'; touch go; wait
        cat {CGROUPS}$(cut -d: -f3 /proc/self/cgroup)/cgroup.type"""
    assert ok(service("root", script, "Delegate=yes")) == "status 137\ndomain\n"


@pytest.mark.parametrize("user", ["ci", "root"])
def test_with_no_flags_a_fork_bomb_leaves_room_for_others(service, user):
    put(service.home / "project/fork.c", FORK_ALL)
    result = service(user, "gcc fork.c && x ./a.out", "TasksMax=2400")
    assert 1190 <= int(result.stdout) <= 1200 and "limit of 1200 processes was reached" in result.stderr


def test_with_no_flags_the_kernel_kills_the_sandbox_before_a_larger_process(service):
    total = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") >> 20
    holder = f"import sys; block = b'x' * ({total * 6 // 10} << 20); print(flush=True); sys.stdin.read()"
    with subprocess.Popen(
        [sys.executable, "-c", holder], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as larger:
        larger.stdout.readline()
        result = service(
            "ci", f"x dd if=/dev/zero of=/dev/null bs={total // 2}M count=1", "OOMPolicy=continue"
        )
        assert larger.poll() is None
    assert result.returncode == 137 and "ran out of memory" in result.stderr


def test_doctor_fails_where_exec_does_with_a_read_only_home(service):
    ok(service("ci", "x true"))
    script = f"x true; echo $?; {COMMAND} doctor; echo $?"
    lines = service("ci", script, f"ReadOnlyPaths={service.home}").stdout.splitlines()
    assert lines[0] == lines[-1] == "125" and any("Read-only file system" in line for line in lines)
