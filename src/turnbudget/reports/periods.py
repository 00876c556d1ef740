"""Stretches of time, as people write them. All is in UTC unless it states an offset."""

import contextlib
import re
from datetime import UTC, date, datetime, time, timedelta
from typing import NamedTuple

from turnbudget.harness.errors import InvalidInput

_AGO = re.compile(r"([0-9]{1,5})([mhdw])")
_UNITS = {"m": "minutes", "h": "hours", "d": "days", "w": "weeks"}
_DAYS_AGO = {"today": 0, "yesterday": 1}


class Period(NamedTuple):
    """From `start` up to, and without, `end`. None leaves that side open."""

    start: datetime | None = None
    end: datetime | None = None

    def holds(self, moment: datetime) -> bool:
        return (self.start is None or self.start <= moment) and (self.end is None or moment < self.end)

    def __str__(self) -> str:
        ends = (("from", self.start), ("before", self.end))
        return " and ".join(f"{word} {at.astimezone(UTC):%Y-%m-%d %H:%M:%S} UTC" for word, at in ends if at)


ALWAYS = Period()


def period_between(since: str | None, until: str | None) -> Period:
    """A day given as `until` is included whole."""
    period = Period(_span(since)[0] if since else None, _span(until)[1] if until else None)
    if period.start and period.end and period.start >= period.end:
        raise InvalidInput(f"there is no time from {since} until {until}")
    return period


def period_named(text: str) -> Period:
    """A day, or `FROM..TO` with either side left out."""
    since, dots, until = text.partition("..")
    if dots:
        return period_between(since, until)
    start, end = _span(text)
    if start == end:
        raise InvalidInput(f"{text} is a moment: give a day, or a period as FROM..TO")
    return Period(start, end)


def _span(text: str) -> tuple[datetime, datetime]:
    """The start and the end of a day, or a moment twice."""
    now, text = datetime.now(UTC), text.strip()
    if ago := _AGO.fullmatch(text):
        moment = now - timedelta(**{_UNITS[ago[2]]: int(ago[1])})
        return moment, moment
    with contextlib.suppress(ValueError):
        day = now.date() - timedelta(_DAYS_AGO[text]) if text in _DAYS_AGO else date.fromisoformat(text)
        start = datetime.combine(day, time(), UTC)
        return start, start + timedelta(1) if day < date.max else datetime.max.replace(tzinfo=UTC)
    try:
        moment = datetime.fromisoformat(text)
    except ValueError:
        forms = "2026-03-01, 2026-03-01T09:30, today, yesterday, or an age such as 90m, 24h or 7d"
        raise InvalidInput(f"{text!r} is not a time: write {forms}") from None
    moment = moment if moment.tzinfo else moment.replace(tzinfo=UTC)
    return moment, moment
