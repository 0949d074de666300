"""The limits that a user sets, and those that hold with no flags, on every backend."""

import os
import re
import resource
import uuid
from pathlib import Path

import pytest
from support.env import alive, ok, wait_for

from sandbox import Policy, Sandbox, SandboxError
from sandbox.backends.limits import cgroups

HAS_CGROUPS = os.getuid() == 0 or os.environ.get("TEST_CGROUPS") == "1"


def is_refused(backend_env, flags):
    """Without a cgroup a limit is refused, and never dropped. Root has one, as has each way in with TEST_CGROUPS=1."""
    if HAS_CGROUPS or (result := backend_env.run("true", flags=flags)).returncode == 0:
        return False
    cure = "cgroup v2" if backend_env.backend == "docker" else "allow_weaker"
    assert result.returncode == 125 and flags[0] in result.stderr and cure in result.stderr
    return True


@pytest.mark.not_on("seatbelt")
def test_the_memory_limit_is_for_the_whole_tree(backend_env):
    """Each child fits the limit alone, and keeps its memory until all of them have allocated or been killed."""
    source = """
import os, sys
count, (released, release) = int(sys.argv[1]), os.pipe()
for _ in range(count):
    allocated, allocating = os.pipe()
    if not os.fork():
        block = b"x" * (60 << 20); os.close(release); os.close(allocating); os.read(released, 1); os._exit(0)
    os.close(allocating); os.read(allocated, 1)
os.close(release)
print(*sorted({os.waitstatus_to_exitcode(os.wait()[1]) for _ in range(count)}))
"""
    if not is_refused(backend_env, flags := ["--memory", "150M"]):
        assert ok(backend_env.run("python3", "-c", source, 1, flags=flags)) == "0\n"
        result = backend_env.run("python3", "-c", source, 4, flags=flags)
        assert result.returncode == 137 if backend_env.backend == "gvisor" else ok(result) == "-9 0\n"
        assert "memory limit of 150 MiB" in result.stderr


@pytest.mark.not_on("seatbelt")
def test_the_process_limit_holds(backend_env):
    source = """
import os
released, release = os.pipe()
try:
    for processes in range(1, 41):
        if not os.fork():
            os.close(release); os.read(released, 1); os._exit(0)
except BlockingIOError:
    pass
print(processes)
"""
    if not is_refused(backend_env, flags := ["--pids", "20"]):
        assert ok(backend_env.python(source, flags)) == "20\n"
        result = backend_env.sh("for _ in $(seq 40); do sleep 60 & done", flags)
        assert result.returncode and "limit of 20 processes was reached" in result.stderr


@pytest.mark.not_on("seatbelt")
def test_the_processor_limit_holds(backend_env):
    """This reads the kernel's own quota and throttle counter, since a slow machine would pass a timing test."""
    if is_refused(backend_env, flags := ["--cpus", "0.25"]):
        return
    marker = str(uuid.uuid4())
    backend_env.start(f"exec sh -c 'echo up; while :; do :; done' {marker}", flags)
    command = alive(marker)[0]
    hierarchy = cgroups.hierarchies(command.pid)["cpu"]
    files = ["cpu.max"] if hierarchy.version == 2 else ["cpu.cfs_quota_us", "cpu.cfs_period_us"]
    assert [word for name in files for word in (hierarchy.own / name).read_text().split()] == [
        "25000",
        "100000",
    ]
    wait_for(lambda: re.search(r"nr_throttled [1-9]", (hierarchy.own / "cpu.stat").read_text()))
    if backend_env.backend == "bubblewrap":  # Its pid 1 is limited too, or the command could ptrace it.
        assert cgroups.hierarchies(command.ppid())["cpu"] == hierarchy


