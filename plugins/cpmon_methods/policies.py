"""The acquisition policies that a user supplies, and the cap that keeps a policy's sets finite."""

import os
from collections.abc import Mapping, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl
from numpy.typing import ArrayLike

from cpmon.plugin import Floats, InputError

_READERS: dict[str, Any] = {
    ".csv": lambda path: pl.read_csv(path, infer_schema_length=None, glob=False),
    ".parquet": lambda path: pl.read_parquet(path, glob=False),
}


class Policies:
    """Looks up policies by version, in the user's own list, dict, frame or file, so that it may grow.

    Each is a function of a Polars frame of inputs, or an array over a finite pool. Version 3 is the item 3 of
    a list, or the key or column `3` or `policy_3`.
    """

    def __init__(self, source: Any) -> None:
        self._path = Path(source) if isinstance(source, str | os.PathLike) else None
        self._source = {} if self._path else source
        self._table = lru_cache(maxsize=64)(self._log_table)
        first = self._find(0)
        self.pool = None if callable(first) else int(np.size(first))
        """How many inputs the pool has, or None if the policies are functions."""

    def log_density(self, versions: Sequence[float], inputs: Floats, names: Sequence[str]) -> Floats:
        """Return the logarithm of each policy's probability at each input, of shape (inputs, versions)."""
        result = np.empty((len(inputs), len(versions)))
        if self.pool is None:
            rows = pl.DataFrame(inputs, list(names), orient="row")
            for place, version in enumerate(versions):
                result[:, place] = _log(self._find(version)(rows), version, len(inputs))
            return result
        items = inputs[:, 0].astype(np.int64)
        if (items != inputs[:, 0]).any():
            raise InputError(f"known_acquisition: {names[0]} must be a whole number, the row in the table")
        for place, version in enumerate(versions):
            result[:, place] = self._table(version)[items]
        return result

    def _log_table(self, version: float) -> Floats:
        return _log(self._find(version), version, self.pool or 0)

    def _find(self, version: float) -> Any:
        if (found := self._lookup(version)) is None and self._path:
            self._source = _read(self._path)
            found = self._lookup(version)
        if found is None:
            raise InputError(
                f"known_acquisition: there is no policy {version:.15g}. Add it to the option policies, "
                f"as that item of a list, or as the column policy_{version:.15g} of a table"
            )
        return found

    def _lookup(self, version: float) -> Any:
        source, number = self._source, int(version)
        if number != version:
            return None
        if isinstance(source, Mapping) or hasattr(source, "columns"):
            keys = [key for key in (number, str(number), f"policy_{number}") if key in source]
            return source[keys[0]] if keys else None
        return source[number] if isinstance(source, Sequence | np.ndarray) and number < len(source) else None


def _read(path: Path) -> pl.DataFrame:
    if path.suffix.lower() not in _READERS:
        raise InputError(f"known_acquisition: the name of {path} must end in {' or '.join(_READERS)}")
    try:
        table: pl.DataFrame = _READERS[path.suffix.lower()](path)
    except (OSError, pl.exceptions.PolarsError) as error:
        raise InputError(f"known_acquisition: cannot read the policies in {path}: {error}") from error
    return table.rename(lambda name: name.strip().lower())


def _log(probabilities: Any, version: float, count: int) -> Floats:
    try:
        values = np.asarray(probabilities, np.float64).reshape(count)
    except (TypeError, ValueError):
        values = np.full(1, np.nan)
    if not ((values >= 0) & (values < np.inf)).all():
        raise InputError(
            f"known_acquisition: policy {version:.15g} must give a finite probability of at least 0 "
            f"for each of the {count:,} inputs"
        )
    with np.errstate(divide="ignore"):
        return np.log(values)


def query_cap(calibration: ArrayLike, pool: ArrayLike, alpha: float) -> float:
    """Return the pool's largest utility b at which sampling in proportion to min(utility, b) is safe.

    Safe means that b / (b + the sum of min(u, b) over the calibration utilities) is below alpha, so that no
    set is infinite at depth 1. The cap must change the policy that draws: capping weights afterwards is
    invalid. It reads the calibration inputs, so the guarantee of `known_acquisition` is then only
    approximate.

    >>> query_cap(calibration=[1] * 19, pool=[0.5, 1, 2, 4], alpha=0.1)
    2.0
    """
    seen, caps = (np.sort(np.asarray(values, np.float64), axis=None) for values in (calibration, pool))
    if not (0 < alpha < 1 and all(((each >= 0) & (each < np.inf)).all() for each in (seen, caps))):
        raise InputError("query_cap takes finite utilities of at least 0, and an alpha between 0 and 1")
    caps = caps[caps > 0]
    below = np.searchsorted(seen, caps)
    # In units of the cap, so that capped utilities add up without rounding.
    mass = np.concatenate([[0], seen.cumsum()])[below] / caps + (len(seen) - below)
    safe = caps[1 / (1 + mass) < alpha]
    if not len(safe):
        raise InputError(
            f"no utility in the pool keeps the sets finite at alpha = {alpha}; "
            "add calibration rows, or raise alpha"
        )
    return float(safe[-1])
