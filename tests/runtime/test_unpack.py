"""Archives as a hostile sandbox could send them."""

import io
import os
import tarfile

import pytest
from support.env import SECRET, put

from sandbox import PolicyError
from sandbox.policy.taint import Taint
from sandbox.runtime.unpack import Unpacker

KINDS = {"/": tarfile.DIRTYPE, "@": tarfile.SYMTYPE, "=": tarfile.LNKTYPE, "|": tarfile.FIFOTYPE}


def archive(*members):
    """Each is a name, or a name with a kind and a link's target. The first is the folder itself."""
    stream = io.BytesIO()
    with tarfile.open(fileobj=stream, mode="w") as tar:
        for name, kind, target in (
            (*each, "")[:3] if isinstance(each, tuple) else (each, "", "") for each in members
        ):
            entry = tarfile.TarInfo(name)
            entry.type, entry.linkname, entry.mode = KINDS.get(kind, tarfile.REGTYPE), target, 0o6755
            entry.size = 0 if kind else 4
            tar.addfile(entry, io.BytesIO(b"evil"))
    return stream.getvalue()


def unpack(target, *members):
    unpacker = Unpacker(str(target), "0" * 12)
    return unpacker.run(io.BytesIO(archive((".", "/"), *members))), "\n".join(unpacker.warnings)


def test_files_links_and_modes_arrive_without_setuid_and_count_as_a_sandboxs_work(env):
    out = env.root / "out"
    assert unpack(out, ("./a", "/"), "./a/f", ("./a/up", "@", "../copy"), ("./copy", "=", "./a/f")) == (
        True,
        "",
    )
    assert (out / "a/up").read_text() == "evil" and (out / "a/f").stat().st_mode & 0o7100 == 0o100
    assert Taint().covers(f"{out}/a/f") and not Taint().covers(str(env.root))


@pytest.mark.parametrize("name", ["../x", "./a/../../x", "/x", "./"])
def test_a_name_cannot_lead_out(env, name):
    assert not unpack(env.root / "out", name)[0] and not (env.root / "x").exists()


def test_a_hard_link_cannot_read_a_file_outside(env):
    assert not unpack(env.home / "out", ("./key", "=", "../.ssh/id_ed25519"))[0]
    assert not list((env.home / "out").iterdir())


@pytest.mark.parametrize("target", ["/etc", "../../x", "here/../..", ".//../.."])
def test_a_symlink_that_could_lead_out_is_left_out(env, target):
    out = env.root / "out"
    _, warnings = unpack(
        out, ("./a", "/"), ("./a/here", "@", "."), ("./a/link", "@", target), ("./fifo", "|")
    )
    assert os.listdir(out / "a") == ["here"] and "lead out" in warnings and "special files" in warnings


def test_nothing_is_written_through_a_symlink_that_is_there_already(env):
    (out := env.root / "out").mkdir()
    key = env.home / ".ssh/id_ed25519"
    (out / "folder").symlink_to(key.parent), (out / "file").symlink_to(key)
    assert unpack(out, "./file")[0] and (out / "file").read_text() == "evil"
    for members in (["./folder/id_ed25519"], [("./folder", "/"), "./folder/id_ed25519"]):
        with pytest.raises(OSError, match="folder"):
            unpack(out, *members)
    assert key.read_text() == SECRET


def test_hooks_are_kept_out_of_the_users_repository_and_quarantined_in_a_new_one(env):
    env.repo()
    folders = [(f"./new{name}", "/") for name in ("", "/.git", "/.git/hooks", "/.git/objects", "/.git/refs")]
    hooks = ["./.git/hooks/pre-commit", "./new/.git/hooks/pre-commit"]
    _, warnings = unpack(env.work, *folders, "./new/.git/HEAD", *hooks, "./.ENVRC", "./plain")
    assert "protected in a folder of yours" in warnings and "quarantined" in warnings
    assert [name for name in (*hooks, ".ENVRC", "plain") if (env.work / name).exists()] == ["plain"]


def test_a_sandbox_chooses_no_names_in_the_home_or_in_our_own_folders(env):
    with pytest.raises(PolicyError, match="name a new folder"):
        unpack(env.home, "./.bashrc")
    (env.home / ".config").mkdir()
    unpack(env.home / ".config", ("./sandbox", "/"), "./sandbox/config.toml", "./other")
    assert os.listdir(env.home / ".config") == ["other"]


def test_a_cut_archive_leaves_the_old_file_and_a_huge_header_is_not_read(env):
    old = put(env.root / "out/old", "mine")
    assert not Unpacker(str(old), "0").run(io.BytesIO(archive("./f")[:514]))
    assert old.read_text() == "mine" and os.listdir(old.parent) == ["old"]
    stream = io.BytesIO(archive("x" * (8 << 20)))
    assert not Unpacker(str(old), "0").run(stream) and stream.tell() < 2 << 20
