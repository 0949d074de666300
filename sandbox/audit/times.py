"""Convert between times as users type them, log timestamps, and local times for display."""

import re
import warnings
from contextlib import suppress
from datetime import UTC, datetime, timedelta

from sandbox.policy import units
from sandbox.util.errors import SandboxError

_WEEKDAYS = ("monday", "tuesday", "wednesday", "thursday", "friday", "saturday", "sunday")


def stamp(moment: datetime) -> str:
    """Format a log timestamp: UTC with microseconds, so that timestamps sort as strings."""
    return moment.astimezone(UTC).isoformat(timespec="microseconds").replace("+00:00", "Z")


def local(time: str) -> str:
    try:
        return datetime.fromisoformat(time).astimezone().isoformat(" ", "seconds")[:19]
    except (ValueError, OverflowError):
        return time


def milliseconds(time: str) -> int:
    try:
        return int(datetime.fromisoformat(time).timestamp() * 1000)
    except (ValueError, OverflowError):
        return 0


def parse(text: str, option: str, *, end: bool = False, now: datetime | None = None) -> str:
    """Parse a time that the user gave for `option`, and return it as a log timestamp.

    A period means its first instant, or with `end` its last, so that `--until friday` includes Friday.
    """
    try:
        return stamp(_parse_time(" ".join(text.split()), end, now or datetime.now()))
    except _AmbiguousDateError as error:
        raise SandboxError(f"{option}: {text!r} could be {error}: write one of those") from None
    except (ValueError, ArithmeticError, OSError, Warning):
        raise SandboxError(
            f"{option}: {text!r} is not a time: write one such as 2h, yesterday, monday, 2026-03-14, "
            "'14 March 09:30' or 2026-03-14T09:30Z"
        ) from None


class _AmbiguousDateError(Exception):
    pass


def _parse_time(text: str, end: bool, now: datetime) -> datetime:
    if re.fullmatch("now|0 ?[smhdw]?", text.lower()):
        return now
    if re.fullmatch(r"[\d.]*", text) and not re.fullmatch(r"(19|20)\d{6}|\d+\.\d+\.\d+", text):
        raise ValueError("a bare number has no unit")
    with suppress(ValueError):
        span = units.seconds(re.sub(r"^(last|an?) ", "1 ", text.lower()).removesuffix("ago"))
        if not text.isdigit():
            return now.astimezone() - timedelta(seconds=span)
    day = datetime.combine(now, datetime.max.time() if end else datetime.min.time())
    if text.lower() == "this week":
        return day + timedelta(days=(6 if end else 0) - now.weekday())
    word, _, clock = text.lower().removeprefix("last ").partition(" ")
    days_ago = {"today": 0, "yesterday": 1}
    for number, name in enumerate(_WEEKDAYS):
        days = (now.weekday() - number) % 7
        days_ago[name] = days_ago[name[:3]] = days or (7 if text.lower().startswith("last ") else 0)
    if word in days_ago and re.fullmatch(r"(at )?[\d:]* ?([ap]m)?", clock):
        day -= timedelta(days=days_ago[word])
        return _parse_date(clock, day, end) if clock else day
    return _parse_date(text, day, end)


def _parse_date(text: str, day: datetime, end: bool) -> datetime:
    from dateutil import parser

    # The parser would take a mistyped age, such as 5m3, for a time of day.
    if re.match(r"[-+]|[\d.]+ ?[hms](?![a-z])", text.lower()):
        raise ValueError("it is neither an age nor a date")
    with warnings.catch_warnings(action="error"):  # A time zone that it does not know is only a warning.
        parsed = parser.parse(text, default=day)
        if (
            not re.match(r"\d{4}", text)
            and (other := parser.parse(text, default=day, dayfirst=True)) != parsed
        ):
            raise _AmbiguousDateError(f"{parsed:%Y-%m-%d} or {other:%Y-%m-%d}")
        # Omitted parts come from the default, so parsing with another default shows which were omitted.
        probe = parser.parse(text, default=datetime(2004, 1 + day.month % 12, 1 + day.day % 27))
    if probe.day != parsed.day and probe.month == parsed.month:  # A whole month.
        first = parsed.replace(day=1)
        parsed = (first + timedelta(days=31)).replace(day=1) - timedelta(days=1) if end else first
    if probe.year != parsed.year and parsed.date() > day.date() + timedelta(days=31):
        parsed = parsed.replace(year=parsed.year - 1)  # In January, "24 Dec" means last month.
    return parsed
