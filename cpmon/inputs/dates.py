"""Reads the usual spellings of a time. Whether 01/02 is in January is never guessed."""

import re
from contextlib import suppress
from datetime import UTC, datetime, timedelta, timezone, tzinfo
from zoneinfo import ZoneInfo

import polars as pl

_MONTHS = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")
# CST, IST and BST are left out, since each names several zones.
_HOURS = {"z": 0, "utc": 0, "gmt": 0, "wet": 0, "west": 1, "cet": 1, "cest": 2, "eet": 2, "eest": 3, "jst": 9}
_HOURS |= {
    "est": -5,
    "edt": -4,
    "cdt": -5,
    "mst": -7,
    "mdt": -6,
    "pst": -8,
    "pdt": -7,
    "aest": 10,
    "aedt": 11,
}
_LONGEST = 80
_SPELLED = re.compile(
    r"""
    (?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*,?\ )?
    (?P<first>\d{1,4}|[a-z]{3,9}) (?P<mark>[-/.\ ])\ ? (?P<second>\d{1,2}|[a-z]{3,9})
    [-/.,\ ]{1,2} (?P<third>\d{1,4})
    (?:
        (?:[t:_]|,?\ ) (?P<hour>\d{1,2}) : (?P<minute>\d\d)
        (?: : (?P<seconds>\d\d) (?:[.,](?P<fraction>\d+))? )?
        \ ?(?P<half>[ap]m)?
        \ ?(?P<name>[a-z]{1,5})?
        (?: (?P<sign>[+-]) (?P<hours>\d{1,2}) (?: :?(?P<minutes>\d\d) )? (?:\ ?[\[(].*[\])] | \ [a-z]+)? )?
    )?
    """,
    re.VERBOSE | re.ASCII,
)
_ISO = re.compile(r"\d{4}-\d\d-\d\d(?:([T ])\d\d:\d\d(:\d\d(?:\.\d+)?)?(Z|[+-]\d\d(?::?\d\d)?)?)?", re.ASCII)
_YEAR_1000 = -30_610_224_000 * 10**6


def parse(text: str, order: str | None = None, zone: str | None = None) -> datetime:
    """Read one time, or raise ValueError.

    `order` is day-first, month-first or a pattern for `strptime`. An unknown abbreviation is taken to
    stand for `zone`, which `seconds` then applies.

    >>> parse("1 Mar 2026 2:30 PM CET").isoformat(), parse("01/03/2026", "day-first").isoformat()
    ('2026-03-01T14:30:00+01:00', '2026-03-01T00:00:00')
    """
    if order and "%" in order:
        with suppress(ValueError):
            return datetime.strptime(text.strip(), order)
    found = _SPELLED.fullmatch(" ".join(text.lower().split())) if len(text) <= _LONGEST else None
    if found is None:
        return datetime.fromisoformat(text.strip())
    hour, minute, second = (int(part or 0) for part in found.group("hour", "minute", "seconds"))
    if half := found["half"]:
        if not 1 <= hour <= 12:
            raise ValueError(text)
        hour = hour % 12 + 12 * (half == "pm")
    microsecond = int((found["fraction"] or "")[:6].ljust(6, "0"))
    return datetime(*_day(found, order), hour, minute, second, microsecond, _offset(found, zone))


def _day(found: re.Match[str], order: str | None) -> tuple[int, int, int]:
    first, second, year = found.group("first", "second", "third")
    if len(first) == 4 and first.isdigit():
        year, month, day = first, second, year
    elif first.isalpha() or (second.isdigit() and order == "month-first"):
        month, day = first, second
    elif second.isalpha() or order == "day-first" or found["mark"] == "." or int(first) == int(second):
        day, month = first, second
    else:
        raise ValueError("the order of day and month is unknown")
    if len(year) not in (2, 4):
        raise ValueError(year)
    century = 0 if len(year) == 4 else 2000 if int(year) < 69 else 1900
    return century + int(year), int(month) if month.isdigit() else _MONTHS.index(month[:3]) + 1, int(day)


def _offset(found: re.Match[str], zone: str | None) -> tzinfo | None:
    if found["sign"]:
        offset = timedelta(hours=int(found["hours"]), minutes=int(found["minutes"] or 0))
        return timezone(-offset if found["sign"] == "-" else offset)
    if (name := found["name"]) in _HOURS:
        return timezone(timedelta(hours=_HOURS[name]))
    if name and not zone:
        raise ValueError(f"the zone {name} is unknown")
    return None


def seconds(moment: datetime, zone: str | None = None) -> float:
    """Return seconds since 1970. A time without a zone is in `zone`, which may be `local`, or else in UTC."""
    if moment.tzinfo is None and zone != "local":
        moment = moment.replace(tzinfo=ZoneInfo(zone) if zone else UTC)
    return moment.timestamp()


def iso_microseconds(text: pl.Series) -> pl.Series:
    """Read at once the times that are in ISO 8601 and spelled like the first one. The others are null."""
    found = _ISO.fullmatch(text.first(ignore_nulls=True) or "")  # type: ignore[arg-type]
    if found is None:
        return pl.repeat(None, len(text), dtype=pl.Int64, eager=True)
    mark, second, zone = found.groups()
    parts = {"%Y-%m-%d": True, f"{mark}%H:%M": mark, ":%S%.f": second, "%#z": zone}
    pattern = "".join(part for part, present in parts.items() if present)
    counts = text.str.to_datetime(pattern, time_unit="us", strict=False).dt.epoch("us")
    # The pattern would also take the 26 of 26-03-01 for a year.
    return counts.set(counts < _YEAR_1000, None)
