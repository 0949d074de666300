"""Markdown files with front matter, which is how skills and subagents are written."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import yaml

from ..environment import SandboxEnvironment
from ..permissions.settings import Tell

LARGEST = 256 << 10
_MOST = 200
_FRONT = re.compile(r"\s*---[ \t]*\n(.*?)^---[ \t]*$(.*)", re.DOTALL | re.MULTILINE)
_CAT = """ending=$1 most=$2; shift 2
for folder; do for file in "$folder"/*$ending; do
    [ -f "$file" ] && printf '%s\\0' "$file" && head -c "$most" "$file" | tr '\\0' '\\377' && printf '\\0'
done; done 2>/dev/null"""


@dataclass(frozen=True)
class Document:
    path: str
    fields: dict[str, Any]  # By their names in lower case.
    body: str

    def text(self, field: str) -> str:
        value = self.fields.get(field)
        return " ".join(value.split()) if isinstance(value, str) else ""

    def tell_unused(self, known: Sequence[str], tell: Tell) -> None:
        if unused := [field for field in self.fields if field not in known]:
            tell(f"{self.path}: not supported, and passed over: {', '.join(unused)}")


def parse(path: str, content: bytes) -> Document:
    """Raises ValueError."""
    if len(content) > LARGEST:
        raise ValueError(f"it is larger than the limit of {LARGEST >> 10} KiB")
    try:
        match = _FRONT.match(content.decode("utf-8-sig").replace("\r\n", "\n"))
    except UnicodeDecodeError:
        raise ValueError("it is not UTF-8 text") from None
    if not match:
        raise ValueError("it does not start with front matter between two lines of ---")
    # Claude Code takes a one-line description as it stands, colons and all, which YAML does not.
    front = re.sub(r"(?im)^( *description *:) *(?=[^\s'\"|>].*: )(.*)$", r"\1 >-\n    \2", match[1])
    try:
        fields = yaml.load(front, yaml.BaseLoader)  # This makes only text, lists and tables.
        return Document(path, {key.strip().lower(): value for key, value in fields.items()}, match[2].strip())
    except (yaml.YAMLError, AttributeError, RecursionError) as error:
        raise ValueError(
            f"its front matter is not a YAML table ({getattr(error, 'problem', 'of names')})"
        ) from None


def inside(env: SandboxEnvironment, folders: Sequence[str], ending: str) -> Iterator[tuple[str, bytes]]:
    """Each `FOLDER/*ENDING`, read in the sandbox, where one that is a symlink to a key leads nowhere."""
    argv = ["sh", "-c", _CAT, "sh", ending, str(LARGEST + 1), *map(env.to_guest_path, folders)]
    parts = env.box.run_unlogged(argv).split(b"\0")[: 2 * _MOST]
    yield from zip((path.decode(errors="replace") for path in parts[::2]), parts[1::2], strict=False)


def parsed(files: Iterator[tuple[str, bytes]], tell: Tell) -> Iterator[Document]:
    for path, content in files:
        try:
            document = parse(path, content)
            if not document.text("description"):
                raise ValueError("it has no description")
        except ValueError as error:
            tell(f"{path} is passed over: {error}")
        else:
            yield document
