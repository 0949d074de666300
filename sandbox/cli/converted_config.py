"""The config that `sandbox init` writes from srt's or Claude Code's settings."""

import os
import shlex
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import tomlkit

from sandbox.policy import srt
from sandbox.policy.config_files import ConfigFile
from sandbox.policy.files import Layer, parse_json, read_small
from sandbox.policy.layers import merged
from sandbox.util.errors import PolicyError
from sandbox.util.text import printable, say


def named(files: Sequence[Path], workspace: Path, *, is_users: bool) -> dict[Path, srt.Converted]:
    """The user's own config needs no trust, so it takes nothing from a file that a sandbox has changed."""
    converted = {}
    for path in files:
        file = ConfigFile.read(path, protect=False)
        given = parse_json(path, file.accepted() if is_users else file.content)
        if not (srt.is_srt_file(given) or given.get("sandbox")):
            raise PolicyError(f"{path} has neither srt's settings nor a `sandbox` block")
        converted[path] = srt.convert(path, given, workspace)
    return converted


def discovered(folder: Path, workspace: Path, *, is_users: bool) -> dict[Path, srt.Converted]:
    """A file that cannot be converted does not stop the starter config, which nobody asked to have it in."""
    converted: dict[Path, srt.Converted] = {}
    for path in filter(os.path.isfile, (folder / srt.CLAUDE_FILE, folder / srt.SRT_FILE)):
        try:
            if path.name == srt.SRT_FILE or b'"sandbox"' in read_small(path):
                converted |= named([path], workspace, is_users=is_users)
        except PolicyError as error:
            say(f"{path} was not converted, so none of its denials hold: {error}")
    return converted


def render(converted: Mapping[Path, srt.Converted], *, with_grants: bool, is_top: bool) -> bytes:
    """Without `with_grants`, the grants are written as comments."""
    denials = merged(Layer.of(str(path), each.denials) for path, each in converted.items())
    grants = merged(Layer.of(str(path), each.grants) for path, each in converted.items())
    if with_grants:
        Layer.of(", ".join(map(str, converted)), merged([Layer("", denials), Layer("", grants)]))
    lines = [_comment(f"Converted from {path.name}.") for path in converted]
    lines += (_comment(f"Left out: {name}") for each in converted.values() for name in each.left_out)
    lines += [
        "# Unlike srt, a sandbox reads little besides the workspace, and a host with no port means 80 and 443."
    ]
    lines += ["version = 1", *_settings({"optional": grants.get("optional")}, with_grants)]
    for table in ("filesystem", "network", "secrets"):
        body = ["project = true"] * (is_top and table == "filesystem")
        body += (*_settings(denials.get(table, {}), True), *_settings(grants.get(table, {}), with_grants))
        lines += ["", f"[{table}]", *body] if body else []
    return "".join(f"{line}\n" for line in lines).encode(errors="replace")


def report(converted: Mapping[Path, srt.Converted], *, with_grants: bool) -> None:
    for path, each in converted.items():
        as_comments = "; its grants are there as comments" * bool(each.grants and not with_grants)
        left_out = f"\nleft out: {'; '.join(each.left_out)}" * bool(each.left_out)
        say(f"converted {shlex.quote(str(path))}{as_comments}{left_out}")


def _settings(table: Mapping[str, Any], is_active: bool) -> Iterator[str]:
    for key, value in table.items():
        if value:
            text = tomlkit.dumps({key: list(value) if isinstance(value, tuple) else value}).strip()
            yield text if is_active else f"# {text}"


def _comment(text: str) -> str:
    return f"# {printable(text)}"
