"""Conformal prediction for models whose own decisions choose the next inputs."""

from bisect import bisect_left
from typing import Any, ClassVar

import numpy as np
import polars as pl
from pydantic import Field

from cpmon.plugin import (
    Block,
    Bools,
    Floats,
    Guarantee,
    InputError,
    Ints,
    Method,
    Need,
    Options,
    Schema,
    Setup,
    Weights,
    hookimpl,
)
from cpmon_methods import permanents
from cpmon_methods.policies import Policies

POLICY, JOINS, POOL_INDEX = "policy", "to_calibration", "pool_index"
CELLS_PER_LABEL = 2**14
"""Acquired points wait until there is one for this many cells of the programme, or a new policy comes."""
LONGEST = 1024
"""The most events in one call, so that finding the next cut does not read a whole log."""
SCORE, VERSION, INPUTS = range(3)
"""The columns of a point."""


class KnownAcquisitionOptions(Options):
    policies: Any = None
    """Each policy's probabilities up to a constant, by version; 0 drew the initial points. A list or dict of
    functions of a Polars frame, or of arrays over a pool; or a frame, or the path of a CSV or Parquet file,
    with the columns policy_0, policy_1 and so on. New versions may be added at any time. Old ones must not
    change."""
    inputs: tuple[str, ...] | None = Field(None, min_length=1)
    """The numeric columns that the functions are shown. By default they are the features."""
    depth: int | None = Field(None, ge=1)
    """Treats all but the last depth - 1 acquired points as initial ones, which voids the guarantee."""
    budget: int = Field(2**22, ge=1, le=2**28)
    """The most cells that the programme may take. Past it, the oldest acquired points are dropped."""
    window: ClassVar[None] = None


