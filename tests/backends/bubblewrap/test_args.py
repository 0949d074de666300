"""What each kind of mount becomes in a running sandbox."""

import json
import os
import subprocess

from support.env import COMMAND, SECRET, ok, put

READ_ONLY = """import json, os, sys
print(json.dumps({path: bool(os.statvfs(path).f_flag & os.ST_RDONLY) for path in sys.argv[1:]}))"""


def test_only_writable_grants_and_scratch_folders_are_mounted_writable(env):
    granted = put(env.root / "granted/file", "").parent
    put(env.work / "vault/key", SECRET)
    put(env.work / "key.pem", SECRET)
    expected = dict.fromkeys(["/", "/usr", "/.sandbox", str(granted), "vault", "key.pem"], True)
    expected |= dict.fromkeys([".", "/tmp", str(env.home)], False)
    flags = ["--read", granted, "--hide", "vault", "--hide", "key.pem"]
    assert json.loads(ok(env.run("python3", "-c", READ_ONLY, *expected, flags=flags))) == expected


def test_for_root_proc_and_the_device_nodes_are_read_only(env):
    """Root owns these, so it needs no capability to write a sysctl or to chmod the host's /dev/null."""
    devices = [f"/dev/{name}" for name in ("null", "zero", "full", "random", "urandom", "tty")]
    expected = dict.fromkeys(["/proc", *devices], True) | {"/dev/shm": False}
    as_root = ["unshare", "--map-root-user"] if os.getuid() else []
    source = f"open('/dev/null', 'w').write('still usable')\n{READ_ONLY}"
    argv = [*as_root, COMMAND, *env.exec_args("python3", "-c", source, *expected)]
    environ = env.environ | {"SANDBOX_WARM": "0"}
    assert json.loads(ok(subprocess.run(argv, env=environ, capture_output=True, text=True))) == expected


def test_a_hidden_folder_cannot_be_listed_and_a_hidden_file_is_empty(env):
    for name in ("vault/key", "key.pem", "open/key"):
        put(env.work / name, SECRET)
    script = "for name in vault open; do ls $name >/dev/null 2>&1 && echo $name; done; stat -c %s key.pem"
    assert ok(env.sh(script, ["--hide", "vault", "--hide", "key.pem"])) == "open\n0\n"


def test_a_hidden_folder_above_the_workspace_cannot_be_listed_or_changed(env):
    env.work = put(env.root / "granted/hidden/project/a", "").parent
    script = "ls; ls ../..; chmod 755 .. 2>/dev/null; ls .. 2>/dev/null || echo closed"
    flags = ["--read", env.root / "granted", "--hide", env.work.parent]
    assert ok(env.sh(script, flags)).split() == ["a", "hidden", "closed"]
