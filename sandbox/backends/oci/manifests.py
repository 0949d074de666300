"""Finds an image's config and layers among its files, from untrusted OCI or Docker metadata."""

import hashlib
import os
import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Annotated

from pydantic import BaseModel, Field, RootModel, ValidationError

from sandbox.backends.oci.archives import Files
from sandbox.policy.image_names import with_tag
from sandbox.util.errors import SandboxError

_MAX_JSON_BYTES = 4 << 20
_MAX_LAYERS = 500
_MAX_NESTING = 4
_MAX_ENV_BYTES = 120 << 10  # The kernel takes no longer variable than 128 KiB.
_ARCHITECTURES = {
    "x86_64": "amd64",
    "aarch64": "arm64",
    "armv7l": "arm",
    "i686": "386",
    "loongarch64": "loong64",
}
_NAME_KEYS = ("org.opencontainers.image.ref.name", "io.containerd.image.name")

_Digest = Annotated[str, Field(pattern=r"^sha256:[0-9a-f]{64}$")]
_Text = Annotated[str, Field(pattern=r"^[^\x00]*$")]


class _Platform(BaseModel):
    os: str = ""
    architecture: str = ""
    variant: str | None = None

    def is_ours(self) -> bool:
        return self.os in ("", "linux") and self.architecture in ("", _architecture(), os.uname().machine)


class _Descriptor(BaseModel):
    digest: _Digest
    platform: _Platform | None = None
    annotations: dict[str, str] | None = None

    def names(self) -> list[str]:
        return [name for key in _NAME_KEYS if (name := (self.annotations or {}).get(key))]


class _Manifest(BaseModel):
    """Or an index of them."""

    manifests: list[_Descriptor] | None = None
    config: _Descriptor | None = None
    layers: list[_Descriptor] | None = None


class _Saved(BaseModel):
    Config: str
    RepoTags: list[str] | None = None
    Layers: list[str] | None = None


class _Settings(BaseModel):
    Env: list[_Text] | None = None
    User: _Text | None = Field(None, max_length=1024)
    WorkingDir: _Text | None = Field(None, max_length=4096)


class _RootFs(BaseModel):
    diff_ids: list[_Digest] | None = Field(None, max_length=_MAX_LAYERS)


class _Config(_Platform):
    config: _Settings | None = None
    rootfs: _RootFs


@dataclass(frozen=True)
class ImageContents:
    digest: str  # Computed from the config, which in turn has the digest of each layer.
    variables: dict[str, str]
    user: str
    workdir: str
    layers: list[
        tuple[str, str]
    ]  # Each one's name among the files, and the digest of its uncompressed bytes.


def from_archive(files: Files, choice: str) -> ImageContents:
    """Since Docker 25, `docker save` writes both formats. Only its own says which platform it has saved."""
    if files("manifest.json"):
        saved = _parse(RootModel[list[_Saved]], _read(files, "manifest.json"), "manifest.json").root
        chosen = [
            each
            for number, each in enumerate(saved)
            if choice in ("", f"@{number}") or _is_named(choice, each.RepoTags or ())
        ]
        if len(chosen) == 1:
            return _contents(files, chosen[0].Config, chosen[0].Layers or [])
        if chosen or not files("index.json"):
            raise _no_single_image(
                choice, (tag for each in saved for tag in each.RepoTags or ()), "docker-archive"
            )
    if not files("index.json"):
        raise SandboxError("it has no index.json or manifest.json, as an OCI layout or `docker save` would")
    listed = _parse(_Manifest, _read(files, "index.json"), "index.json").manifests or []
    found = _for_this_machine([each for each in listed if not choice or _is_named(choice, each.names())])
    if len({each.digest for each in found}) != 1:
        raise _no_single_image(
            choice, (name for each in listed for name in each.names()[:1]), "oci[-archive]"
        )
    return from_manifest(files, f"blobs/sha256/{found[0].digest[7:]}", "blobs/sha256/")


