"""What an image's name means. Only its spelling decides, so no file in a workspace can take a name over."""

import re
from dataclasses import dataclass
from typing import Literal

from sandbox.util.errors import PolicyError

REGISTRY_PREFIX = "docker://"
_FILE_PREFIXES = ("oci-archive", "docker-archive", "oci")
_FILE_ENDINGS = (".tar", ".tar.gz", ".tgz", ".tar.zst", ".tar.xz", ".tar.bz2")
_PART = r"[a-z0-9]+(?:(?:[._]|__|-+)[a-z0-9]+)*"
_HOST = r"(?:[A-Za-z0-9][A-Za-z0-9.-]*|\[[0-9A-Fa-f:]+\])(?::[0-9]{1,5})?"
_NAME = rf"(?:{_HOST}/)?{_PART}(?:/{_PART})*(?::\w[\w.-]{{0,127}})?(?:@sha256:[0-9a-f]{{64}})?"


@dataclass(frozen=True)
class ImageReference:
    kind: Literal["file", "registry", "plain"]  # A plain name is an engine's, or else a registry's.
    target: str  # The path or the name.
    choice: str = ""  # Which of a file's images.


def parse(name: str) -> ImageReference:
    prefix, _, rest = name.partition(":")
    if "\0" not in name:
        if prefix in _FILE_PREFIXES and rest[:1] not in ("", ":"):
            path, _, choice = rest.partition(":")
            return ImageReference("file", path, choice)
        if name.startswith(("/", ".", "~")) or (name.endswith(_FILE_ENDINGS) and not rest):
            return ImageReference("file", name)
    target = name.removeprefix(REGISTRY_PREFIX)
    if len(target) > 500 or not re.fullmatch(_NAME, target, re.ASCII):
        raise PolicyError(
            f"{name!r:.200} is not the name of an image\n"
            "write NAME[:TAG], docker://NAME[:TAG], a path such as ./image.tar, or oci:FOLDER[:TAG]"
        )
    return ImageReference("plain" if target == name else "registry", target)


def is_digest(text: str) -> bool:
    return len(text) == 71 and text.startswith("sha256:") and not text[7:].strip("0123456789abcdef")


def id_digits(name: str) -> str | None:
    """The digits of a digest, if `name` is at least the first 12 of them."""
    digits = name.removeprefix("sha256:")
    return digits if len(digits) >= 12 and not digits.strip("0123456789abcdef") else None


def with_tag(name: str) -> str:
    return name if ":" in name.rpartition("/")[2] else f"{name}:latest"
