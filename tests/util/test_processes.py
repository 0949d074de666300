import os
import shutil
import signal
import subprocess

from sandbox.util import processes


def test_a_process_is_killed_only_if_its_start_time_matches():
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as process:
        start_time = processes.start_time(process.pid)
        processes.kill_process(process.pid, start_time - 1)
        assert process.poll() is None
        processes.kill_process(process.pid, start_time)
        assert process.poll() == -signal.SIGKILL


def test_a_process_name_cannot_forge_the_fields_of_its_status(tmp_path):
    (program := tmp_path / "a) Z 1 1").symlink_to(shutil.which("sh"))
    argv = [program, "-c", "echo; read _"]
    with subprocess.Popen(argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        assert processes.stat_fields(process.pid)[1] == b"%d" % os.getpid()


def test_a_memory_file_is_not_inherited():
    with open(processes.memfd(b"content"), "rb") as file:
        assert file.read() == b"content" and not os.get_inheritable(file.fileno())


def test_a_group_is_killed_unless_its_id_has_been_reused():
    with subprocess.Popen(["sleep", "60"], process_group=0) as leader:
        started = processes.start_time(leader.pid)
        processes.kill_group(leader.pid, started - 100_000)
        assert leader.poll() is None
        processes.kill_group(leader.pid, started)
        assert leader.poll() == -9