def from_manifest(files: Files, name: str, prefix: str) -> ImageContents:
    """A blob's name is `prefix` and its digest's digits."""
    for _ in range(_MAX_NESTING):
        manifest = _parse(_Manifest, _read(files, name), "manifest")
        if manifest.config:
            layers = [prefix + layer.digest[7:] for layer in manifest.layers or ()]
            return _contents(files, prefix + manifest.config.digest[7:], layers)
        if not manifest.manifests:
            break
        name = prefix + _for_this_machine(manifest.manifests)[0].digest[7:]
    raise SandboxError("its manifest leads to no config")


def _contents(files: Files, config_name: str, layers: list[str]) -> ImageContents:
    content = _read(files, config_name)
    config = _parse(_Config, content, "config")
    if not config.is_ours():
        raise _wrong_platform([config])
    digests, settings = config.rootfs.diff_ids or [], config.config or _Settings()
    if len(digests) != len(layers):
        raise SandboxError(f"its config lists {len(digests)} layers, and its manifest {len(layers)}")
    if sum(len(line.encode()) + 9 for line in settings.Env or ()) > _MAX_ENV_BYTES:
        raise SandboxError(f"its variables are larger than the limit of {_MAX_ENV_BYTES >> 10} KiB")
    pairs = (line.partition("=") for line in settings.Env or ())
    return ImageContents(
        f"sha256:{hashlib.sha256(content).hexdigest()}",
        {name: value for name, equals, value in pairs if name and equals},
        settings.User or "",
        settings.WorkingDir or "",
        list(zip(layers, digests, strict=True)),
    )


def path_of(files: Files, name: str) -> str:
    if not (path := files(name)):
        raise SandboxError(f"it lacks the file {name!r:.200}")
    return path


def _read(files: Files, name: str) -> bytes:
    """A file that is named by a digest must have that digest."""
    with open(path_of(files, name), "rb") as file:
        content = file.read(_MAX_JSON_BYTES + 1)
    if len(content) > _MAX_JSON_BYTES:
        raise SandboxError(f"{name:.200} is larger than the limit of {_MAX_JSON_BYTES >> 20} MiB")
    claimed = re.search(r"([0-9a-f]{64})(\.json)?$", name)
    if claimed and claimed[1] != hashlib.sha256(content).hexdigest():
        raise SandboxError(f"{name:.200} does not match its digest")
    return content


def _parse[T: BaseModel](model: type[T], content: bytes, what: str) -> T:
    try:
        return model.model_validate_json(content)
    except ValidationError as error:
        first = error.errors(include_input=False)[0]
        place = ".".join(map(str, first["loc"]))
        raise SandboxError(
            f"its {what} is not valid: {place:.200}{': ' * bool(place)}{first['msg']}"
        ) from None


def _for_this_machine(listed: list[_Descriptor]) -> list[_Descriptor]:
    """Of several variants, the oldest runs on every processor."""
    ours = [
        (each, platform.variant or "")
        for each in listed
        if (platform := each.platform or _Platform()).is_ours()
    ]
    if listed and not ours:
        raise _wrong_platform(each.platform for each in listed if each.platform)
    oldest = min((variant for _, variant in ours), default="")
    return [each for each, variant in ours if variant == oldest]


def _is_named(choice: str, names: Iterable[str]) -> bool:
    return any(name == choice or f"/{name}".endswith(f"/{with_tag(choice)}") for name in names)


def _architecture() -> str:
    return _ARCHITECTURES.get(os.uname().machine, os.uname().machine)


def _wrong_platform(platforms: Iterable[_Platform]) -> SandboxError:
    names = dict.fromkeys(f"{each.os}/{each.architecture}" for each in platforms if each.os != "unknown")
    return SandboxError(
        f"it is for {', '.join(names) or 'no platform':.200}, and this is linux/{_architecture()}"
    )


def _no_single_image(choice: str, names: Iterable[str], prefix: str) -> SandboxError:
    problem = f"it has no single image named {choice}" if choice else "it does not hold exactly one image"
    listed = ", ".join(dict.fromkeys(names))
    return SandboxError(problem + f"\nchoose with {prefix}:PATH:NAME, from: {listed:.500}" * bool(listed))
