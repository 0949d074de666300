import socket
import subprocess
import sys


def test_an_owner_whose_starter_has_died_ends_without_a_traceback():
    ours, theirs = socket.socketpair()
    ours.close()
    code = "import os, sys; from sandbox.runtime.owner.process import own; own(int(sys.argv[1]), os.dup(2))"
    with theirs:
        argv = [sys.executable, "-c", code, str(theirs.fileno())]
        done = subprocess.run(argv, pass_fds=[theirs.fileno()], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
