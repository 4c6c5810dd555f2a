"""The engine's answers and fates, as users get them."""

from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from cpmon.engine.events import Outcome
from cpmon.engine.jit import Floats, Ints
from cpmon.engine.sets import members
from cpmon.kinds import Regime
from cpmon.logs.layout import Layout
from cpmon.regime.audit import CELLS, METHOD, REGIME, ROW, THRESHOLD

_REGIMES = [*Regime.__members__, None]
_REASONS = {
    Outcome.UNKNOWN_CLASS: "unknown_class",
    Outcome.TOO_LATE: "too_late",
    Outcome.OTHER_CONTENT: "conflicting_prediction",
    Outcome.OTHER_LABEL: "conflicting_label",
}


class Prediction(NamedTuple):
    """The result columns of one row. All but `id` are None if the row was set aside."""

    id: Any
    lower: float | None = None
    upper: float | None = None
    set: list[str] | None = None
    threshold: float | None = None
    method: str | None = None
    regime: str | None = None


class Receipt(NamedTuple):
    """How many rows a call took, how many it set aside, and why. A repeat counts as accepted."""

    accepted: int
    rejected: int
    reasons: dict[str, int]


class Results:
    """Puts names to the answers of one monitor."""

    def __init__(self, layout: Layout, methods: Sequence[str]) -> None:
        """`methods` has the name of each candidate, and last the name of what issues where there is none."""
        self._layout, self._methods = layout, list(methods)

    def frame(self, ids: pl.Series, answers: Floats) -> pl.DataFrame:
        bad = np.isnan(answers[:, ROW])
        if self._layout.classes:
            sets = {"set": self._sets(answers, self._layout.classes.names)}
        else:
            sets = {name: pl.Series(answers[:, CELLS + side]) for side, name in enumerate(("lower", "upper"))}
        frame = pl.DataFrame(
            {
                "id": ids,
                **sets,
                "threshold": pl.Series(answers[:, THRESHOLD], nan_to_null=True),
                "method": _named(answers[:, METHOD], self._methods),
                "regime": _named(answers[:, REGIME], _REGIMES),
            }
        )
        return (
            frame.with_columns(pl.when(pl.Series(~bad)).then(pl.exclude("id")).name.keep())
            if bad.any()
            else frame
        )

    def one(self, name: Any, answer: list[float]) -> Prediction:
        row, threshold, method, regime = answer[:CELLS]
        if row != row:
            return Prediction(name)
        lower = upper = chosen = None
        if (classes := self._layout.classes) is None:
            lower, upper = answer[CELLS:]
        else:
            chosen = [
                classes.names[k] for k in members(np.array([answer[CELLS:]]), len(classes.names))[0].tolist()
            ]
        known = threshold if threshold == threshold else None
        return Prediction(
            name, lower, upper, chosen, known, self._methods[int(method)], _REGIMES[int(regime)]
        )

    def _sets(self, answers: Floats, names: list[str]) -> pl.Series:
        listed, sizes = members(np.ascontiguousarray(answers[:, CELLS:]), len(names))
        everything = pl.Series(names, dtype=pl.String).gather(listed).implode()
        spans = pl.DataFrame({"start": np.cumsum(sizes) - sizes, "size": sizes})
        return spans.with_columns(set=pl.lit(everything).first().list.slice("start", "size"))["set"]

    def reasons(self, fates: Ints) -> Counter[str]:
        """Count the events that need reporting, by reason."""
        reasons: Counter[str] = Counter()
        counts = np.bincount(fates[:, 0])
        for outcome in np.flatnonzero(counts).tolist():
            if outcome >= Outcome.UNKNOWN_CLASS:
                reason = _REASONS.get(outcome) or self._layout.reason(outcome - Outcome.BAD_FIELD)
                reasons[reason] += int(counts[outcome])
        return reasons


def _named(codes: Floats, names: Sequence[str | None]) -> pl.Series:
    """Return the name of each code. The last name serves for -1 and NaN."""
    table = pl.Series(names, dtype=pl.String)
    if len(codes) and (codes == codes[0]).all():
        return table.new_from_index(int(codes[0]) % len(names), len(codes))
    return table.gather(np.nan_to_num(codes, nan=-1).astype(np.int64))
