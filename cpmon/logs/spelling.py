"""Settles for a file what one cell cannot tell: the decimal mark, the order in dates, and the zone."""

from contextlib import suppress
from functools import partial

import numpy as np
import polars as pl

from cpmon.errors import InputError
from cpmon.inputs import cells, dates
from cpmon.inputs.names import Names, plain
from cpmon.inputs.outputs import is_packed
from cpmon.logs.reading import Findings, Reading

_NUMBER = {
    "point": r"^[+-]?([0-9]*|[1-9][0-9]{0,2}(,[0-9]{3})+)(\.[0-9]+)?([eE][+-]?[0-9]+)?$",
    "comma": r"^[+-]?([0-9]*|[1-9][0-9]{0,2}(\.[0-9]{3})+)(,[0-9]+)?([eE][+-]?[0-9]+)?$",
}
_EITHER = r"^[+-]?[1-9][0-9]{0,2}[.,][0-9]{3}$"
_YEAR_LAST = r"^\s*([0-9]{1,2})[-/ ]([0-9]{1,2})[-/ ]([0-9]{4}|[0-9]{2})(?:[^0-9]|$)"
_SERIALS = 30_000, 60_000
"""The days of 1982 to 2064, as a spreadsheet counts them."""
_SERIAL_OF_1970 = 25_569


class Spelling:
    """Respells one file's chunks so that `cells` reads them right. Clean columns are passed on untouched."""

    def __init__(
        self, where: str, names: Names, reading: Reading, findings: Findings, delimiter: str | None = None
    ) -> None:
        self._where, self._names, self._reading, self._findings = where, names, reading, findings
        self._delimiter = delimiter
        self._marks: set[str] = set()
        self._orders: dict[str, str | None] = {}

    def __call__(self, frame: pl.DataFrame) -> pl.DataFrame:
        names, changed, numbers = self._names, [], []
        for column in frame.iter_columns():
            name = plain(column.name)
            if name in names.times:
                changed.append(self._times(column))
            elif name in names.of("id"):
                changed.append(self._ids(column))
            elif name == names.prefix and is_packed(column):
                continue
            elif column.dtype == pl.String and name not in names.keys:
                numbers.append(_without_nulls(column) if name in names.of("lower", "upper") else column)
        respelled = {column.name: column for column in (*changed, *numbers, *self._numbers(numbers))}
        return pl.DataFrame([respelled.get(column.name, column) for column in frame.iter_columns()])

    def _ids(self, column: pl.Series) -> pl.Series:
        if column.dtype.is_float():
            rounded = column.abs() > 2 ** (24 if column.dtype == pl.Float32 else 53)
        elif column.dtype == pl.String:
            column = _without_nulls(column) if len(self._names.of("id") - self._names.times) == 1 else column
            if not column.str.contains(".", literal=True).any():
                return column
            # A data frame writes whole numbers so, once one of them is missing.
            if column.str.contains(r"^\s*-?[0-9]+\.0+\s*$").all():
                column = column.str.replace(r"\.0+\s*$", "")
            rounded = column.str.contains(r"^[0-9]\.[0-9]+[eE]\+[0-9]+$")
        else:
            return column
        self._findings.counts["Ids that lost digits as decimal numbers; export ids as text"] += int(
            rounded.sum()
        )
        return column

    def _numbers(self, columns: list[pl.Series]) -> list[pl.Series]:
        """Return the columns that need it, with a point for decimals and no mark between thousands."""
        given, marks = self._reading.decimal, self._marks
        with_commas = [cells.plain_numbers(c) for c in columns if c.str.contains(",", literal=True).any()]
        if "comma" not in marks and any(_shows("comma", column) for column in with_commas):
            marks.add("comma")
        # Where semicolons part the cells, commas are the usual decimal mark, and 1.234 may be a whole number.
        if not (with_commas or "comma" in (given, *marks) or self._delimiter == ";"):
            return []
        if "point" not in marks and any(_shows("point", column) for column in columns):
            marks.add("point")
        if (given or "".join(marks)) == "point":
            return [_respelled(column, "point") for column in with_commas]
        return [
            _respelled(column, given or self._mark(column)) for column in map(cells.plain_numbers, columns)
        ]

    def _mark(self, column: pl.Series) -> str:
        """Return the decimal mark: the file's, or the column's own if the file shows both."""
        marks = self._marks if len(self._marks) < 2 else {mark for mark in _NUMBER if _shows(mark, column)}
        if len(marks) == 1:
            return next(iter(marks))
        doubtful = column.filter(column.str.contains(_EITHER))
        if self._delimiter != ";" and "comma" not in marks:
            doubtful = doubtful.filter(doubtful.str.contains(",", literal=True))
        if len(doubtful):
            raise self._doubt(
                column, doubtful[0], "may have decimals or thousands", "decimal=point or --read decimal=comma"
            )
        return "point"

    def _times(self, column: pl.Series) -> pl.Series:
        """Return times that need no context: as they are, or as seconds since 1970."""
        if column.dtype == pl.Null:
            return column
        zone = self._reading.timezone
        if column.dtype.is_temporal():
            zoned = getattr(column.dtype, "time_zone", None) is not None
            self._findings.zoned |= set() if zone else {zoned}
            if zoned or not zone:
                return column
        order = self._reading.dates or self._order(column)
        if column.dtype.is_numeric() and order != "serial" and "%" not in (order or ""):
            return column

        text = cells.texts(column)
        if order == "serial":
            text = _from_serial(text)
        self._check(text, order)
        if order in (None, "seconds") and zone is None:
            return text
        values, unreadable = cells.by_value(text, partial(cells.seconds, order=order, zone=zone))
        # An infinite time marks its row as bad.
        values[unreadable] = np.inf
        counts = pl.Series(column.name, values, nan_to_null=True)
        return counts if column.dtype.is_numeric() else counts.cast(pl.String)

    def _order(self, column: pl.Series) -> str | None:
        """Return what `--read dates=` would say, if the column needs it and shows it."""
        if column.name not in self._orders and column.count():
            self._orders[column.name] = self._counted(column)
        if self._orders.get(column.name) is None and column.dtype == pl.String and column.count():
            self._orders[column.name] = self._day_order(column)
        return self._orders.get(column.name)

    def _counted(self, column: pl.Series) -> str | None:
        """Numbers count seconds, unless all are dates like 20260301, or look like a spreadsheet's days."""
        first = str(column.first(ignore_nulls=True)).strip()
        if len(first) == 8 and first.isdigit() and _are_compact_dates(column):
            return "%Y%m%d"
        if self._delimiter and first[:5].isdigit() and _are_serials(column):
            raise self._doubt(
                column, first, "may be a spreadsheet's day number", "dates=serial or --read dates=seconds"
            )
        return None

    def _day_order(self, column: pl.Series) -> str | None:
        spelled = column.filter(column.str.contains(_YEAR_LAST))
        if not len(spelled):
            return None
        one, other, year = (spelled.str.extract(_YEAR_LAST, part).cast(pl.Int32) for part in (1, 2, 3))
        # With two digits for the year, 26/03/01 may also start with it.
        day_first, month_first = ((one > 12) & (year > 99)).any(), (other > 12).any()
        if day_first != month_first and (day_first or (one <= 12).all()):
            return "day-first" if day_first else "month-first"
        if (one == other).all():
            return None
        raise self._doubt(
            column,
            spelled.filter(one != other)[0],
            "may have the day or the month first",
            "dates=day-first or --read dates=month-first",
        )

    def _check(self, text: pl.Series, order: str | None) -> None:
        """Stop if none of the first times can be read, since the file's order would silently stand in."""
        sample = [value for value in text.drop_nulls().head(100) if value.strip().lower() not in cells.NULLS]
        zone = self._reading.timezone
        for value in sample:
            if _is_time(value, order, zone):
                # A count since 1970 is no date, and says nothing of zones.
                with suppress(ValueError):
                    zoned = dates.parse(value, order).tzinfo is not None
                    self._findings.zoned |= set() if zone or value.strip().isdigit() else {zoned}
                return
        if sample and _is_time(sample[0], order, "UTC"):
            raise self._doubt(text, sample[0], "names no one zone", "timezone=NAME, as in America/Chicago")
        if sample:
            raise self._doubt(text, sample[0], "is not a time", "dates=PATTERN, as in %d%m%Y")

    def _doubt(self, column: pl.Series, value: str, doubt: str, remedy: str) -> InputError:
        return InputError(f"{self._where}: {value[:80]!r} in {column.name!r} {doubt}; give --read {remedy}")


