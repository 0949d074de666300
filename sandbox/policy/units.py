"""Parse and format durations and sizes."""

import re

_SECONDS = {"ms": 0.001, "s": 1, "m": 60, "h": 3600, "d": 86400, "w": 604800}
_WORDS = {"sec": "s", "second": "s", "min": "m", "minute": "m", "hour": "h", "day": "d", "week": "w"}
_NUMBER = r"([0-9]{1,15}(?:\.[0-9]+)?|\.[0-9]+)\s*"


def seconds(value: object) -> float:
    """Read `90`, `5m`, `1.5h` or `1h30m`."""
    text = str(value).strip().lower()
    total = 0.0
    if re.fullmatch(rf"{_NUMBER}|(?:{_NUMBER}[a-z]+\s*)+", text):
        for number, word in re.findall(_NUMBER + "([a-z]*)", text):
            unit = _WORDS.get(word.removesuffix("s"), word or "s")
            total += float(number) * _SECONDS.get(unit, float("nan"))
    if not 0 < total < 1e9:
        raise ValueError(f"{value!r} is not a duration: write one above zero, such as 90, 5m or 2h")
    return total


def size(value: object) -> int:
    """Read `4096`, `500M` or `2GiB`. Every unit is a power of 1024."""
    match = re.fullmatch(_NUMBER + r"(?:([kmgt])i?)?b?", str(value).strip().lower())
    total = int(float(match[1]) * 1024 ** " kmgt".index(match[2] or " ")) if match else -1
    if not 0 <= total < 2**62:
        raise ValueError(f"{value!r} is not a size: write one such as 500M or 2G")
    return total


def show_size(count: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if count < 1024:
            return f"{round(count, 1):g} {unit}"
        count /= 1024
    return f"{round(count, 1):g} TiB"
