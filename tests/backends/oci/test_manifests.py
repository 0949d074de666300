import json
from pathlib import Path

import pytest
from support import oci
from support.oci import Image, file

from sandbox.backends.oci import manifests
from sandbox.util.errors import SandboxError

OURS, OTHER = Image([file("ours")]), Image([file("other")])
FOREIGN = Image([file("foreign")], architecture="s390x")


@pytest.fixture
def read(tmp_path):
    def contents(files, choice=""):
        top = oci.write_folder(tmp_path, files)
        return manifests.from_archive(lambda name: f"{top}/{name}" if name in files else None, choice)

    return contents


def with_config(**changes):
    image = Image([file("a")])
    image.config = json.dumps(json.loads(image.config) | changes).encode()
    return image.oci_files()


def platform(architecture, os="linux", **more):
    return {"platform": {"os": os, "architecture": architecture, **more}}


def test_the_configs_settings_are_read(read):
    found = read(
        Image(Env=["A=1=2", "EMPTY=", "BARE", "=x", "A=3"], User="app", WorkingDir="/app").oci_files()
    )
    assert (found.variables, found.user, found.workdir) == ({"A": "3", "EMPTY": ""}, "app", "/app")
    assert read(with_config(config=None)).variables == read(with_config(config={"Env": None})).variables == {}


def test_an_index_gives_this_machines_image(read):
    files = {}
    listed = [
        FOREIGN.add_to(files, **platform("s390x")),
        OTHER.add_to(files, **platform("unknown", "unknown")),
        OTHER.add_to(files, **platform(oci.ARCHITECTURE, "windows")),
        OTHER.add_to(files, **platform(oci.ARCHITECTURE, variant="v9")),
        OURS.add_to(files, **platform(oci.ARCHITECTURE)),
    ]
    nested = oci.add_blob(files, {"manifests": listed}, oci.INDEX)
    assert read(oci.layout(files, *listed)).digest == read(oci.layout(files, nested)).digest == OURS.digest
    for wrong in (oci.layout(files, *listed[:2]), FOREIGN.oci_files(), FOREIGN.docker_files()):
        with pytest.raises(
            SandboxError, match=f"it is for linux/s390x, and this is linux/{oci.ARCHITECTURE}"
        ):
            read(wrong)


def test_one_of_several_images_must_be_chosen(read):
    files, key = {}, "org.opencontainers.image.ref.name"
    listed = OURS.add_to(files, annotations={key: "v1"}), OTHER.add_to(files, annotations={key: "v2"})
    saved = [image.docker_files(tag) for image, tag in ((OURS, "example.com/a:v1"), (OTHER, "b:latest"))]
    both = json.dumps([json.loads(each["manifest.json"])[0] for each in saved]).encode()
    for archive, choices in (
        (oci.layout(files, *listed), {"v1": OURS, "v2": OTHER}),
        (saved[0] | saved[1] | {"manifest.json": both}, {"a:v1": OURS, "b": OTHER, "@1": OTHER}),
    ):
        assert all(read(archive, choice).digest == image.digest for choice, image in choices.items())
        for choice in ("", "v3"):
            with pytest.raises(SandboxError, match=r"(exactly one image|named v3)\nchoose with .*v1, "):
                read(archive, choice)


def test_the_layout_of_a_newer_docker_save_is_read(read):
    files = OURS.oci_files(compress=bytes)
    blobs = [f"blobs/sha256/{oci.digest(blob)[7:]}" for blob in (OURS.config, *OURS.layers)]
    files["manifest.json"] = json.dumps(
        [{"Config": blobs[0], "RepoTags": None, "Layers": blobs[1:]}]
    ).encode()
    assert read(files).layers == [(blobs[1], oci.digest(OURS.layers[0]))]


BAD = {
    "nul": (with_config(config={"Env": ["A=1\0"]}), "config.Env.0"),
    "surrogate": (with_config(config={"Env": ["A=\ud800"]}), "not valid"),
    "type": (with_config(config={"Env": "A=1"}), "config.Env"),
    "user": (with_config(config={"User": 5}), "config.User"),
    "variables": (with_config(config={"Env": ["A=" + "x" * 200_000]}), "variables are larger than"),
    "huge": (with_config(comment="x" * (5 << 20)), "larger than the limit of 4 MiB"),
    "count": (with_config(rootfs={"diff_ids": []}), "lists 0 layers, and its manifest 1"),
    "no rootfs": (with_config(rootfs=None), "rootfs"),
    "path": (oci.layout({}, {"digest": "sha256:../../../x"}), "manifests.0.digest"),
    "missing": (oci.layout({}, {"digest": OURS.digest}), "lacks the file"),
    "nested": ({"index.json": b"[" * 100_000}, "index.json is not valid"),
    "empty": (oci.layout({}), "exactly one image"),
    "saved": ({"manifest.json": b"{}"}, "manifest.json is not valid"),
    "no image": ({"etc/passwd": b""}, "no index.json or manifest.json"),
}


@pytest.mark.parametrize("case", BAD)
def test_bad_image_metadata_gets_a_clear_error(read, case):
    with pytest.raises(SandboxError, match=BAD[case][1]):
        read(BAD[case][0])


@pytest.mark.parametrize("forged", ["layer", "config"])
def test_an_archive_cannot_fill_the_cache_for_another_digest(env, forged):
    files = OURS.docker_files() | {"0/layer.tar": OTHER.layers[0]}
    files |= {f"{OURS.digest[7:]}.json": OTHER.config} if forged == "config" else {}
    with pytest.raises(SandboxError, match="does not match its digest"):
        oci.prepare(env, oci.write_tar(env.root / "forged.tar", files))
    assert not oci.cached(env)
    assert Path(oci.prepare(env, OURS.docker_archive(env.root / "real.tar")).root, "ours").exists()
