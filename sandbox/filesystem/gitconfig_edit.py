"""Changes values in the text of a git config, and keeps its other lines as they are."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

from sandbox.filesystem import gitconfig
from sandbox.util import regex

_PLAIN_VALUE = regex.lazy(r' = "([\w./:@+*-]+)"$', re.ASCII)


def with_values(text: str, values: Mapping[str, Sequence[str]]) -> str:
    """`text` must parse. A key with no values is removed, and so is a section that this leaves empty."""
    added: dict[str, list[str]] = defaultdict(list)
    for key, new in values.items():
        added[key.rpartition(".")[0]] += (_rendered(key, value)[1] for value in new)
    edited = ""
    for section, header, lines in _sections(text):
        kept = [line for key, line in lines if key not in values]
        new_lines = added.pop(section, [])
        if new_lines or len(kept) == len(lines) or "".join(kept).strip():
            edited += header + "".join((*new_lines, *kept) if _ends_blank(kept) else (*kept, *new_lines))
    for section, new_lines in added.items():
        edited += _rendered(f"{section}.name", "")[0] + "".join(new_lines) if new_lines else ""
    return edited


def _ends_blank(lines: list[str]) -> bool:
    return bool(lines) and not lines[-1].strip()


def _sections(text: str) -> Iterator[tuple[str, str, list[tuple[str | None, str]]]]:
    """Each section's name, its header, and its lines with their keys."""
    section, header, lines, line = "", "", list[tuple[str | None, str]](), ""
    for part in text.removesuffix("\n").split("\n") if text else ():
        line += f"{part}\n"
        entries, _ = gitconfig.parse(f"{line}next = 1\n")
        if not entries or entries[-1][1] != "1" or not entries[-1][0].endswith(".next"):
            continue  # The value goes on in the next line.
        if opened := entries.pop()[0].removesuffix(".next"):
            yield section, header, lines
            section, header, lines = opened, line, []
            if entries:  # It follows the header on one line.
                header, entry_line = _rendered(*entries[0])
                lines.append((entries[0][0], entry_line))
        else:
            lines.append((section + entries[0][0] if entries else None, line))
        line = ""
    # A value that the file's end cuts off.
    yield section, header, lines + ([(section + gitconfig.parse(line)[0][0][0], f"{line}\n")] if line else [])


def _rendered(key: str, value: str) -> tuple[str, str]:
    """The section's header and the entry's line, as git writes them."""
    header, line, _ = gitconfig.render([(key, value)]).split("\n")
    return f"{header}\n", _PLAIN_VALUE.sub(r" = \1", line) + "\n"
