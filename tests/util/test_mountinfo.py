import subprocess

from sandbox.util import mountinfo


def test_mount_points_with_escaped_characters_and_their_modes_are_read(tmp_path):
    folders = [tmp_path / "a - b\n\\040", tmp_path / "plain"]
    script = 'mkdir "$1" "$2"; mount -t tmpfs -o ro none "$1"; mount -t tmpfs none "$2"; echo; exec cat'
    argv = ["unshare", "--map-root-user", "--mount", "sh", "-ec", script, "sh", *folders]
    with subprocess.Popen(argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        assert process.stdout.readline()
        mounts = {mount.path: (mount.kind, mount.read_only) for mount in mountinfo.read(process.pid)}
    assert [mounts.get(str(folder)) for folder in folders] == [("tmpfs", True), ("tmpfs", False)]
