"""Labels that come before any prediction has shown the task, and so cannot be read yet. They are kept as text."""

from collections.abc import Iterator, Sequence
from itertools import groupby

import polars as pl

from cpmon.config import Config
from cpmon.inputs import cells
from cpmon.inputs.columns import ID_SEPARATOR, Header, joined_id

Columns = dict[str, list[str | None]]


def as_columns(frame: pl.DataFrame, config: Config) -> tuple[Columns, int]:
    """Return the labels that are not null, and how many of them are left out for want of an id."""
    header = Header(frame.columns, config)
    ids = cells.texts(joined_id(frame, header.ids("it joins a label to its prediction"), ID_SEPARATOR))
    given = ~cells.is_null(cells.texts(frame[header.require("label")]))
    named = ids.str.strip_chars().ne_missing("") & ids.is_not_null()
    kept = frame.filter(given & named)
    columns = {name: cells.texts(kept[name]).to_list() for name in frame.columns if name in header.known()}
    columns[config.label] = columns.pop(header.require("label"))
    return columns, int((given & ~named).sum())


def frames(calls: Sequence[Columns]) -> Iterator[pl.DataFrame]:
    """Yield the labels of these calls in order, in as few frames as their columns allow."""
    for names, run in groupby(calls, tuple):
        pieces = list(run)
        yield pl.DataFrame(
            [pl.Series(name, [v for each in pieces for v in each[name]], pl.String) for name in names]
        )


def distinct(calls: Sequence[Columns], config: Config) -> int:
    """Return how many ids have a label."""
    return len({row for frame in frames(calls) for row in frame[Header(frame.columns, config).ids()].rows()})
