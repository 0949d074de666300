import time
from datetime import datetime

import pytest

from sandbox.audit import times
from sandbox.util.errors import SandboxError

NOW = datetime(2026, 3, 18, 12, 0)  # A Wednesday.


@pytest.fixture(autouse=True)
def two_hours_east():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TZ", "EAST-2")
        time.tzset()
        yield
    time.tzset()


@pytest.mark.parametrize(
    ("text", "since", "until"),
    [
        ("2h", "03-18 10:00:00", "03-18 10:00:00"),
        (" 2 Hours ago ", "03-18 10:00:00", "03-18 10:00:00"),
        ("last week", "03-11 12:00:00", "03-11 12:00:00"),
        ("this week", "03-16 00:00:00", "03-22 23:59:59"),
        ("today", "03-18 00:00:00", "03-18 23:59:59"),
        ("Yesterday 9:30", "03-17 09:30:00", "03-17 09:30:59"),
        ("friday", "03-13 00:00:00", "03-13 23:59:59"),
        ("last wed", "03-11 00:00:00", "03-11 23:59:59"),
        ("09:30", "03-18 09:30:00", "03-18 09:30:59"),
        ("2026-03-04", "03-04 00:00:00", "03-04 23:59:59"),
        ("2026/3/4", "03-04 00:00:00", "03-04 23:59:59"),
        ("20260304", "03-04 00:00:00", "03-04 23:59:59"),
        ("14.03.2026", "03-14 00:00:00", "03-14 23:59:59"),
        ("3/14/2026 2pm", "03-14 14:00:00", "03-14 14:59:59"),
        ("4 March", "03-04 00:00:00", "03-04 23:59:59"),
        ("Mar 4th, 2026", "03-04 00:00:00", "03-04 23:59:59"),
        ("feb 2026", "02-01 00:00:00", "02-28 23:59:59"),
        ("2026-01", "01-01 00:00:00", "01-31 23:59:59"),
        ("2026-03-04T09:30:00Z", "03-04 11:30:00", "03-04 11:30:00"),
    ],
)
def test_times_are_read_as_people_type_them(text, since, until):
    read = [times.local(times.parse(text, "--since", end=end, now=NOW)) for end in (False, True)]
    assert read == [f"2026-{since}", f"2026-{until}"]


def test_a_date_without_a_year_is_in_the_past():
    assert times.parse("24 Dec", "--since", now=NOW) == "2025-12-23T22:00:00.000000Z"


@pytest.mark.parametrize("text", ["01/02/2026", "1.2.26"])
def test_an_ambiguous_date_is_not_guessed(text):
    with pytest.raises(SandboxError, match="2026-01-02 or 2026-02-01"):
        times.parse(text, "--since", now=NOW)


@pytest.mark.parametrize(
    "text", ["", "30", "-5d", "2x", "5m3", "2026-02-30", "09:30 XYZ", "9" * 400 + "d", "3 months"]
)
def test_text_that_is_not_a_time_is_refused(text):
    with pytest.raises(SandboxError, match="not a time"):
        times.parse(text, "--since", now=NOW)
