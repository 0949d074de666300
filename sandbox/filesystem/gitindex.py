"""Reads the names in git's index, which a sandbox may have forged, without running git. See gitformat-index(5)."""

import glob
import json
import os
import struct
import time
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from sandbox.filesystem import git, gitconfig
from sandbox.filesystem.scan import is_cacheable
from sandbox.filesystem.sensitive import is_dotenv
from sandbox.policy.files import read_small
from sandbox.policy.layers import WORKSPACE_FILE
from sandbox.util import paths
from sandbox.util.errors import PolicyError

_MAX_BYTES = 512 << 20
_MIN_BYTES_TO_CACHE = 8 << 10
_CACHE_VERSION = 1
# The top four bits of the mode of an entry that names another repository, and of a sparse index's entry for a folder.
_GITLINK, _FOLDER = 0xE, 0x4
_WORKSPACE_FILE = WORKSPACE_FILE.encode()

# An entry's name, the top four bits of its mode, and the id of its content.
_Entry = tuple[bytes, int, bytes]


class IndexSummary(NamedTuple):
    """The entries that guards depend on. Names are relative to the checkout."""

    gitlinks: list[str]
    folders: list[str]
    configs: list[str]
    dotenvs: dict[str, str]  # Each with the id of its content, in hex.
    readable: bool = True


class GitIndex:
    def __init__(self, git_dir: str) -> None:
        self.git_dir, self.path = git_dir, f"{git_dir}/index"

    @cached_property
    def summary(self) -> IndexSummary:
        """It is cached on disk until the index's ctime changes, which a sandbox cannot forge."""
        try:
            status, now = os.stat(self.path), time.time_ns()
        except OSError:
            return IndexSummary([], [], [], {})
        key = [_CACHE_VERSION, status.st_ctime_ns, status.st_ino]
        if is_large := status.st_size > _MIN_BYTES_TO_CACHE:
            with suppress(OSError, ValueError, TypeError):
                cached_key, fields = json.loads(self._cache_file.read_bytes())
                if cached_key == key:
                    return IndexSummary(*fields)
        try:
            summary = self._summarise()
        except PolicyError:
            return IndexSummary([], [], [], {}, readable=False)
        if is_large and not self._shared_files and is_cacheable(status.st_ctime_ns, now):
            with suppress(OSError):
                paths.replace_file(self._cache_file, json.dumps([key, summary]).encode())
        return summary

    def content_id(self, name: str) -> str | None:
        """The id of a file's staged content, in hex, or None if the index does not list it."""
        if is_dotenv(os.path.basename(name)):
            return self.summary.dotenvs.get(name)
        return self._ids.get(os.fsencode(name)) if self._may_list(name) else None

    def lists_below(self, folder: str) -> bool:
        prefix = os.fsencode(f"{folder}/")
        return self._may_list(f"{folder}/") and any(name.startswith(prefix) for name in self._ids)

    def _may_list(self, name: str) -> bool:
        """A quick test that spares most callers the parsing. Version 4 compresses names."""
        try:
            return "_ids" in vars(self) or self._data[7:8] == b"\4" or os.fsencode(name) in self._data
        except PolicyError:
            return False

    @property
    def _cache_file(self) -> Path:
        return paths.workspace_state(self.git_dir) / "index.json"

    @cached_property
    def _data(self) -> bytes:
        return read_small(self.path, _MAX_BYTES)

    @cached_property
    def _ids(self) -> dict[bytes, str]:
        entries = self._entries(self._data) if self.summary.readable else ()
        return {name: content.hex() for name, _, content in entries}

    @cached_property
    def _id_sizes(self) -> list[int]:
        """If the config names a hash function at all, both are tried: reading too many names is harmless."""
        config = gitconfig.read_text(f"{git.common_dir(self.git_dir)}/config")
        return [20, 32] if "objectformat" in config.lower() else [20]

    @cached_property
    def _shared_files(self) -> list[Path]:
        """A split index keeps most entries in a second file, which it names by an id."""
        found = []
        for path in glob.glob(f"{glob.escape(self.git_dir)}/sharedindex.*") if b"link" in self._data else ():
            with suppress(ValueError):
                found += [Path(path)] if bytes.fromhex(path.rpartition(".")[2]) in self._data else []
        return found

    def _summarise(self) -> IndexSummary:
        by_kind: dict[int, list[bytes]] = {_GITLINK: [], _FOLDER: []}
        configs, dotenvs = list[str](), dict[str, str]()
        for data in (self._data, *(read_small(path, _MAX_BYTES) for path in self._shared_files)):
            # A nameless entry replaces one of the shared file's, so any of those may have become of its kind.
            is_shared, replacing = (
                data is not self._data,
                [names for names in by_kind.values() if b"" in names],
            )
            for name, kind, content in self._entries(data):
                if kind in by_kind:
                    by_kind[kind].append(name)
                for names in replacing:
                    names.append(name)
                if name.endswith(_WORKSPACE_FILE) and os.path.basename(name) == _WORKSPACE_FILE:
                    configs.append(os.fsdecode(name))
                elif b".env" in name and not is_shared and is_dotenv(os.path.basename(os.fsdecode(name))):
                    dotenvs[os.fsdecode(name)] = content.hex()
        gitlinks, folders = ([os.fsdecode(name) for name in names if name] for names in by_kind.values())
        return IndexSummary(gitlinks, folders, configs, dotenvs)

    def _entries(self, data: bytes) -> Iterator[_Entry]:
        for id_size in self._id_sizes:
            for offset, count in _blocks(data, id_size):
                with suppress(IndexError, ValueError):  # Git does not get past such an entry either.
                    yield from _parse(data, id_size, offset, count)


