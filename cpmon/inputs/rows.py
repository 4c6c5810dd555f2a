"""The one way in for the rows of a call."""

from functools import lru_cache
from operator import attrgetter
from typing import Any

import polars as pl

from cpmon.config import Config
from cpmon.inputs.names import ROLES
from cpmon.inputs.nested import Mapper
from cpmon.inputs.tables import Rows, to_frame

MAX_EMPTY_CELLS = 8_000_000
"""How many nulls a call may gain where some rows lack parts that others have."""
_NAMING = ("id", "probabilities", "logits", "features", *ROLES)
_naming_of = attrgetter(*_NAMING)


def read_rows(rows: Rows, config: Config, known: tuple[str, ...] = ()) -> pl.DataFrame:
    """Return rows as the flat frame that a replay makes of them. A frame that is flat already is returned.

    `known` are the columns of the monitor's first rows, if it has had any; see `Mapper`.

    >>> read_rows([{"result": {"price": 3}, "x_at": [1, 2]}], Config(prediction="result.price")).to_dicts()
    [{'result.price': 3, 'x_at.0': 1, 'x_at.1': 2}]
    """
    frame = to_frame(rows)
    mapper, by_name, wanted = _plan(_naming_of(config), known, tuple(frame.columns))
    if by_name or any(mapper.spreads(frame.to_series(place)) for place in wanted):
        return mapper(frame, MAX_EMPTY_CELLS)
    return frame


def reshapes(columns: tuple[str, ...], config: Config, known: tuple[str, ...]) -> bool:
    """Whether `read_rows` may change rows that have these columns, whatever their values."""
    return _plan(_naming_of(config), known, columns)[1]


@lru_cache(maxsize=256)
def _plan(
    naming: tuple[Any, ...], known: tuple[str, ...], columns: tuple[str, ...]
) -> tuple[Mapper, bool, list[int]]:
    """Work out once what follows from names: whether to map in any case, and which columns to look into."""
    mapper = Mapper(Config(**dict(zip(_NAMING, naming, strict=True))), known=known)
    return (
        mapper,
        mapper.reshapes(columns),
        [place for place, name in enumerate(columns) if mapper.wants(name)],
    )
