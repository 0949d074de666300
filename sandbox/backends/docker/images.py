"""Builds the workspace and proxy images at first use. A tag is a hash of the inputs, so an upgrade rebuilds."""

import hashlib
import io
import sys
import tarfile
from collections.abc import Iterable, Mapping
from functools import cache
from importlib import metadata, resources
from pathlib import Path
from typing import Any

from docker.errors import NotFound

from sandbox.backends.docker.engine import Engine, docker_errors, one_line
from sandbox.util.errors import SandboxError
from sandbox.util.paths import PROXY_PACKAGE
from sandbox.util.text import printable, say

_PACKAGE = Path(__file__).resolve().parents[2]
_DOCKERFILES = _PACKAGE / "images"
_PROXY_CODE = {
    PROXY_PACKAGE: ("*.py", "*.toml"),
    "sandbox": (
        "__init__.py",
        "util/*.py",
        "policy/*.py",
        "egress/*.py",
        "audit/__init__.py",
        "audit/credentials.*",
        "audit/redaction.py",
        "audit/writer.py",
    ),
}
# What the proxy imports. Its image gets the launcher's versions, so both run code that was tested together.
_PROXY_LIBRARIES = (
    "brotli",
    "cryptography",
    "h11",
    "h2",
    "hpack",
    "hyperframe",
    "idna",
    "mitmproxy",
    "wsproto",
)


@cache
def _proxy_requirements() -> bytes:
    return "".join(
        [*(f"{name}=={metadata.version(name)}\n" for name in _PROXY_LIBRARIES), "pyseccomp>=0.1.2\n"]
    ).encode()


def _build_inputs(kind: str, environ: Mapping[str, str]) -> tuple[str, dict[str, bytes], dict[str, str]]:
    """The tag, the build context's files and the build arguments. `kind` is `workspace` or `proxy`."""
    files = {"Dockerfile": (_DOCKERFILES / kind / "Dockerfile").read_bytes()}
    if kind == "proxy":
        files["requirements.txt"] = _proxy_requirements()
    for package, patterns in _PROXY_CODE.items() if kind == "proxy" else ():
        folder = Path(str(resources.files(package)))
        for path in sorted(path for pattern in patterns for path in folder.glob(pattern)):
            files[f"{package}/{path.relative_to(folder)}"] = path.read_bytes()
    arguments = {"BASE": base} if (base := environ.get(_base_variable(kind))) else {}
    digests = (hashlib.sha256(repr(part).encode()).hexdigest()[:12] for part in (files, arguments) if part)
    return f"sandbox-{kind}:{'-'.join(digests)}", files, arguments


def _base_variable(kind: str) -> str:
    return f"SANDBOX_{kind.upper()}_BASE"


def is_built(engine: Engine, kind: str, environ: Mapping[str, str]) -> bool:
    return _exists(engine, _build_inputs(kind, environ)[0])


def ensure_built(engine: Engine, kind: str, environ: Mapping[str, str]) -> str:
    """Build the `workspace` or `proxy` image unless it exists, and return its tag."""
    tag, files, arguments = _build_inputs(kind, environ)
    if _exists(engine, tag):
        return tag
    say(f"building the {kind} image, which happens once")
    context = io.BytesIO()
    with tarfile.open(fileobj=context, mode="w") as archive:
        for name, content in files.items():
            entry = tarfile.TarInfo(name)
            entry.size = len(content)
            archive.addfile(entry, io.BytesIO(content))
    context.seek(0)
    network = "host" if engine.shares_network else None
    with docker_errors(f"build the {kind} image"):
        engine.load_credentials()
        steps = engine.api.build(
            fileobj=context,
            custom_context=True,
            tag=tag,
            buildargs=arguments,
            network_mode=network,
            forcerm=True,
            rm=True,
            decode=True,
        )
        _show_progress(
            steps,
            f"cannot build the {kind} image",
            f"{_base_variable(kind)} names another image to start from",
        )
        # Also tag it for later runs that name no base image.
        repository, _, default_tag = _build_inputs(kind, {})[0].partition(":")
        engine.api.tag(tag, repository, default_tag)
    return tag


def ensure_pulled(engine: Engine, name: str) -> str:
    if name.startswith(("/", ".", "~", "docker://", "docker-archive:", "oci-archive:")):
        raise SandboxError(
            f"an engine takes only the name of an image, and not {name}\nadd --backend bubblewrap"
        )
    if not _exists(engine, name):
        say(f"pulling the image {name}")
        with docker_errors(f"pull {name}"):
            engine.load_credentials()
            _show_progress(
                engine.api.pull(name, stream=True, decode=True), f"cannot pull {name}", "check its name"
            )
    return name


def _exists(engine: Engine, name: str) -> bool:
    with docker_errors(f"look for the image {name}"):
        try:
            return bool(engine.api.inspect_image(name))
        except NotFound:
            return False


def _show_progress(steps: Iterable[dict[str, Any]], failure: str, hint: str) -> None:
    recent: list[str] = []
    for step in steps:
        if "error" in step:
            raise SandboxError("\n".join([f"{failure}: {one_line(step['error'])}", *recent, hint]))
        line = str(step.get("stream", "")).strip()
        recent = [*recent, line[:200]][-3:] if line else recent
        if line.startswith(("Step ", "STEP ")) or step.get("status") == "Pull complete":
            print(f"         {printable(line[:100] or 'got a layer')}", file=sys.stderr, flush=True)
