import os

import pytest
from support.env import put

from sandbox.util.reflink import clone


def test_a_copy_is_never_written_through_a_symlink(tmp_path):
    target = put(tmp_path / "target", "old")
    (tmp_path / "link").symlink_to(target)
    with open(put(tmp_path / "source", "new")) as source:
        os.close(clone(source.fileno(), f"{tmp_path}/copy"))
        with pytest.raises(FileExistsError):
            clone(source.fileno(), f"{tmp_path}/link")
    assert (tmp_path / "copy").read_text() == "new" and target.read_text() == "old"


def test_a_sparse_file_does_not_fill_the_disk(tmp_path):
    with open(tmp_path / "source", "w+b", buffering=0) as source:
        source.seek(16 << 20)
        source.write(b"end")
        os.close(clone(source.fileno(), f"{tmp_path}/copy"))
    assert (tmp_path / "copy").read_bytes() == bytes(16 << 20) + b"end"
    assert (tmp_path / "copy").stat().st_blocks * 512 < 8 << 20