@pytest.mark.not_on("seatbelt", "gvisor")
@pytest.mark.slow_on("docker")
def test_a_live_sandbox_outlasts_a_command_at_the_memory_limit_and_says_why_once(backend_env):
    if is_refused(backend_env, ["--memory", "64M"]):
        return
    with Sandbox(Policy(**backend_env.settings, limits={"memory": "64M"}), backend_env.work) as box:
        server = box.spawn(["cat"])
        hog = box.run(["dd", "if=/dev/zero", "of=/dev/null", "bs=120M", "count=1"])
        assert hog.exit_code == 137 and "memory limit of 64 MiB" in hog.limits_met[0]
        after = box.run(["echo", "on"])
        assert (after.stdout, after.limits_met, server.poll()) == (b"on\n", (), None)
    guards = [
        (event["path"], event["action"]) for event in backend_env.events(box.id) if event["type"] == "guard"
    ]
    assert guards == [("--memory", "reached")]


@pytest.mark.not_on("seatbelt")
@pytest.mark.parametrize("flags", [[], ["--status-file", "/dev/null"]], ids=["alone", "supervised"])
def test_with_no_flags_a_command_is_killed_first_and_its_processes_are_capped(backend_env, flags):
    """A real fork bomb is in tests/hosts, since it would starve the other tests."""
    marker = str(uuid.uuid4())
    backend_env.start(f"exec sh -c 'echo up; read _' {marker}", flags)
    command = next(each for each in alive(marker) if each.cmdline()[:1] in (["sh"], []))
    assert Path(f"/proc/{command.pid}/oom_score_adj").read_text() == "1000\n"
    caps = [command.rlimit(resource.RLIMIT_NPROC)[1]] if command.uids().real else []
    if hierarchy := cgroups.hierarchies(command.pid).get("pids"):
        caps += (int(word) for word in cgroups.read_words(hierarchy.own / "pids.max") if word != "max")
    most = min(int(Path(f"/proc/sys/kernel/{name}").read_text()) for name in ("pid_max", "threads-max"))
    assert 1000 < min(cap for cap in caps if cap > 0) < min(most / 2 + 10, 8200 + 256 * os.cpu_count())


@pytest.mark.not_on("seatbelt")
def test_all_that_is_writable_in_memory_is_capped_at_a_quarter_of_it(backend_env):
    script = """for path in $(awk '$3 == "tmpfs" && $4 ~ /^rw/ { print $2 }' /proc/mounts); do
        [ -d $path ] && [ -w $path ] && echo $(($(stat -fc '%b * %S' $path))); done; :"""
    sizes = list(map(int, ok(backend_env.sh(script)).split()))
    assert 0 < sum(sizes) <= os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 4 + (65 << 20)
    result = backend_env.sh(
        "echo x > /dev/shm/small && dd if=/dev/zero of=/dev/shm/x bs=1M count=9", ["--disk", "8M"]
    )
    assert result.returncode == 1 and "/dev/shm holds at most 8 MiB" in result.stderr


@pytest.mark.slow_on("docker")
@pytest.mark.parametrize(
    ("target", "flags"),
    [("${TMPDIR:-/tmp}/.big", []), ("$HOME/.big", []), ("big", ["--review"])],
    ids=["tmp", "home", "held"],
)
def test_the_disk_limit_fails_a_run_that_passes_it(backend_env, target, flags):
    def write(megabytes):
        return backend_env.sh(
            f"dd if=/dev/zero of={target} bs=1048576 count={megabytes}", ["--disk", "8M", *flags]
        )

    ok(write(4))
    result = write(12)
    assert result.returncode == 125 and "disk limit of 8 MiB" in result.stderr and "--disk" in result.stderr
    assert "disk limit" in backend_env.events()[-1]["error"]


def test_the_disk_limit_stops_a_live_sandbox_that_goes_on_writing(backend_env):
    """It would end by itself at 200 MiB."""
    script = 'for n in $(seq 200); do dd if=/dev/zero of="$HOME/.$n" bs=1048576 count=1; sleep 0.05; done; touch ended'
    policy = Policy(**backend_env.settings, limits={"disk": "8M"})
    with pytest.raises(SandboxError, match="disk limit"), Sandbox(policy, backend_env.work) as box:
        box.run(["sh", "-c", script])
    assert not (backend_env.work / "ended").exists()
