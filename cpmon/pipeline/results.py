"""The engine's answers and outcomes, as users get them."""

from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from cpmon.engine.events import Outcome
from cpmon.engine.jit import Bools, Floats, Ints
from cpmon.engine.sets import CELLS, ORIGIN, THRESHOLD, covered, members
from cpmon.inputs.columns import Header, joined_id
from cpmon.inputs.layout import Layout
from cpmon.pipeline.issuing import ANSWERED, REGIMES
from cpmon.plugin.kinds import Regime

_REASONS = {
    Outcome.UNKNOWN_CLASS: "unknown_class",
    Outcome.TOO_LATE: "too_late",
    Outcome.OTHER_CONTENT: "conflicting_prediction",
    Outcome.OTHER_LABEL: "conflicting_label",
    Outcome.AMBIGUOUS: "ambiguous_label",
}
_NOT_REJECTED = ("unknown_class", "too_late")


class Prediction(NamedTuple):
    """The result columns of one row. All but `id` are None if the row was set aside."""

    id: Any
    lower: float | None = None
    upper: float | None = None
    set: list[str] | None = None
    threshold: float | None = None
    method: str | None = None
    regime: str | None = None
    pooled: bool | None = None
    """Under calibration per segment, whether the segment had too few scores for a threshold of its own."""
    levels: "dict[float, Prediction] | None" = None
    """With several alphas, the result for each."""
    answer: str | None = None
    """Under `max_error`, the likeliest class, or None to defer."""


class Receipt(NamedTuple):
    """How many rows a call took, how many it set aside, and why. A repeat counts as accepted."""

    accepted: int
    rejected: int
    reasons: dict[str, int]


def rejections(reasons: Counter[str]) -> dict[str, int]:
    """Return the reasons for which rows were set aside, as opposed to taken and reported."""
    return {reason: count for reason, count in sorted(reasons.items()) if reason not in _NOT_REJECTED}


def ids_of(frame: pl.DataFrame, header: Header) -> pl.Series:
    """Return the rows' ids as users are shown them."""
    parts = header.ids()
    return joined_id(frame, parts, "|") if parts else pl.repeat(None, len(frame), dtype=pl.String, eager=True)


def identity(frame: pl.DataFrame, header: Header) -> pl.DataFrame:
    """Return the columns that say which prediction a result is for: the id, its parts, the group and the version."""
    parts, ids = header.ids(), ids_of(frame, header)
    others = [*(parts if len(parts) > 1 else ()), header.role("by"), header.role("model_version")]
    taken = {None, *Prediction._fields, "covered"} - (set() if header.config.max_error else {"answer"})
    return pl.DataFrame(
        [ids.alias("id"), *(frame[str(name)] for name in dict.fromkeys(others) if name not in taken)]
    )