def _without_nulls(text: pl.Series) -> pl.Series:
    return text.set(text.is_in(["", "NA", "N/A", "n/a", "#N/A", "null", "NULL", "None", "\\N"]), None)


def _shows(mark: str, text: pl.Series) -> bool:
    """Whether some cell is a number with this decimal mark, and none with the other."""
    other = "comma" if mark == "point" else "point"
    return bool((text.str.contains(_NUMBER[mark]) & ~text.str.contains(_NUMBER[other])).any())


def _respelled(text: pl.Series, mark: str) -> pl.Series:
    """Read numbers by the mark. One that only makes sense with the other mark is read by that."""
    by_point, by_comma = (text.str.contains(pattern).fill_null(False) for pattern in _NUMBER.values())
    by_comma = by_comma if mark == "comma" else by_comma & ~by_point
    commas = text.str.replace_all(".", "", literal=True).str.replace(",", ".", literal=True)
    return commas.zip_with(by_comma, text.str.replace_all(",", "", literal=True).zip_with(by_point, text))


def _counts(text: pl.Series) -> pl.Series:
    return text.str.strip_chars().str.replace(",", ".", literal=True).cast(pl.Float64, strict=False)


def _are_compact_dates(column: pl.Series) -> bool:
    days = cells.texts(column).drop_nulls().str.strip_chars().str.to_date("%Y%m%d", strict=False)
    return not days.has_nulls() and bool(days.dt.year().is_between(1970, 2100).all())


def _are_serials(column: pl.Series) -> bool:
    counts = _counts(cells.texts(column)).drop_nulls()
    return len(counts) > 0 and bool(counts.is_between(*_SERIALS).all())


def _from_serial(text: pl.Series) -> pl.Series:
    """Spell day numbers as times, to the millisecond, which is all that a spreadsheet keeps."""
    milliseconds = ((_counts(text) - _SERIAL_OF_1970) * 86_400_000).round()
    usable = (milliseconds.abs() < 1e14).fill_null(False)
    moments = milliseconds.set(~usable, None).cast(pl.Int64).cast(pl.Datetime("ms"))
    return moments.cast(pl.String).zip_with(usable, text)


def _is_time(text: str, order: str | None, zone: str | None) -> bool:
    try:
        cells.seconds(text, order, zone)
    except (ValueError, OverflowError):
        return False
    return True
