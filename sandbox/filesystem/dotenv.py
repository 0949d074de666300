"""Choose the dotenv files to hide: those that git does not track. Git's index is read without running git."""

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

_MAX_INDEX_BYTES = 512 << 20


def untracked(root: str, files: list[str]) -> list[str]:
    """Those of `files` that git does not track.

    A sandbox can add a name to the index, to have the file shown to the next run. So a file that was once
    hidden stays hidden until the index has the hash of its content, which the sandbox does not know.
    """
    if not files:
        return []
    state_file = paths.workspace_state(root) / "hidden.json"
    hidden_before: list[str] = []
    with suppress(OSError, ValueError, KeyError):
        hidden_before = json.loads(state_file.read_bytes())["paths"]
    index_of = cache(_read_index)
    hidden = []
    for file in sorted(files):
        checkout = git.enclosing_checkout(os.path.dirname(file))
        index = index_of(checkout) if checkout else b""
        listed = checkout is not None and _has_name(index, os.fsencode(os.path.relpath(file, checkout)))
        if not listed or (file in hidden_before and not _has_content(index, file)):
            hidden.append(file)
    if hidden != hidden_before:
        # If the state folder cannot be written, neither can the audit log, and nothing will run.
        with suppress(OSError):
            paths.replace_file(state_file, json.dumps({"v": 1, "paths": hidden}).encode())
    return hidden


def _read_index(checkout: str) -> bytes:
    with suppress(PolicyError):
        if directory := git.git_dir(f"{checkout}/.git"):
            return read_small(Path(directory, "index"), _MAX_INDEX_BYTES)
    return b""


def _has_name(index: bytes, name: bytes) -> bool:
    if index[4:8] == b"\0\0\0\4":
        with suppress(IndexError, ValueError, struct.error):
            return name in _compressed_names(index)
        return False
    # An entry's name follows its flags, whose low bits give the name's length, and perhaps two more bytes.
    offset = -1
    while (offset := index.find(name + b"\0", offset + 1)) >= 4:
        plain = int.from_bytes(index[offset - 2 : offset])
        extended = int.from_bytes(index[offset - 4 : offset - 2])
        if plain & 0x4FFF == len(name) or extended & 0x4FFF == 0x4000 | len(name):
            return True
    return False


def _compressed_names(index: bytes) -> Iterator[bytes]:
    """The names in a version 4 index, where each is stored as an edit of the previous one."""
    offset, name = 12, b""
    for _ in range(struct.unpack_from("!I", index, 8)[0]):
        offset += 64 if index[offset + 60] & 0x40 else 62
        dropped = index[offset] & 0x7F
        while index[offset] & 0x80 and dropped <= len(name):
            offset += 1
            dropped = (dropped + 1) << 7 | index[offset] & 0x7F
        end = index.index(0, offset + 1)
        name, offset = name[: len(name) - dropped] + index[offset + 1 : end], end + 1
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
