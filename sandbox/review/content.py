"""Which content a diff shows. Git's rule, that one NUL makes a file binary, would let a run hide any script."""

import os
import re
from functools import cache

MAX_SHOWN_BYTES = 32 << 20
SAMPLE_BYTES = 8000
_NOT_TEXT = re.compile("[\x00-\x08\x0e-\x1a\x1c-\x1f\ufffd]")


def is_text(name: str, mode: int, content: bytes) -> bool:
    """Whether a file reads as text, or could be run as source code whatever else is in it."""
    sample, name = content[:SAMPLE_BYTES], os.path.basename(name).lower()
    if b"\0" not in sample or sample.startswith(b"#!"):
        return True
    decoded, suffix = sample.decode(errors="replace"), os.path.splitext(name)[1]
    if len(_NOT_TEXT.findall(decoded)) < len(decoded) * 0.3:
        return True
    # A shell runs any file whose first line has no NUL.
    if (mode & 0o111 or not suffix) and b"\0" not in sample.partition(b"\n")[0]:
        return True
    return not _source_names().isdisjoint((name, f"*{suffix}"))


@cache
def _source_names() -> set[str]:
    """Patterns such as `*.py` and `makefile`."""
    from pygments.lexers import get_all_lexers

    return {pattern.lower() for _, _, patterns, _ in get_all_lexers(plugins=False) for pattern in patterns}
