import bz2
import gzip
import io
import lzma
import subprocess
import tarfile
from pathlib import Path

import pytest
import zstandard
from hypothesis import given
from hypothesis import strategies as st
from support import oci
from support.oci import file, unpacked

from sandbox.backends.oci.streams import ImageBudget, TarStream
from sandbox.util.errors import PolicyError, SandboxError

LAYER = oci.tar([file("a", "one"), file("b" * 200, "two")])
SKIPPED_FRAME = b"\x50\x2a\x4d\x18\x01\0\0\0x"


def read(content, limit=1 << 30):
    stream = TarStream(io.BufferedReader(io.BytesIO(content)), ImageBudget(limit), hashed=True)
    return [entry.name[0] for entry in stream], stream.digest()


@pytest.mark.parametrize(
    "compress",
    [bytes, gzip.compress, bz2.compress, lzma.compress, zstandard.compress],
    ids=["none", "gzip", "bzip2", "xz", "zstd"],
)
def test_each_compression_is_read_in_one_piece_or_several(compress):
    assert read(compress(LAYER)) == (["a", "b"], oci.digest(LAYER))
    assert read(compress(LAYER[:700]) + compress(LAYER[700:])) == (["a", "b"], oci.digest(LAYER))


def test_zstd_may_start_with_a_frame_to_skip():
    assert read(SKIPPED_FRAME + zstandard.compress(LAYER))[1] == oci.digest(LAYER)


@pytest.mark.parametrize(
    "content",
    [
        LAYER[:1024] + b"x" * 512 + LAYER[1536:],
        LAYER[:600],
        LAYER[:1100],
        gzip.compress(LAYER)[:-20],
        b"text",
    ],
    ids=["header", "cut in a file", "cut in a header", "cut gzip", "no tar"],
)
def test_a_damaged_tar_is_not_taken_for_a_shorter_one(content):
    with pytest.raises(SandboxError, match="damaged"):
        read(content)


@given(st.integers(0, len(LAYER) - 1), st.binary(min_size=1, max_size=12))
def test_any_damage_to_a_tar_gives_a_clear_error_or_another_digest(place, junk):
    content = LAYER[:place] + junk + LAYER[place:]
    try:
        assert read(content)[1] == oci.digest(content)
    except SandboxError as error:
        assert "damaged" in str(error) or "header" in str(error)


def test_a_huge_tar_header_is_not_read_into_memory():
    assert read(oci.tar([file("a", pax_headers={"comment": "x" * 100_000})]))[0] == ["a"]
    with pytest.raises(SandboxError, match="a header that is too large"):
        read(oci.tar([file("a"), file("b", pax_headers={"comment": "x" * (2 << 20)})]))


def test_an_image_that_unpacks_to_more_than_the_limit_is_refused(env):
    layers = [file("a", bytes(600_000))], [file("b", bytes(600_000))]
    with pytest.raises(SandboxError, match=r"limit of 1 MiB\nto allow more: SANDBOX_IMAGE_LIMIT=1G"):
        unpacked(env, *layers, SANDBOX_IMAGE_LIMIT="1M")
    assert not oci.cached(env)
    assert oci.names_in(unpacked(env, *layers, SANDBOX_IMAGE_LIMIT="2M")) == ["a", "b"]
    with pytest.raises(PolicyError, match="SANDBOX_IMAGE_LIMIT: 'much' is not a size"):
        unpacked(env, [], SANDBOX_IMAGE_LIMIT="much")


def test_a_huge_file_is_refused_by_its_header_alone():
    with pytest.raises(SandboxError, match="larger than the limit of 1 GiB"):
        read(oci.tar([oci.entry("a", tarfile.REGTYPE, size=1 << 40)]))


def test_padding_counts_toward_the_limit():
    with pytest.raises(SandboxError, match="larger than the limit"):
        read(gzip.compress(LAYER + bytes(2 << 20)), limit=1 << 20)


@pytest.mark.parametrize(
    ("name", "count"),
    [("{}", 1001), ("{}/" + "d/" * 100 + "x", 10), (("d" * 200 + "/") * 10 + "{}", 200)],
    ids=["files", "implied folders", "long paths"],
)
def test_an_image_with_too_many_entries_is_refused(env, name, count):
    with pytest.raises(SandboxError, match="more than the limit of 1,000 entries"):
        unpacked(env, [file(name.format(number)) for number in range(count)], SANDBOX_IMAGE_LIMIT="8M")


@pytest.mark.parametrize("format", ["gnu", "posix"])
def test_a_sparse_file_stays_sparse_and_counts_in_full(env, format):
    with open(env.work / "sparse", "wb") as sparse:
        sparse.write(b"start")
        sparse.seek(20 << 20)
        sparse.write(b"end")
        sparse.truncate(30 << 20)
    layer = subprocess.check_output(["tar", "-cS", f"--format={format}", "sparse"])
    assert len(layer) < 100_000
    with pytest.raises(SandboxError, match="larger than the limit"):
        unpacked(env, layer, layer, SANDBOX_IMAGE_LIMIT="40M")
    copy = unpacked(env, layer) / "sparse"
    assert copy.read_bytes() == Path("sparse").read_bytes() and copy.stat().st_blocks * 512 < 3 << 20
