import os
import stat
import tarfile

import pytest
from support import oci
from support.env import put
from support.oci import file, folder, hard_link, names_in, symlink, unpacked

from sandbox.util.errors import SandboxError


def test_later_layers_replace_earlier_ones(env):
    lower = [file("a", "old"), hard_link("b", "a"), file("dir/x"), file("was-file"), symlink("link", "dir")]
    lower += [folder("kept", 0o700), file("kept/x")]
    upper = [file("a", "new"), file("dir", "now a file"), folder("was-file"), folder("link"), folder("kept")]
    root = unpacked(
        env, lower, [*upper, file("./twice", "1"), file("/twice", "2"), hard_link("twice", "twice")]
    )
    assert names_in(root) == ["a", "b", "dir", "kept", "kept/x", "link", "twice", "was-file"]
    assert [(root / name).read_text() for name in ("a", "b", "dir", "twice")] == [
        "new",
        "old",
        "now a file",
        "2",
    ]
    assert not (root / "link").is_symlink() and (root / "kept").stat().st_mode & 0o777 == 0o755


def test_whiteouts_remove_only_what_lower_layers_made(env):
    lower = [file(name) for name in ("gone", "tree/a/b", "opaque/old", "opaque/sub/old", "again", "stays")]
    upper = [
        file(".wh.gone"),
        file(".wh.tree"),
        file(".wh.missing"),
        file("missing/.wh.x"),
        file("stays/.wh.x"),
    ]
    upper += [file("opaque/sub/new"), file("opaque/.wh..wh..opq"), file("opaque/new")]
    upper += [file("again", "new"), file(".wh.again"), file(".wh..wh.plnk/1"), file(".wh..wh.aufs")]
    root = unpacked(env, lower, upper)
    assert names_in(root) == ["again", "opaque", "opaque/new", "opaque/sub", "opaque/sub/new", "stays"]
    assert names_in(unpacked(env, lower, [file("new"), file(".wh..wh..opq")])) == ["new"]


@pytest.mark.parametrize("name", [".wh.", ".wh..", ".wh...", "dir/.wh..."])
def test_a_whiteout_of_no_file_is_refused(env, name):
    with pytest.raises(SandboxError, match="this whiteout names no file"):
        unpacked(env, [file("dir/a")], [file(name)])
    assert not oci.cached(env)


def test_a_symlinked_parent_resolves_inside_the_image(env):
    lower = [folder("usr/bin"), symlink("bin", "usr/bin"), symlink("sbin", "/bin"), file("usr/bin/old")]
    root = unpacked(env, lower, [file("bin/a", "a"), hard_link("sbin/b", "sbin/a"), file("bin/.wh.old")])
    assert names_in(root / "usr") == ["bin", "bin/a", "bin/b"] and (root / "bin").is_symlink()
    assert (root / "usr/bin/a").samefile(root / "usr/bin/b")


ESCAPES = {
    "absolute": lambda out: [[symlink("a", out), file("a/victim"), file("a/new")]],
    "relative": lambda out: [[symlink("a", "../" * 30 + str(out))], [file("a/victim")]],
    "overwrite": lambda out: [[symlink("a", out / "victim")], [file("a", "theirs")]],
    "mode": lambda out: [[symlink("a", out, mode=0o777, uid=1), folder("a", 0o777)]],
    "swapped": lambda out: [[file("a/x"), symlink("a", out), file("a/victim")]],
    "times": lambda out: [[folder("a/outside"), symlink("a", out.parent)]],
    "whiteout": lambda out: [[symlink("a", out)], [file("a/.wh.victim"), file("a/.wh..wh..opq")]],
    "removed": lambda out: [[symlink("a/b", out)], [file(".wh.a")]],
    "linked": lambda out: [[symlink("a", out / "victim"), hard_link("b", "a"), file("b")]],
}
REFUSED_ESCAPES = {
    "name": lambda out: [file("../" * 30 + f"{out}/victim")],
    "hard": lambda out: [hard_link("a", out / "victim")],
    "hard-relative": lambda out: [hard_link("a", "../" * 30 + f"{out}/victim")],
    "hard-through": lambda out: [symlink("a", out), hard_link("b", "a/victim")],
    "chain": lambda out: [
        *(symlink(f"{n}", f"{n + 1}") for n in range(40)),
        symlink("40", out),
        hard_link("a", "0/victim"),
    ],
}


@pytest.mark.parametrize("way", [*ESCAPES, *REFUSED_ESCAPES])
def test_a_layer_cannot_reach_outside_the_image(env, way):
    outside = put(env.root / "outside/victim", "mine").parent

    def state():
        return [(path, path.stat().st_ctime_ns) for path in (outside, *outside.iterdir())]

    before = state()
    if way in ESCAPES:
        assert unpacked(env, *ESCAPES[way](outside)).is_dir()
    else:
        with pytest.raises(SandboxError, match=r"leads out of the image|No such file|too many levels"):
            unpacked(env, REFUSED_ESCAPES[way](outside))
    assert state() == before


def test_an_image_brings_no_special_file_or_privilege_to_the_host(env):
    attributes = {f"SCHILY.xattr.user.{name}": "y" for name in ("overlay.opaque", "overlay.redirect")}
    layer = [
        oci.entry("whiteout", tarfile.CHRTYPE),
        oci.entry("disk", tarfile.BLKTYPE, devmajor=8),
        oci.entry("fifo", tarfile.FIFOTYPE),
        hard_link("fifo2", "fifo"),
        file("su", "x", 0o6755),
        folder("tmp", 0o3777, pax_headers=attributes),
        folder(".", 0o000),
    ]
    root = unpacked(env, [file("whiteout")], layer)
    assert names_in(root) == ["su", "tmp"] and os.listxattr(root / "tmp") == []
    assert [stat.S_IMODE((root / name).stat().st_mode) for name in ("su", "tmp", ".")] == [
        0o755,
        0o3777,
        0o755,
    ]


def test_times_and_odd_names_are_kept(env):
    odd = os.fsdecode(b"caf\xc3\xa9 \xff\n" + b"n" * 200)
    layer = [
        folder("a", mtime=1000),
        file("a/b.py", mtime=2000),
        symlink("a/c", "b.py", mtime=3000),
        file(odd),
    ]
    root = unpacked(env, [*layer, file("far", mtime=10**30), file("before", mtime=-5)])
    assert [(root / name).lstat().st_mtime for name in ("a", "a/b.py", "a/c")] == [1000, 2000, 3000]
    assert (root / odd).exists()


def test_a_deep_path_is_unpacked_up_to_a_limit(env):
    deep = "d/" + "folder/" * 400
    assert (unpacked(env, [file(f"{deep}x")]) / f"{deep}x").exists()
    assert names_in(unpacked(env, [file(f"{deep}x")], [file(".wh.d")])) == []
    with pytest.raises(SandboxError, match="longer than the limit of 3,072 bytes"):
        unpacked(env, [file(f"{deep}x"), symlink("short", deep), file(f"short/{deep}x")])
    assert len(oci.cached(env)) == 2


@pytest.mark.parametrize(
    "layer",
    [[file("a"), file("a/b")], [file("\xe9\0b")], [symlink("a", "")], [folder("a"), hard_link("b", "a")]],
    ids=["below a file", "nul", "empty link", "linked folder"],
)
def test_an_impossible_entry_is_named(env, layer):
    with pytest.raises(SandboxError, match=r"cannot use the image .*: at '"):
        unpacked(env, layer)
