"""What only gVisor could get wrong: its cache of files, the host's pipes and sockets, and the processes around it."""

import os
import socket
import subprocess
from pathlib import Path

import psutil
import pytest
from support import images
from support.env import COMMAND, SECRET, ok, put, wait_for
from support.named import Named

from sandbox import Policy, Sandbox


def test_a_guard_that_is_added_later_holds_for_files_that_gvisor_has_open(gvisor_env):
    """The FIFO is gVisor's own, so it never forgets that folder."""
    put(gvisor_env.home / ".config/sandbox/config.toml", 'filesystem.protect = ["kept-*"]')
    box = Named(gvisor_env).up()
    ok(box.sh("mkdir kept-dir; mkfifo kept-dir/fifo; echo one | tee kept-file kept-dir/tasks.json plain"))
    box.sh("echo two | tee kept-file kept-dir/tasks.json plain; chmod 777 kept-file")
    files = [gvisor_env.work / name for name in ("kept-file", "kept-dir/tasks.json", "plain")]
    assert [path.read_text() for path in files] == ["one\n", "one\n", "two\n"]
    assert not files[0].stat().st_mode & 0o111


def test_a_guard_that_is_added_later_holds_below_a_folder_that_gvisor_has_open(gvisor_env):
    box, work = Named(gvisor_env).up(), gvisor_env.work
    ok(box.sh("mkdir -p a/b; mkfifo a/b/fifo"))
    put(work / "a/b/.env", SECRET)
    gvisor_env.host("git init -q a/b")
    result = box.sh(
        "cat a/b/.env; touch a/b/.git/hooks/x && echo wrote; mv a z && echo moved; touch a/b/plain"
    )
    assert ok(result) == "" and (work / "a/b/plain").exists()


def test_each_side_sees_the_others_changes_at_once(gvisor_env):
    path = put(gvisor_env.work / "file", "one")
    with Sandbox(Policy(backend="gvisor"), gvisor_env.work) as box:
        assert box.run(["cat", "file", "new"]).stdout == b"one"
        put(path, "longer"), put(gvisor_env.work / "new", "!")
        assert box.run(["cat", "file", "new"]).stdout == b"longer!"
        box.spawn(["sh", "-c", "exec 3>> file; printf ' still' >&3; echo; sleep 60"]).read(30)
        assert path.read_text() == "longer still"


@pytest.mark.parametrize("has_grant", [False, True])
def test_a_host_socket_that_appears_later_is_out_of_reach(gvisor_env, has_grant):
    """With no grant gVisor opens no socket of the host, so there is not even a moment before it is hidden."""

    def listen(path):
        server = gvisor_env.cleanup.enter_context(socket.socket(socket.AF_UNIX))
        server.bind(str(path))
        server.listen()
        return path

    def connects(path):
        source = f"import socket; socket.socket(socket.AF_UNIX).connect({str(path)!r})"
        return not box.run(["python3", "-c", source]).exit_code

    granted = [str(listen(gvisor_env.root / "granted"))] * has_grant
    with Sandbox(Policy(backend="gvisor", filesystem={"sockets": granted}), gvisor_env.work) as box:
        waiting = box.spawn(["cat"])
        later = listen(gvisor_env.work / "later")
        if has_grant:
            wait_for(lambda: any(event["type"] == "guard" for event in gvisor_env.events(box.id)))
        else:  # The monitor cannot find this one.
            later = later.rename(gvisor_env.work / "renamed")
        assert not connects(later) and all(map(connects, granted)) and waiting.poll() is None


def test_a_pipe_that_others_share_stays_blocking_and_can_be_opened_by_name(gvisor_env):
    read_end, write_end = os.pipe()
    with open(read_end) as output, open(write_end, "w") as shared:
        argv = [COMMAND, *gvisor_env.exec_args("sh", "-c", "echo named > /dev/stdout")]
        subprocess.run(argv, stdin=subprocess.DEVNULL, stdout=shared, check=True)
        assert os.get_blocking(write_end) and output.readline() == "named\n"


def test_a_symlink_is_listed_without_complaint_whatever_is_granted(gvisor_env):
    result = gvisor_env.sh("ln -s target link; ls -l link", ["--read", "/"])
    assert "link -> target" in ok(result) and "ls:" not in result.stderr


def test_the_only_user_has_its_own_ids(gvisor_env):
    script = "touch made; echo $(id -u):$(id -g) $(stat -c %u:%g made); grep CapEff /proc/self/status"
    assert ok(gvisor_env.sh(script, ["--user", "1234:99"])).split() == [
        "1234:99",
        "1234:99",
        "CapEff:",
        "0" * 16,
    ]
    assert (gvisor_env.work / "made").stat().st_uid == os.getuid()


def test_the_processes_around_gvisor_have_little_to_give_it(gvisor_env):
    gvisor_env.start("echo up; read _")
    around = gvisor_env.launcher().children(recursive=True)
    [gofer] = [each for each in around if each.cmdline()[:1] == ["runsc-gofer"]]
    tree, bridge = Path(f"/proc/{gofer.pid}/root/tree"), gofer.parent().parent()
    assert os.listdir(tree / "proc") == os.listdir(tree / "dev") == [] and os.listdir(tree / "usr")
    status = Path(f"/proc/{bridge.pid}/status").read_text()
    assert "CapPrm:\t0000000000000400" in status and "Seccomp:\t2" in status
    gvisor_env.launcher().kill()
    outer = [bridge, *bridge.children(recursive=True)] if bridge.is_running() else []
    assert not psutil.wait_procs([gofer, *outer], 30)[1]


@pytest.mark.slow
def test_an_image_needs_no_shell_and_none_of_its_code_runs_outside_the_filter(gvisor_env, tmp_path_factory):
    env = images.use_debian(gvisor_env, tmp_path_factory)
    source = """#include <stdio.h>
        #include <sys/prctl.h>
        __attribute__((constructor)) void note() {
            FILE *log = fopen("/loaded", "a"); fprintf(log, "%d", prctl(PR_GET_SECCOMP)); fclose(log); }"""
    put(env.work / "note.c", source)
    env.host("gcc -shared -fPIC note.c -o note.so")
    box = Named(env).up("--writable-root")
    ok(
        box.sh(
            "cp note.so /; ln -sf /dev/zero /etc/localtime; echo /note.so > /etc/ld.so.preload; rm /bin/*sh"
        )
    )
    ok(box.cli("stop"))
    ok(box.cli("up"))
    assert set(ok(env.cli("exec", "--in", "dev", "--", "cat", "/loaded"))) == {"2"}


@pytest.mark.slow
def test_another_user_can_open_its_streams_by_name_and_loses_no_output(gvisor_env, tmp_path_factory):
    env = images.use_debian(gvisor_env, tmp_path_factory)
    script = "cat /dev/stdin > /dev/stderr; ls -A /dev/shm; dd if=/dev/zero of=/dev/stdout bs=1M count=1 status=none"
    with Sandbox(Policy(**env.settings, filesystem={"writable_root": True}), env.work) as box:
        result = box.run(["sh", "-c", script], input=b"in", user="nobody")
    assert (result.stdout, result.stderr) == (bytes(1 << 20), b"in")
