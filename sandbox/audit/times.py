"""Moments as people type them, as records hold them, and as we show them."""

import re
import warnings
from contextlib import suppress
from datetime import UTC, datetime, timedelta

from sandbox.policy import units
from sandbox.util.errors import SandboxError

_WEEKDAYS = ("monday", "tuesday", "wednesday", "thursday", "friday", "saturday", "sunday")


def stamp(moment: datetime) -> str:
    """The record's spelling, which sorts as text."""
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


def read(typed: str, option: str, *, end: bool = False, now: datetime | None = None) -> str:
    """The first instant of what was typed, or with `end` its last: `--until friday` includes Friday."""
    try:
        return stamp(_moment(" ".join(typed.split()), end, now or datetime.now()))
    except _AmbiguousError as error:
        raise SandboxError(f"{option}: {typed!r} could be {error}: write one of those") from None
    except (ValueError, ArithmeticError, OSError, Warning):
        raise SandboxError(
            f"{option}: {typed!r} is not a time: write one such as 2h, yesterday, monday, 2026-03-14, "
            "'14 March 09:30' or 2026-03-14T09:30Z"
        ) from None


class _AmbiguousError(Exception):
    pass


def _moment(typed: str, end: bool, now: datetime) -> datetime:
    if re.fullmatch("now|0 ?[smhdw]?", typed.lower()):
        return now
    if re.fullmatch(r"[\d.]*", typed) and not re.fullmatch(r"(19|20)\d{6}|\d+\.\d+\.\d+", typed):
        raise ValueError("a bare number has no unit")
    with suppress(ValueError):
        span = units.seconds(re.sub(r"^(last|an?) ", "1 ", typed.lower()).removesuffix("ago"))
        if not typed.isdigit():
            return now.astimezone() - timedelta(seconds=span)
    day = datetime.combine(now, datetime.max.time() if end else datetime.min.time())
    if typed.lower() == "this week":
        return day + timedelta(days=(6 if end else 0) - now.weekday())
    word, _, clock = typed.lower().removeprefix("last ").partition(" ")
    back = {"today": 0, "yesterday": 1}
    for number, name in enumerate(_WEEKDAYS):
        days = (now.weekday() - number) % 7
        back[name] = back[name[:3]] = days or (7 if typed.lower().startswith("last ") else 0)
    if word in back and re.fullmatch(r"(at )?[\d:]* ?([ap]m)?", clock):
        day -= timedelta(days=back[word])
        return _date(clock, day, end) if clock else day
    return _date(typed, day, end)


def _date(typed: str, day: datetime, end: bool) -> datetime:
    from dateutil import parser

    # The parser would take what is left of a mistyped age, such as 5m3, for a time of day.
    if re.match(r"[-+]|[\d.]+ ?[hms](?![a-z])", typed.lower()):
        raise ValueError("it is neither an age nor a date")
    with warnings.catch_warnings(action="error"):  # A time zone that it does not know is only a warning.
        found = parser.parse(typed, default=day)
        if (
            not re.match(r"\d{4}", typed)
            and (other := parser.parse(typed, default=day, dayfirst=True)) != found
        ):
            raise _AmbiguousError(f"{found:%Y-%m-%d} or {other:%Y-%m-%d}")
        # What was not typed comes from the default, so a second default shows what that is.
        probe = parser.parse(typed, default=datetime(2004, 1 + day.month % 12, 1 + day.day % 27))
    if probe.day != found.day and probe.month == found.month:  # A whole month.
        first = found.replace(day=1)
        found = (first + timedelta(days=31)).replace(day=1) - timedelta(days=1) if end else first
    if probe.year != found.year and found.date() > day.date() + timedelta(days=31):
        found = found.replace(year=found.year - 1)  # In January, "24 Dec" is the one that has been.
    return found
