"""Read a config file, which may be untrusted, into a validated layer."""

import json
import os
import shlex
import stat
import tomllib
from collections.abc import Iterator, Mapping
from functools import lru_cache
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from sandbox.policy.models import Policy
from sandbox.util.errors import PolicyError

MAX_BYTES = 1 << 20
WORKSPACE_FILE = "sandbox.toml"
_UNTRUSTED = os.O_NONBLOCK | os.O_NOCTTY


class Layer(NamedTuple):
    """The keys that one source sets, validated and normalised."""

    source: str
    tables: Mapping[str, Any]

    @classmethod
    def of(cls, source: str, tables: Mapping[str, Any]) -> "Layer":
        try:
            return cls(source, Policy(**tables).model_dump(exclude_unset=True))
        except PolicyError as error:
            raise PolicyError(f"{source}: {error}") from None


def dotted_items(tables: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Flatten nested tables into pairs such as `("limits.timeout", 60)`."""
    for name, value in tables.items():
        if isinstance(value, Mapping):
            yield from dotted_items(value, f"{prefix}{name}.")
        else:
            yield prefix + name, value


def open_untrusted(path: Path) -> BinaryIO:
    """Open a file for reading, without blocking if it is a FIFO or a device."""
    return open(path, "rb", opener=lambda name, flags: os.open(name, flags | _UNTRUSTED))


def is_present(path: Path) -> bool:
    """For an administrator's file, which may have denials. If that cannot be told, it raises, to fail closed."""
    try:
        path.lstat()
    except (FileNotFoundError, NotADirectoryError):
        return False
    except OSError as error:
        raise PolicyError(f"cannot read {path}: {error.strerror}") from None
    return True


def read_small(path: str | Path, max_bytes: int = MAX_BYTES) -> bytes:
    """Read an untrusted regular file of at most `max_bytes`. A planted FIFO or device cannot hang the caller."""
    try:
        descriptor = os.open(path, os.O_RDONLY | _UNTRUSTED)  # This is quicker than a file object.
        try:
            if not stat.S_ISREG((status := os.fstat(descriptor)).st_mode):
                raise PolicyError(
                    f"{path} is {'a directory' if stat.S_ISDIR(status.st_mode) else 'not a regular file'}"
                )
            # A buffer of the limit's size is slow.
            content = os.read(descriptor, min(status.st_size, max_bytes) + 1)
            while status.st_size != len(content) <= max_bytes and (more := os.read(descriptor, 1 << 16)):
                content += more
        finally:
            os.close(descriptor)
    except OSError as error:
        raise PolicyError(f"cannot read {path}: {error.strerror}") from None
    if len(content) > max_bytes:
        raise PolicyError(f"{path} is larger than the limit of {max_bytes >> 10:,} KiB")
    return content


def parse_toml(path: Path, content: bytes) -> dict[str, Any]:
    try:
        return tomllib.loads(content.decode("utf-8-sig"))
    except UnicodeDecodeError:
        raise PolicyError(f"{path} is not UTF-8 text: save it as UTF-8") from None
    except (ValueError, RecursionError) as error:
        if content.decode("utf-8-sig").lstrip().startswith("{"):
            raise PolicyError(
                f"{path} is JSON, and a config is TOML\n"
                f"to convert srt's or Claude Code's settings: sandbox init --from {shlex.quote(str(path))}"
            ) from None
        raise PolicyError(f"{path} is not valid TOML: {error}") from None


def parse_json(path: Path, content: bytes) -> dict[str, Any]:
    try:
        given = json.loads(content.decode("utf-8-sig").strip() or "{}")
    except (ValueError, RecursionError) as error:
        raise PolicyError(f"{path} is not valid JSON in UTF-8: {error}") from None
    if not isinstance(given, dict):
        raise PolicyError(f"{path} must hold a JSON object")
    return given


@lru_cache(maxsize=8)  # The search for the project's top reads the same files as the layers.
def parse_layer(path: Path, content: bytes) -> Layer:
    return Layer.of(str(path), parse_toml(path, content))


def read_layer(path: Path) -> Layer:
    return parse_layer(path, read_small(path))
