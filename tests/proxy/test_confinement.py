"""The process that parses a sandbox's bytes can reach little else."""

import errno
import json
import resource
import subprocess
import sys
from pathlib import Path

import pytest
from sandbox_first_proxy import confinement, limits
from support import sbpl
from support.env import SECRET, ok

# Confines itself as the proxy or an addon does, and then tries each thing. It prints the error numbers.
TRIAL = """
import fcntl, json, mmap, os, resource, socket, sys, threading
from sandbox_first_proxy import confinement
for_addon, private, log_path = json.loads(sys.argv[1])
log = os.open(log_path, os.O_RDWR | os.O_APPEND)
confinement.prepare(for_addon)
confinement.limit_resources()
confinement.leave_file_system(None, for_addon)
confinement.filter_system_calls(for_addon)
tries = {
    "read Python's library": lambda: open(os.__file__).read(),
    "start a thread": lambda: threading.Thread(target=int).start(),
    "append to the log": lambda: os.write(log, b"more"),
    "make a TCP socket": socket.socket,
    "read home": lambda: open(private).read(),
    "read /etc": lambda: open("/etc/passwd").read(),
    "read /proc": lambda: os.listdir("/proc"),
    "create a file": lambda: open("/new", "w"),
    "truncate the log": lambda: os.ftruncate(log, 0),
    "stop appending": lambda: fcntl.fcntl(log, fcntl.F_SETFL, 0),
    "map the log": lambda: mmap.mmap(log, 1),
    "make a unix socket": lambda: socket.socket(socket.AF_UNIX),
    "make a datagram pair": lambda: socket.socketpair(type=socket.SOCK_DGRAM),
    "make a UDP socket": lambda: socket.socket(type=socket.SOCK_DGRAM),
    "fork": lambda: os.fork() or os._exit(0),
    "signal": lambda: os.kill(os.getppid(), 0),
    "leave the root": lambda: os.chroot("/"),
    "lift the memory cap": lambda: resource.setrlimit(resource.RLIMIT_CORE, (0, 0)),
    "take 2 GiB": lambda: bytearray(2 << 30),
}
worked = []
for name, attempt in tries.items():
    try:
        attempt()
        worked.append(name)
    except (OSError, ValueError, MemoryError):
        pass
print(json.dumps(worked))
"""


def status_of(process):
    lines = Path(f"/proc/{process.pid}/status").read_text().splitlines()
    return dict(line.split(":\t", 1) for line in lines if ":\t" in line)


def memory_of(process):
    """All that the process can write to, which is where any secret would be."""
    regions = []
    with open(f"/proc/{process.pid}/mem", "rb", buffering=0) as memory:
        for line in Path(f"/proc/{process.pid}/maps").read_text().splitlines():
            if line.split()[1].startswith("rw"):
                start, end = (int(number, 16) for number in line.split()[0].split("-"))
                memory.seek(start)
                regions.append(memory.read(end - start))
    return b"".join(regions)


@pytest.mark.parametrize("for_addon", [False, True], ids=["proxy", "addon"])
def test_a_confined_process_can_do_its_job_and_nothing_else(env, for_addon):
    (log := env.root / "log").write_text("first ")
    argument = json.dumps([for_addon, str(env.home / ".ssh/id_ed25519"), str(log)])
    worked = json.loads(
        ok(subprocess.run([sys.executable, "-c", TRIAL, argument], capture_output=True, text=True))
    )
    job = ["read Python's library", "start a thread", "append to the log"]
    assert worked == job + ["make a TCP socket"] * (not for_addon)
    assert log.read_text() == "first more"


@pytest.mark.parametrize("warm", ["1", "0"])
def test_a_runs_proxy_is_confined(env, origin, warm):
    env.environ["SANDBOX_WARM"] = warm
    env.start(f"curl -s {origin.url}; echo; read _", origin.flags)
    proxy = env.proxy()
    status, root = status_of(proxy), Path(f"/proc/{proxy.pid}/root")
    assert (status["Seccomp"], status["NoNewPrivs"], int(status["CapPrm"], 16)) == ("2", "1", 0)
    assert proxy.rlimit(resource.RLIMIT_AS) == (limits.MAX_MEMORY_BYTES,) * 2
    assert proxy.rlimit(resource.RLIMIT_CORE) == (0, 0)
    assert not any(Path(f"{root}{path}").exists() for path in (env.home, "/proc", "/etc/passwd", "/usr/bin"))
    with pytest.raises(OSError) as refusal:
        Path(f"{root}{Path(json.__file__).parent}/planted.py").touch()
    assert refusal.value.errno == errno.EROFS


@pytest.mark.parametrize("warm", ["1", "0"])
def test_the_proxy_holds_only_the_secrets_that_it_needs(env, origin, warm):
    others = {"UNRELATED": "fake-unrelated-7f3a91", "UNREACHABLE": "fake-unreachable-40be17"}
    env.environ |= others | {"SANDBOX_WARM": warm}
    secrets = ["--secret", f"SERVICE_TOKEN@{origin.name}", "--secret", "UNREACHABLE@other.test"]
    process = env.start(
        f"curl -s {origin.url}/{others['UNREACHABLE']}; echo; read _", [*origin.flags, *secrets]
    )
    [proxy] = env.confined()
    memory, signing_key = memory_of(proxy), (env.state / "seal-key.der").read_bytes()[-32:]
    assert SECRET.encode() in memory
    assert signing_key not in memory and others["UNRELATED"].encode() not in memory
    process.communicate("\n")
    assert others["UNREACHABLE"] not in json.dumps(env.events()) and len(origin.requests) == 1


def test_a_secret_whose_hosts_are_not_allowed_is_withheld_from_the_proxy(env, origin):
    env.start(f"curl -s {origin.url}; echo; read _", [*origin.flags, "--secret", "SERVICE_TOKEN@other.test"])
    [proxy] = env.confined()
    assert SECRET.encode() not in memory_of(proxy)


@pytest.mark.parametrize("for_addon", [False, True])
def test_the_profile_for_macos_is_well_formed_and_denies_by_default(for_addon):
    forms = sbpl.parse(confinement.seatbelt_profile(["/a", "/b"], for_addon)[0])
    assert forms[1] == ["deny", "default"]
    assert ("network-outbound" in str(forms)) != for_addon and "file-write" not in str(forms)
