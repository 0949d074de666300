import gzip
import os
import shutil
from pathlib import Path

import pytest
import zstandard
from support import oci
from support.oci import Image, file

from sandbox.util.errors import SandboxError

IMAGE = Image([file("a", "one")], [file("b", "two")], Env=["A=1"])


def compressed(name):
    Path(f"{name}.gz").write_bytes(gzip.compress(Path(name).read_bytes()))
    return f"{name}.gz"


@pytest.mark.parametrize(
    "write",
    [
        lambda: "oci-archive:" + IMAGE.oci_archive("image"),
        lambda: "oci:" + IMAGE.oci_folder("layout"),
        lambda: "docker-archive:" + IMAGE.docker_archive("image", "app:1") + ":app:1",
        lambda: compressed(IMAGE.docker_archive("image.tar")),
        lambda: oci.write_folder("./layout", IMAGE.oci_files(compress=zstandard.compress)),
    ],
    ids=["oci-archive", "oci", "docker-archive", "gzip", "zstd layers"],
)
def test_each_kind_of_file_gives_the_same_image(env, write):
    image = oci.prepare(env, write())
    assert (image.digest, image.variables, oci.names_in(image.root)) == (IMAGE.digest, {"A": "1"}, ["a", "b"])
    assert oci.cached(env) == {IMAGE.digest}


def test_a_repeated_or_empty_layer_is_read(env):
    image = Image([file("a")], [file(".wh.a")], [file("a")], b"", [])
    entries = [
        file(f"./{name}", content) for name, content in image.docker_files().items() if name[:2] != "2/"
    ]
    Path("image.tar").write_bytes(oci.tar([oci.symlink("2/layer.tar", "../0/layer.tar"), *entries]))
    assert oci.names_in(oci.prepare(env, "image.tar").root) == ["a"]


def test_an_archive_names_no_file_of_the_host(env):
    private = IMAGE.docker_files()
    (layer := env.root / "private.tar").write_bytes(private.pop("0/layer.tar"))
    entries = [file(*each) for each in private.items()]
    hostile = [oci.symlink("0/layer.tar", layer), file(str(env.root / "planted")), file("../planted")]
    Path("image.tar").write_bytes(oci.tar([*entries, *hostile]))
    with pytest.raises(SandboxError, match=r"lacks the file '0/layer\.tar'"):
        oci.prepare(env, "image.tar")
    assert not list(env.root.rglob("planted"))


@pytest.mark.parametrize("linked", ["index.json", "blobs"])
def test_a_layout_cannot_link_to_an_image_elsewhere(env, linked):
    private = IMAGE.oci_folder(env.root / "private")
    shutil.copytree(private, "layout", ignore=shutil.ignore_patterns(linked))
    os.symlink(f"{private}/{linked}", f"layout/{linked}")
    with pytest.raises(SandboxError, match="is reached through a symlink"):
        oci.prepare(env, "oci:layout")


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (os.mkfifo, "is not a regular file"),
        (os.mkdir, "no index.json"),
        (lambda name: Path(name).write_text(""), "is no tar file"),
        (lambda name: None, "does not exist"),
    ],
    ids=["fifo", "folder", "empty", "missing"],
)
def test_a_file_that_is_no_image_gets_a_clear_error(env, make, message):
    make("image.tar")
    with pytest.raises(SandboxError, match=f"cannot use the image image.tar: .*{message}"):
        oci.prepare(env, "image.tar")