def _blocks(data: bytes, id_size: int) -> Iterator[tuple[int, int]]:
    """The offset and the length of each run of entries. With threads, git reads those that a table lists."""
    yield 12, int.from_bytes(data[8:12])
    end_marker = data[-(2 * id_size + 12) :]
    if end_marker.startswith(b"EOIE"):
        offset = int.from_bytes(end_marker[8:12])
        while offset < len(data):
            size = int.from_bytes(data[offset + 4 : offset + 8])
            if data[offset : offset + 4] == b"IEOT":
                table = data[offset + 12 : offset + 8 + size]
                blocks = list(struct.iter_unpack("!II", table[: len(table) // 8 * 8]))
                if sum(count for _, count in blocks) > len(data):
                    raise PolicyError("the index lists more entries than it has room for")
                yield from blocks
                return
            offset += 8 + size


def _parse(data: bytes, id_size: int, offset: int, count: int) -> Iterator[_Entry]:
    """As in git, the length in an entry's flags decides where the next one starts."""
    compressed, name = data[7] == 4, b""
    for number in range(count):
        flags_at = offset + 40 + id_size
        flags = data[flags_at] << 8 | data[flags_at + 1]
        start, length, kept = flags_at + (4 if flags & 0x4000 else 2), flags & 0xFFF, 0
        if compressed:  # The name is stored as an edit of the previous one.
            dropped = data[start] & 0x7F
            while data[start] & 0x80:
                start += 1
                dropped = ((dropped + 1) << 7 | data[start] & 0x7F) & (1 << 64) - 1
            start, kept = start + 1, max(len(name) - dropped, 0) if number else 0
        end = data.index(0, start) if length == 0xFFF else start + max(length - kept, 0)
        name = name[:kept] + data[start:end]
        if len(name) > 1 << 16:
            raise PolicyError("the index has a name that no file can have")
        yield name.partition(b"\0")[0], data[offset + 26] >> 4, data[offset + 40 : flags_at]
        offset = end + 1 if compressed else offset + ((end - offset + 8) & ~7)
