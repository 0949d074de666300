"""An unpacked image, as the backends use it."""

from collections.abc import Mapping
from dataclasses import dataclass


@dataclass(frozen=True)
class UnpackedImage:
    digest: str  # Of its config, as in `sha256:...`. An engine calls that the image's id.
    root: str  # The folder of the host with its files. Nothing may change it, and all in it is untrusted.
    variables: Mapping[str, str]
    user: str  # The config's, which may be empty.
    workdir: str
    uid: int  # The account that was asked for. Files of this owner are the caller's on the host.
    gid: int
    home: str  # That account's, or "/" if it has none.