class KnownAcquisition(Method):
    """Weighs each point by the chance that it is the one the current policy drew, given all policies so far.

    Every row names the version that drew it in `policy`. With a table of policies, `pool_index` is its row
    there, from 0. A predicted row whose `to_calibration` is true joins the calibration set once its label has
    come. All scores must be those of one model: after a retrain, calibrate again on the same rows with new
    outputs.

    >>> import cpmon
    >>> policies = [lambda rows: rows["x_1"] * 0 + 1, lambda rows: rows["x_1"]]
    >>> monitor = cpmon.Monitor(method="known_acquisition", alpha=0.3, options={"policies": policies})
    >>> _ = monitor.calibrate([{"x_1": x, "policy": 0, "prediction": 0, "label": x} for x in range(1, 20)])
    >>> monitor.predict_one({"x_1": 10, "policy": 1, "prediction": 0}).threshold
    17.0

    Reference: Prinster, Stanton, Liu and Saria (2024), Conformal Validity Guarantees Exist for Any Data
    Distribution (and How to Find Them).
    """

    name = "known_acquisition"
    Options = KnownAcquisitionOptions
    state = ("initial", "acquired", "waiting", "quota", "dropped", "newest", "versions", "shares")
    guarantee = Guarantee(
        "Coverage is at least 1 - alpha.",
        "Each row is drawn with replacement by the policy it names, and joins calibration regardless of its "
        "values. Policies and model depend on training data alone, one model scores all rows, and the label "
        "given the inputs is unchanged.",
    )

    def __init__(self, setup: Setup, options: KnownAcquisitionOptions) -> None:
        super().__init__(setup, options)
        self._policies = Policies(options.policies)
        self._names = _inputs(options, self._policies, setup.features)
        self._places = [setup.index(name) for name in (POLICY, *self._names)]
        self.initial = self.acquired = self.waiting = np.zeros((0, INPUTS + len(self._names)))
        self.quota, self.dropped, self.newest = 0, 0, 0.0
        self.versions: list[float] = []
        self.shares = np.zeros((0, 0))
        self._aimed: tuple[Floats, float, Floats, Floats] | None = None

    @classmethod
    def check(cls, options: KnownAcquisitionOptions, alpha: float) -> None:
        if options.policies is None:
            raise InputError(
                "known_acquisition needs the option policies: a list of functions, or a table over the pool "
                "with the columns policy_0, policy_1 and so on"
            )
        Policies(options.policies)

    @classmethod
    def example(cls, rows: pl.DataFrame) -> tuple[dict[str, Any], dict[str, Any]]:
        # Policy v has drawn the doses of 400 rows, with a density in proportion to dose ** v.
        row, policies = np.arange(len(rows)), [lambda inputs, v=v: inputs["dose"] ** v for v in range(3)]
        version = np.minimum(row // 400, 2)
        dose = np.random.default_rng(0).power(version + 1)
        columns = {"dose": dose, POLICY: version, JOINS: (row < 200) | (row % 40 == 0)}
        return {"policies": policies, "inputs": ("dose",)}, columns

    @classmethod
    def needs(cls, options: KnownAcquisitionOptions, schema: Schema) -> list[Need]:
        policies = Policies(options.policies)
        needs = [
            Need(POLICY, "the version of the policy that drew the row, or 0 for the initial rows", low=0),
            Need(JOINS, low=0, high=1, optional=True),
        ]
        if policies.pool is not None:
            return [*needs, Need(POOL_INDEX, "the row in the table of policies", 0, policies.pool - 1)]
        if not (names := _inputs(options, policies, schema.features)):
            raise InputError("known_acquisition: the policies have nothing to read; give features, or inputs")
        return needs + [Need(name, "an input of the policies") for name in names]

    @classmethod
    def uses_window_features(cls, options: KnownAcquisitionOptions) -> bool:
        return False

    @classmethod
    def uses_features(cls, options: KnownAcquisitionOptions) -> bool:
        return options.inputs is None and Policies(options.policies).pool is None

    def calibrate(self, block: Block, score: Floats) -> None:
        points = self._points(block, score)[block.columns[:, self.setup.index(JOINS)] != 0]
        initial = points[:, VERSION] == 0
        self.initial, self.waiting = points[initial], points[~initial]
        self._refit()
        self.quota = 0

    def span(self, block: Block) -> int:
        """Stop where the policy changes, and after the label that fills the quota."""
        block = block.take(slice(LONGEST))
        versions = block.columns[:, self._places[0]]
        changes, joining = np.flatnonzero(versions != versions[0]), np.flatnonzero(self._joining(block))
        missing = 1 if self._due(versions[0]) else self.quota - len(self.waiting)
        return int(min([len(block), *changes[:1], *joining[missing - 1 : missing] + 1]))

    @hookimpl
    def weight(self, block: Block, score: Floats) -> Weights:
        points = self._points(block, score)
        version, scores = float(points[0, VERSION]), None
        if self._due(version):
            self._refit()
            scores = self._kept()[:, SCORE]
        basis, offsets = self._basis(version)
        logs = self._log_density([*self.versions, version], points)
        logs[:, :-1] += offsets
        shares, _ = _scaled(logs, axis=1)

        self.newest = max(self.newest, version)
        if (joining := self._joining(block)).any():
            self.waiting = np.concatenate([self.waiting, points[joining]])
        return Weights(shares[:, -1], basis, shares[:, :-1], scores=scores)

    def promise(self) -> Guarantee:
        if self.options.depth is None:
            return self.guarantee
        return Guarantee(f"None: weights that stop at depth {self.options.depth} are an approximation.", "")

    def report(self) -> dict[str, Any]:
        counts = {name: len(getattr(self, name)) for name in ("initial", "acquired", "waiting")}
        return counts | {"dropped": self.dropped, "exact": self.options.depth is None}

    def _points(self, block: Block, score: Floats) -> Floats:
        return np.column_stack([score, block.columns[:, self._places]])

    def _joining(self, block: Block) -> Bools:
        joining: Bools = block.is_label & (block.columns[:, self.setup.index(JOINS)] == 1)
        return joining

    def _kept(self) -> Floats:
        return np.concatenate([self.initial, self.acquired])

    def _log_density(self, versions: list[float], points: Floats) -> Floats:
        return self._policies.log_density(versions, points[:, INPUTS:], self._names)

    def _due(self, version: float) -> bool:
        return len(self.waiting) >= self.quota or (len(self.waiting) > 0 and version > self.newest)

    def _draws(self, acquired: Floats) -> tuple[Floats, Ints]:
        """Return the policies behind the initial points and these, and how many draws each counts for."""
        depth = self.options.depth
        own = acquired[max(len(acquired) - depth + 1, 0) if depth else 0 :, VERSION]
        return np.unique(np.pad(own, (len(self.initial) + len(acquired) - len(own), 0)), return_counts=True)

    def _refit(self) -> None:
        """Admit the waiting points, and drop the oldest acquired ones that the budget has no room for.

        The choice looks at counts alone, so the weights of the points that stay are exact.
        """
        if len(self.waiting) or not self.versions:
            acquired = np.concatenate([self.acquired, self.waiting])

            def affordable(start: int) -> bool:
                return bool(permanents.cost(self._draws(acquired[start:])[1]) <= self.options.budget)

            start = 0 if affordable(0) else bisect_left(range(len(acquired)), True, key=affordable)
            self.acquired, self.waiting, self.dropped = acquired[start:], acquired[:0], self.dropped + start
            versions, counts = self._draws(self.acquired)
            self.versions = versions.tolist()
            if self.versions:
                self.shares = permanents.log_shares(self._log_density(self.versions, self._kept()), counts)
        self.quota = permanents.cost(self._draws(self.acquired)[1]) // CELLS_PER_LABEL + 1

    def _basis(self, version: float) -> tuple[Floats, Floats]:
        """Return each kept point's weight, per unit of each policy's probability at the test point.

        The test point is drawn by `version`. Each column's scale is returned apart, as a logarithm.
        """
        if self._aimed is None or self._aimed[0] is not self.shares or self._aimed[1] != version:
            logs = self.shares + self._log_density([version], self._kept())
            self._aimed = self.shares, version, *_scaled(logs, axis=0)
        return self._aimed[2:]


def _inputs(
    options: KnownAcquisitionOptions, policies: Policies, features: tuple[str, ...]
) -> tuple[str, ...]:
    return (options.inputs or features) if policies.pool is None else (POOL_INDEX,)


def _scaled(logs: Floats, axis: int) -> tuple[Floats, Floats]:
    """Exponentiate so that the largest along the axis is 1. Also return the logarithm of that largest."""
    top = logs.max(axis=axis, keepdims=True, initial=-np.inf)
    return np.exp(logs - np.where(top > -np.inf, top, 0)), top
