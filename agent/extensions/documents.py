"""Reads Markdown files with YAML front matter, the format of skills and subagents."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import yaml

from ..environment import SandboxEnvironment
from ..permissions.settings import Notify

MAX_BYTES = 256 << 10
_MAX_FILES = 200
_FRONT_MATTER = re.compile(r"\s*---[ \t]*\n(.*?)^---[ \t]*$(.*)", re.DOTALL | re.MULTILINE)
_CAT = """suffix=$1 max_bytes=$2; shift 2
for folder; do for file in "$folder"/*$suffix; do
    [ -f "$file" ] && printf '%s\\0' "$file" && head -c "$max_bytes" "$file" | tr '\\0' '\\377' && printf '\\0'
done; done 2>/dev/null"""


@dataclass(frozen=True)
class Document:
    path: str
    fields: dict[str, Any]  # By their names in lower case.
    body: str

    def text(self, field: str) -> str:
        value = self.fields.get(field)
        return " ".join(value.split()) if isinstance(value, str) else ""

    def warn_unsupported(self, supported: Sequence[str], notify: Notify) -> None:
        if unsupported := [field for field in self.fields if field not in supported]:
            notify(f"{self.path}: not supported, and passed over: {', '.join(unsupported)}")


def parse(path: str, content: bytes) -> Document:
    """Raises ValueError."""
    if len(content) > MAX_BYTES:
        raise ValueError(f"it is larger than the limit of {MAX_BYTES >> 10} KiB")
    try:
        match = _FRONT_MATTER.match(content.decode("utf-8-sig").replace("\r\n", "\n"))
    except UnicodeDecodeError:
        raise ValueError("it is not UTF-8 text") from None
    if not match:
        raise ValueError("it does not start with front matter between two lines of ---")
    # Claude Code takes a one-line description as it stands, colons and all, which YAML does not.
    front = re.sub(r"(?im)^( *description *:) *(?=[^\s'\"|>].*: )(.*)$", r"\1 >-\n    \2", match[1])
    try:
        # BaseLoader builds only strings, lists and dicts, so a YAML tag cannot run code.
        fields = yaml.load(front, yaml.BaseLoader)
        return Document(path, {key.strip().lower(): value for key, value in fields.items()}, match[2].strip())
    except (yaml.YAMLError, AttributeError, RecursionError) as error:
        raise ValueError(
            f"its front matter is not a YAML table ({getattr(error, 'problem', 'of names')})"
        ) from None


def read_in_sandbox(
    env: SandboxEnvironment, folders: Sequence[str], suffix: str
) -> Iterator[tuple[str, bytes]]:
    """Yield each `FOLDER/*SUFFIX`. They are read in the sandbox, so a symlink cannot expose a host file."""
    argv = ["sh", "-c", _CAT, "sh", suffix, str(MAX_BYTES + 1), *map(env.to_guest_path, folders)]
    parts = env.sandbox.run_unlogged(argv).split(b"\0")[: 2 * _MAX_FILES]
    yield from zip((path.decode(errors="replace") for path in parts[::2]), parts[1::2], strict=False)


def parse_all(files: Iterator[tuple[str, bytes]], notify: Notify) -> Iterator[Document]:
    """Parse each file. One that is invalid is skipped with a notice."""
    for path, content in files:
        try:
            document = parse(path, content)
            if not document.text("description"):
                raise ValueError("it has no description")
        except ValueError as error:
            notify(f"{path} is passed over: {error}")
        else:
            yield document
