"""Group-conditional adaptive conformal inference."""

import numpy as np
from pydantic import Field

from cpmon.plugin import (
    Block,
    Bools,
    Floats,
    Guarantee,
    InputError,
    Ints,
    Method,
    MethodOptions,
    Need,
    Schema,
    Setup,
    grown,
    hookimpl,
    scan,
)
from cpmon_shared.debts import Debts, charge, delay_of, find_groups, issue, judge
from cpmon_shared.kernels import Packed

_NO_SEGMENTS = np.zeros(0, np.int64)


class GCACIOptions(MethodOptions):
    eta: float = Field(0.05, gt=0)
    """The step of all of a row's groups together, as a share of the scores' range."""
    score_range: float | None = Field(None, gt=0)
    """Fixes that range. Otherwise it is that of the calibration scores, less 1% at each end."""
    patience: float | None = Field(50, gt=0)
    """The step is halved where this many other labels come before a row's own. None keeps the full step."""
    features: tuple[str, ...] | None = None
    """The features to group by. By default all are used."""


class GCACI(Method):
    """The threshold is the window's quantile, plus a step times the debts of the groups that the row is in.

    A group's debt is the sum of miss - alpha over its labels, so that step times debt is the paper's theta. A row
    is in one group for each feature, in two for the output, and in that of its segment.
    A late label is held against the set that was issued for it.

    >>> import cpmon
    >>> monitor = cpmon.Monitor(method="gcaci", options={"eta": 0.1, "score_range": 300})
    >>> _ = monitor.calibrate({"x_hour": [12] * 19, "prediction": [0] * 19, "label": range(1, 20)})
    >>> _ = monitor.predict([{"x_hour": 8, "prediction": 0, "label": 50}])
    >>> monitor.predict({"x_hour": [8, 9, 9], "prediction": [0, 0, 5]})["threshold"].to_list()
    [45.0, 36.0, 18.0]

    Reference: Ramalingam, Kiyani and Roth (2025), The Relationship between No-Regret Learning and Online
    Conformal Prediction.
    """

    name = "gcaci"
    Options = GCACIOptions
    state = ("debts", "step")
    guarantee = Guarantee(
        "After T labels, the miss rate of a group with n of them is within "
        "sqrt(T (2 B / smallest step + k (2 D + 1))) / n of alpha.",
        "Each score is within B of the quantile for its row. A row is in k groups. "
        "At most D other labels arrive between a prediction and its own.",
    )

    def __init__(self, setup: Setup, options: GCACIOptions) -> None:
        super().__init__(setup, options)
        self._segment = setup.indices.get("segment")
        wanted = setup.features if options.features is None else options.features
        features = [j for j, name in enumerate(setup.features) if name in wanted]
        self.debts = Debts(setup, features, further=self._segment is not None)
        self.step = 0.0
        """What a debt of 1 in one group adds to the threshold, with labels at once."""

    @classmethod
    def uses_features(cls, options: GCACIOptions) -> bool:
        return options.features != ()

    @classmethod
    def uses_window_features(cls, options: GCACIOptions) -> bool:
        return False

    @classmethod
    def needs(cls, options: GCACIOptions, schema: Schema) -> list[Need]:
        if unknown := [name for name in options.features or () if name not in schema.features]:
            known = ", ".join(schema.features) or "none"
            raise InputError(f"gcaci: {unknown[0]!r} is not a feature; the rows have {known}")
        return []

    def calibrate(self, block: Block, score: Floats) -> None:
        self.debts.calibrate(block)
        finite = np.sort(score[np.isfinite(score)])
        tail = len(finite) // 100
        # Scores that are all equal have no range, and a step of 0 would never move.
        measured = (finite[-1 - tail] - finite[tail] or abs(finite).max()) if len(finite) else 0.0
        size = self.options.score_range or float(measured) or 1.0
        self.step = self.options.eta * size / len(self.debts.members)

    @hookimpl
    def threshold_correction(self, block: Block, threshold: Floats, fit: Floats) -> Floats:
        debts, segments, result = self.debts, _NO_SEGMENTS, threshold.copy()
        if self._segment is not None:
            segments = debts.cuts.size + block.columns[:, self._segment].astype(np.int64)
            debts.values = grown(debts.values, segments.max() + 1)
        rule = self.setup.classify, self.setup.alpha, self.step, float(self.options.patience or np.inf)
        _steer(rule, *debts.packed(block), debts.values, debts.members, segments, block.is_label, fit, result)
        return result

    def report(self) -> dict[str, float]:
        return {"step": self.step, "largest_debt": float(self.debts.values.max())}


@scan
def _steer(
    rule: Packed,
    grouping: Packed,
    timing: Packed,
    debts: Floats,
    members: Ints,
    segments: Ints,
    is_label: Bools,
    fit: Floats,
    threshold: Floats,
) -> None:
    classify, alpha, step, patience = rule
    for i in range(len(is_label)):
        find_groups(grouping, i, members)
        if len(segments):
            members[-1] = segments[i]
        if is_label[i]:
            error = judge(timing, i, fit, classify) - alpha
            for j in range(len(members)):
                charge(debts, members[j], error, -np.inf, np.inf)
            continue
        total = 0.0
        for j in range(len(members)):
            total += debts[members[j]]
        if total and np.isfinite(threshold[i]):
            threshold[i] += total * step / (1 + delay_of(timing) / patience)
        issue(timing, i, threshold[i])
