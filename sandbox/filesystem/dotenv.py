"""Which dotenv files to hide: those that git does not track."""

import hashlib
import json
import os
import struct
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path

from sandbox.filesystem import git
from sandbox.policy.files import read_small
from sandbox.util import paths
from sandbox.util.errors import PolicyError

_LARGEST_INDEX = 512 << 20


def untracked(root: str, files: list[str]) -> list[str]:
    """A sandbox can write the index, so a file that we once hid stays hidden until git really has its content."""
    if not files:
        return []
    memory = paths.workspace_state(root) / "hidden.json"
    before: list[str] = []
    with suppress(OSError, ValueError, KeyError):
        before = json.loads(memory.read_bytes())["paths"]
    index_of = cache(_index)
    hidden = []
    for file in sorted(files):
        top = git.enclosing_checkout(os.path.dirname(file))
        index = index_of(top) if top else b""
        listed = top is not None and _lists(index, os.fsencode(os.path.relpath(file, top)))
        if not listed or (file in before and not _has_content(index, file)):
            hidden.append(file)
    if hidden != before:
        with suppress(OSError):  # Then the record cannot be written either, and nothing will run.
            paths.replace_file(memory, json.dumps({"v": 1, "paths": hidden}).encode())
    return hidden


def _index(top: str) -> bytes:
    with suppress(PolicyError):
        if directory := git.git_dir(f"{top}/.git"):
            return read_small(Path(directory, "index"), _LARGEST_INDEX)
    return b""


def _lists(index: bytes, name: bytes) -> bool:
    if index[4:8] == b"\0\0\0\4":
        with suppress(IndexError, ValueError, struct.error):
            return name in _compressed_names(index)
        return False
    # An entry's name follows its flags, whose low bits give the name's length, and perhaps two more bytes.
    at = -1
    while (at := index.find(name + b"\0", at + 1)) >= 4:
        plain, extended = int.from_bytes(index[at - 2 : at]), int.from_bytes(index[at - 4 : at - 2])
        if plain & 0x4FFF == len(name) or extended & 0x4FFF == 0x4000 | len(name):
            return True
    return False


def _compressed_names(index: bytes) -> Iterator[bytes]:
    """Version 4 stores each name as a change to the one before."""
    at, name = 12, b""
    for _ in range(struct.unpack_from("!I", index, 8)[0]):
        at += 64 if index[at + 60] & 0x40 else 62
        dropped = index[at] & 0x7F
        while index[at] & 0x80 and dropped <= len(name):
            at += 1
            dropped = (dropped + 1) << 7 | index[at] & 0x7F
        end = index.index(0, at + 1)
        name, at = name[: len(name) - dropped] + index[at + 1 : end], end + 1
        yield name


def _has_content(index: bytes, file: str) -> bool:
    try:
        content = read_small(Path(file))
    except PolicyError:
        return False
    blob = b"blob %d\0%b" % (len(content), content)
    return (
        hashlib.sha1(blob, usedforsecurity=False).digest() in index or hashlib.sha256(blob).digest() in index
    )
