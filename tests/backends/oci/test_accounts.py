import tarfile

import pytest
from support import oci
from support.env import put

from sandbox.backends.oci.accounts import MAX_BYTES, Accounts
from sandbox.util.errors import PolicyError

PASSWD = b"""#app:x:1:1::/:
broken
minus:x:-1:0::/:
huge:x:99999999999:0::/:
nul:x:7:7::/a\0b:
root:x:0:0::/root:/bin/sh
app:x:1000:1001:\xff:/home/app:/bin/sh
app:x:2000:2000::/second:/bin/sh
homeless:x:5:5::relative:
"""
ACCOUNTS = Accounts.parse(PASSWD, b"staff:x:50:\nbroken:x:\n")


@pytest.mark.parametrize(
    ("account", "found"),
    [
        ("root", (0, 0, "/root")),
        ("app", (1000, 1001, "/home/app")),
        ("1000", (1000, 1001, "/home/app")),
        ("app:staff", (1000, 50, "/home/app")),
        ("app:root", (1000, 0, "/home/app")),
        ("homeless", (5, 5, "/")),
        ("4242", (4242, 0, "/")),
        ("4242:77", (4242, 77, "/")),
    ],
)
def test_an_account_is_found_by_name_or_number(account, found):
    assert ACCOUNTS.resolve(account) == found


@pytest.mark.parametrize("account", ["nobody", "minus", "huge", "nul", "broken", "app:wheel", "app:broken"])
def test_an_unknown_account_name_is_an_error(account):
    with pytest.raises(PolicyError, match=f"the image has no (user|group) {account.rpartition(':')[2]}:"):
        ACCOUNTS.resolve(account)


@pytest.mark.parametrize("passwd", [b"", b"root:x:5:5::/elsewhere:"])
def test_root_is_zero_whatever_the_image_says(passwd):
    assert Accounts.parse(passwd, b"").resolve("root") == (0, 0, "/")


def test_a_linked_passwd_is_read_in_the_image_and_not_on_the_host(env):
    outside = put(env.root / "passwd", "app:x:1:1::/host:\n")
    layer = [oci.symlink("etc/passwd", outside), oci.file(str(outside), "app:x:2:2::/image:\n")]
    assert oci.prepare(env, oci.Image(layer).oci_archive(env.root / "a.tar"), "app").home == "/image"


@pytest.mark.parametrize(
    "passwd",
    [
        oci.entry("etc/passwd", tarfile.FIFOTYPE),
        oci.symlink("etc/passwd", "passwd"),
        oci.folder("etc/passwd"),
        oci.file("etc/passwd", "#" * (MAX_BYTES - 16) + "\napp:x:1:1::/cut-in-half:\n"),
    ],
    ids=["fifo", "loop", "folder", "huge"],
)
def test_a_hostile_passwd_names_nobody(env, passwd):
    name = oci.Image([passwd]).oci_archive(env.root / "a.tar")
    assert oci.prepare(env, name, "root").uid == 0
    with pytest.raises(PolicyError, match="no user app"):
        oci.prepare(env, name, "app")
