"""What a helper process inherits. The parent is a fresh Python, since pytest's process may have threads."""

import json
import os
import subprocess
import sys

from support.env import SECRET, TIMEOUT_SECONDS, ok

from sandbox.util import fork

REPORT = """
import json, os, sys
def report(fd):
    names = [f"/proc/self/fd/{n}" for n in range(256) if n != fd]
    os.write(fd, json.dumps({
        "descriptors": [os.readlink(name) for name in names if os.path.lexists(name)],
        "cwd": os.getcwd(),
        "own session": os.getsid(0) == os.getpid(),
        "forked": "sandbox" in sys.modules,
        "isolated": bool(sys.flags.isolated),
        "token": os.environ.get("SERVICE_TOKEN"),
    }).encode())
"""
PARENT = """
from sandbox.util import fork
os.set_inheritable(os.open(sys.executable, os.O_RDONLY), True)
read_fd, write_fd = os.pipe()
fork.start(lambda: report(write_fd), ["-c", f"{sys.argv[1]}report({write_fd})"], [write_fd])
os.close(write_fd)
print(os.read(read_fd, 65536).decode())
"""
# `_thread` stands in for a native library: `threading` does not count the threads that it starts.
THREAD = "import _thread, time; _thread.start_new_thread(time.sleep, (60,))"
CLEAN = {"descriptors": ["/dev/null"] * 3, "cwd": "/", "own session": True}


def helper_report(tmp_path, setup=""):
    argv = [sys.executable, "-c", REPORT + setup + PARENT, REPORT]
    options = {"capture_output": True, "text": True, "input": "", "timeout": TIMEOUT_SECONDS}
    return json.loads(ok(subprocess.run(argv, cwd=tmp_path, env={"SERVICE_TOKEN": SECRET}, **options)))


def test_a_forked_helper_keeps_no_descriptor_folder_or_session(tmp_path):
    assert helper_report(tmp_path).items() >= (CLEAN | {"forked": True}).items()


def test_with_threads_a_helper_is_an_isolated_python_that_inherits_nothing(tmp_path):
    assert helper_report(tmp_path, THREAD) == CLEAN | {"forked": False, "isolated": True, "token": None}


def test_a_helper_loads_no_library_from_a_folder_that_a_sandbox_could_write(tmp_path, monkeypatch):
    own = os.path.realpath(f"{sys.base_prefix}/lib")
    monkeypatch.setenv("LD_LIBRARY_PATH", f"{tmp_path}:{own}:relative:{tmp_path}/missing:")
    read_fd, write_fd = os.pipe()
    source = f"import os; os.write({write_fd}, os.environb[b'LD_LIBRARY_PATH'])"
    end = fork.start(None, ["-c", source], [write_fd])
    os.close(write_fd)
    with open(read_fd) as pipe:
        assert pipe.read() == own
    end()