class Results:
    """Puts names to the answers of one monitor."""

    def __init__(
        self, layout: Layout, candidates: Sequence[Sequence[str]], otherwise: str, screen: str | None
    ) -> None:
        """`candidates` has their names for each alpha, and `otherwise` names what issues where there is none.

        `screen` names what issues the sets of rows with broken inputs.
        """
        self._layout, self._alphas = layout, layout.config.alpha
        self._pools = layout.config.calibrate_per == "segment"
        self._answers = bool(layout.config.max_error)
        regimes = [None, *Regime.__members__, *[None] * (REGIMES - len(Regime) - 1)]
        self._origins = [
            [
                (method, regime, pooled if self._pools else None)
                for method, pooled in [
                    (otherwise, True),
                    *((name, each) for each in (False, True) for name in names),
                    (screen, True),
                ]
                for regime in regimes
            ]
            for names in candidates
        ]

    def is_screened(self, origin: Floats) -> Bools:
        """Return which answers of the first alpha are those of rows with broken inputs."""
        return origin >= len(self._origins[0]) - REGIMES

    def frame(self, ids: pl.DataFrame, answers: Floats, labels: Floats | None = None) -> pl.DataFrame:
        """Return the result columns of the first alpha and, if there are several, of each, as in `lower_80`."""
        answered = []
        if self._answers and (classes := self._layout.classes):
            answered, answers = [_answered(answers[:, ANSWERED], classes.names)], answers[:, :ANSWERED]
        split = map(np.ascontiguousarray, np.hsplit(answers, len(self._alphas)))
        levels = [self._level(level, each, labels) for level, each in enumerate(split)]
        named = [
            column.alias(f"{column.name}_{100 * (1 - alpha):.10g}")
            for alpha, level in zip(self._alphas, levels, strict=True)
            for column in level
            if len(levels) > 1 and column.name != "regime"
        ]
        return pl.DataFrame([*ids, *levels[0], *answered, *named])

    def _level(self, level: int, answers: Floats, labels: Floats | None) -> list[pl.Series]:
        classes, origin = self._layout.classes, answers[:, ORIGIN]
        if classes:
            columns = [_sets(answers, classes.names)]
        else:
            sides = enumerate(("lower", "upper"), CELLS)
            columns = [pl.Series(name, answers[:, cell], nan_to_null=True) for cell, name in sides]
        columns.append(pl.Series("threshold", answers[:, THRESHOLD], nan_to_null=True))

        schema = {"method": pl.String, "regime": pl.String, "pooled": pl.Boolean}
        table = pl.DataFrame([*self._origins[level], (None, None, None)], schema, orient="row")
        if len(origin) and (origin == origin[0]).all():
            columns += [column.new_from_index(int(origin[0]), len(origin)) for column in table]
        else:
            columns.extend(table[np.nan_to_num(origin, nan=len(table) - 1).astype(np.uint32)])
        if not self._pools:
            columns.pop()
        if labels is not None:
            hits = covered(answers, CELLS, labels, classes is not None)
            columns.append(pl.Series("covered", hits, nan_to_null=True).cast(pl.Boolean))
        return columns

    def one(self, name: Any, answers: Floats) -> Prediction:
        """Return the result of one prediction, from its answers at every alpha."""
        if self._answers and (classes := self._layout.classes):
            chosen = answers.item(ANSWERED)
            answer = classes.names[int(chosen)] if chosen >= 0 else None
            return self._sets_of_one(name, answers[:ANSWERED])._replace(answer=answer)
        return self._sets_of_one(name, answers)

    def _sets_of_one(self, name: Any, answers: Floats) -> Prediction:
        if len(self._alphas) == 1:
            return self._one(name, answers, 0)
        split = answers.reshape(len(self._alphas), -1)
        levels = {alpha: self._one(name, split[level], level) for level, alpha in enumerate(self._alphas)}
        return levels[self._alphas[0]]._replace(levels=levels)

    def _one(self, name: Any, answer: Floats, level: int) -> Prediction:
        cells, classes = answer.tolist(), self._layout.classes
        if (origin := cells[ORIGIN]) != origin:
            return Prediction(name)
        threshold = cells[THRESHOLD] if self._layout.forecasts else None
        method, regime, pooled = self._origins[level][int(origin)]
        lower = upper = chosen = None
        if classes is None:
            lower, upper = cells[CELLS], cells[CELLS + 1]
        else:
            chosen = [classes.names[k] for k in members(answer[None], CELLS)[0].tolist()]
        return tuple.__new__(
            Prediction, (name, lower, upper, chosen, threshold, method, regime, pooled, None, None)
        )

    def reason(self, outcome: int) -> str:
        fault = outcome - Outcome.BAD_FIELD
        return _REASONS[Outcome(outcome)] if fault < 0 else self._layout.reason(fault)

    def reasons(self, outcomes: Ints) -> Counter[str]:
        """Count the events that need reporting, by reason."""
        reasons: Counter[str] = Counter()
        for outcome, count in enumerate(np.bincount(outcomes).tolist()):
            if count and outcome >= Outcome.UNKNOWN_CLASS:
                reasons[self.reason(outcome)] += count
        return reasons

    def receipt(self, outcomes: Ints, rows: int) -> Receipt:
        reasons = rejections(self.reasons(outcomes))
        return Receipt(rows - sum(reasons.values()), sum(reasons.values()), reasons)


def _answered(chosen: Floats, names: list[str]) -> pl.Series:
    places = np.where(chosen >= 0, chosen, len(names)).astype(np.uint32)
    return pl.Series("answer", [*names, None], pl.String).gather(places)


def _sets(answers: Floats, names: list[str]) -> pl.Series:
    if not len(answers):
        return pl.Series("set", [], pl.List(pl.String))
    listed, sizes = members(answers, CELLS)
    # A row that was set aside has no start, and so no set.
    starts = pl.Series(np.cumsum(sizes) - sizes).scatter(np.flatnonzero(np.isnan(answers[:, CELLS])), None)
    sets = pl.lit(pl.Series(listed).implode()).first().list.slice("start", "size")
    name = pl.element().replace_strict(
        pl.Series(range(len(names)), dtype=pl.UInt32), pl.Series(names, dtype=pl.String)
    )
    return pl.DataFrame({"start": starts, "size": sizes}).with_columns(set=sets)["set"].list.eval(name)
