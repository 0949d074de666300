"""Whose the files are, for root and for an ordinary user with and without subordinate ids."""

import json
import os
import pwd
import subprocess
import sys
from pathlib import Path

import pytest
from support import oci
from support.env import COMMAND, put
from support.oci import Image, file, folder
from support.records import ROOT

FIRST = 1_900_000_000
NOBODY = pwd.getpwnam("nobody")
IMAGE = Image(
    [
        *oci.accounts(),
        file("home/app/secret", "s", 0o600, uid=1000, gid=1001),
        oci.hard_link("same", "home/app/secret"),
    ],
    [
        folder("closed", 0, uid=7, gid=8),
        file("closed/x", "x", 0),
        file("far", uid=10**9),
        oci.symlink("link", "far"),
    ],
    [file("closed/y", "y"), file("closed/.wh.x")],
)
PREPARE = """
import contextlib, os, sys
from sandbox.backends.oci import cache
print(cache.prepare(*sys.argv[1:], cache.Taint(), os.environ, os.getcwd(), contextlib.ExitStack(), None)[0].root)
"""
# As in scripts/test-as-user, a tmpfs replaces a closed folder above the checkout.
AS_NOBODY = """
as="setpriv --reuid=nobody --regid=nogroup --clear-groups"
for kind in uid gid; do mount --bind "$HOME/ids" /etc/sub$kind; done
folder=$PWD
while folder=${folder%/*} && [ -n "$folder" ]; do $as test -x "$folder" || closed=$folder; done
if [ -n "$closed" ]; then
    mount -t tmpfs -o mode=755 cover "$closed"; mkdir -p -m 755 "$PWD"; mount --no-canonicalize --bind . "$PWD"
fi
cd "$HOME/project"; exec $as "$@"
"""


def as_nobody(env, has_ids, *argv):
    put(env.home / "ids", f"nobody:{FIRST}:65536\n" * has_ids)
    environ = env.environ | {"SANDBOX_WARM": "0"}
    command = ["unshare", "--mount", "sh", "-ec", AS_NOBODY, "sh", *argv]
    return subprocess.run(command, cwd=ROOT, env=environ, capture_output=True, text=True)


def tree(env, has_ids, name, account):
    result = as_nobody(env, has_ids, sys.executable, "-c", PREPARE, name, account)
    assert result.returncode == 0, result.stderr
    return Path(result.stdout.strip())


@pytest.fixture
def archive(env):
    name = IMAGE.oci_archive(env.work / "image.tar")
    env.host(f"chown -R nobody:nogroup {env.root}")
    return name


def owners(root, *names):
    return [((status := (root / name).lstat()).st_uid, status.st_gid) for name in names]


def described(root):
    statuses = {name: (root / name).lstat() for name in oci.names_in(root)}
    return {
        name: (each.st_mode, each.st_nlink, each.st_size, each.st_mtime_ns) for name, each in statuses.items()
    }


def test_with_subordinate_ids_each_account_gets_a_tree_with_the_real_owners(env, archive):
    caller, names = (NOBODY.pw_uid, NOBODY.pw_gid), (".", "link", "home/app/secret", "closed")
    roots = tree(env, True, archive, "root")
    assert owners(roots, *names) == [caller, caller, (FIRST + 1000, FIRST + 1001), (FIRST + 7, FIRST + 8)]
    assert owners(roots, "far") == [(FIRST + 65534, NOBODY.pw_gid)]
    os.unlink(archive)
    apps = tree(env, True, IMAGE.digest, "app")
    assert owners(apps, *names) == [(FIRST, FIRST), (FIRST, FIRST), caller, (FIRST + 7, FIRST + 8)]
    assert described(apps) == described(roots) and (apps / "same").read_text() == "s"
    assert not (apps / "same").samefile(roots / "same")
    mixed = tree(env, True, IMAGE.digest, "70000:0")
    assert owners(mixed, ".", "same") == [(FIRST, NOBODY.pw_gid), (FIRST + 1000, FIRST + 1001)]
    assert "sudo rm -rf" in as_nobody(env, False, COMMAND, "images", "rm", IMAGE.digest).stderr
    assert as_nobody(env, True, COMMAND, "images", "rm", IMAGE.digest).returncode == 0 and not oci.cached(env)


def test_without_subordinate_ids_all_files_are_the_callers(env, archive):
    root = tree(env, False, archive, "app")
    assert set(owners(root, *oci.names_in(root))) == {(NOBODY.pw_uid, NOBODY.pw_gid)}
    assert oci.names_in(root / "closed") == ["y"] and (root / "closed").stat().st_mode & 0o777 == 0
    assert tree(env, False, archive, "root") == root
    assert as_nobody(env, False, COMMAND, "images", "rm", archive).returncode == 0 and not oci.cached(env)


def test_subordinate_ids_that_come_later_get_a_new_tree(env, archive):
    first, second = (tree(env, has_ids, archive, "root") for has_ids in (False, True))
    assert first.is_dir() and owners(second, "closed") == [(FIRST + 7, FIRST + 8)]
    assert json.loads(as_nobody(env, True, COMMAND, "images", "--json").stdout)["names"] == [archive]


def test_root_reads_an_archive_that_only_another_user_may(env):
    name = IMAGE.oci_archive(env.root / "image.tar")
    env.host(f"chown nobody {name}; chmod 600 {name}")
    image = oci.prepare(env, name, "app")
    assert (image.uid, image.gid, image.home) == (1000, 1001, "/home/app")
    assert owners(Path(image.root), "same") == [(0, 0)] != owners(Path(image.root), "etc")
