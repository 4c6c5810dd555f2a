"""Finds broken inputs: those that show a signature, such as a constant or nulls, unlike anything they have done.

The observer `data` and the sets of `auto` both rest on it.
"""

from collections.abc import Callable, Sequence
from functools import lru_cache
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np

from cpmon.plugin import Array, Block, Bools, Floats, Setup, Stateful, read_only
from cpmon_shared import bins
from cpmon_shared.faults import reference, scanning, shapes, words
from cpmon_shared.faults.accounts import tolerated
from cpmon_shared.faults.records import (
    ACCOUNT,
    CLOCK,
    COLUMN,
    CUTS,
    FAR,
    KINDS,
    NULL,
    RESHAPED,
    STRETCH,
    STUCK,
    TINY,
    WORDS,
)

WIDE = 16
"""A list with this many parts is one input."""
OWN_REFERENCE = 500
"""Without calibration rows, so many live ones are the reference."""
_FEWEST_ROWS = 100


class Fault(NamedTuple):
    words: str
    """What it was and is, as a sentence without its subject."""
    time: float
    position: int


@lru_cache(maxsize=16)
def inputs_in(features: tuple[str, ...]) -> list[tuple[str, int, int]]:
    """Return each input's name, first feature and number of features."""
    found: list[tuple[str, int, int]] = []
    for stem, parts in groupby(enumerate(features), lambda each: each[1].rstrip("0123456789.") + "."):
        own = list(parts)
        if len(own) >= WIDE and all(name.startswith(stem) for _, name in own):
            found.append((stem[:-1], own[0][0], len(own)))
        else:
            found += [(name, place, 1) for place, name in own]
    return found


class Inspector(Stateful):
    """Watches the inputs and the output of one stream of predictions. How it is cut into blocks makes no difference."""

    state = ("clock", "columns", "accounts", "known", "recent", "shapes", "early")

    def __init__(self, setup: Setup) -> None:
        self._setup, self._inputs = setup, inputs_in(setup.features)
        self.clock, self.columns = np.zeros(1, CLOCK), np.zeros(0, COLUMN)
        self.clock["time"], self.clock["grouped"] = np.nan, setup.grouped
        self.accounts, self.known = np.zeros((0, len(KINDS)), ACCOUNT), np.zeros((0, 2, WORDS), np.uint64)
        self.recent, self.shapes = np.zeros((0, STRETCH), np.float32), np.zeros((0, 4, CUTS), np.float32)
        """Each input's latest values, and its shape in the reference."""
        self.early: list[Array] = []
        """The features and outputs of the first rows, while there is no reference."""

    def calibrate(self, block: Block, categorical: Sequence[bool] | Bools) -> None:
        if len(block) >= _FEWEST_ROWS:
            self._learn(block.features, block.outputs, categorical)

    def advance(self, block: Block, start: int, broken: Bools, categorical: Sequence[bool] | Bools) -> int:
        """Mark the broken predictions from `start` on. Returns the one at which a fault opened or ended, if any.

        Otherwise it returns the number of events.
        """
        if not len(self.columns):
            start = self._gather(block, categorical) + 1
        own = self.clock, self.columns, self.accounts, self.known, (self.recent, self.shapes)
        return scanning.inspect(
            *own, block.is_label, block.features, block.outputs, block.tags, start, broken
        )

    def broken(self) -> list[int]:
        """Return the inputs that have an open fault. The output is the last."""
        return list(np.flatnonzero(self.accounts["open"].any(axis=1)).tolist())

    def name(self, j: int) -> str | None:
        """None stands for the model's output."""
        return self._inputs[j][0] if j < len(self._inputs) else None

    def fault(self, j: int, category: Callable[[int, float], str | None] = lambda *_: None) -> Fault:
        """Return an input's open fault, or else the one that has just ended. `category` names a feature's code."""
        column, accounts = self.columns[j], self.accounts[j]
        kinds = np.flatnonzero(
            accounts["open"] if accounts["open"].any() else accounts["ended"] == accounts["ended"].max()
        )
        first = kinds[accounts["began"][kinds].argmin()]
        kinds = lasting if len(lasting := kinds[accounts["quiet"][kinds] == 0]) else kinds
        # A signature that a few rows have by chance does not describe what has happened to all.
        shares = accounts["odd"][kinds] / np.maximum(accounts["seen"][kinds], 1)
        kind = kinds[(shares >= shares.max() / 2).argmax()]
        said = words.describe(column, accounts[kind], kind, lambda code: category(int(column["first"]), code))
        return Fault(said, float(accounts["time"][first]), int(accounts["position"][first]))

    def look_swapped(self, first: int, second: int) -> bool:
        """Whether each of two inputs has the other's distribution, or odd values where the other's used to lie."""
        if self.accounts[first, RESHAPED]["open"] and self.columns[first]["partner"] == second:
            return True
        for own, other in ((first, second), (second, first)):
            accounts, column = self.accounts[own, [FAR, TINY]], self.columns[other]
            margin = (column["high"] - column["low"]) / 2
            inside = (column["low"] - margin <= accounts["value"]) & (
                accounts["value"] <= column["high"] + margin
            )
            if not (accounts["open"] & inside).any():
                return False
        return True

    def _learn(self, features: Array, outputs: Floats, categorical: Sequence[bool] | Bools) -> None:
        """Take reference rows. A fault that they show too is none from now on."""
        if not len(self.columns):
            self._lay_out(outputs.shape[1], categorical)
        rows, self.early = bins.sample(len(features)), []
        features, outputs = read_only(features[rows]), read_only(outputs[rows])
        for j, (column, accounts) in enumerate(zip(self.columns, self.accounts, strict=True)):
            values = scanning.values_of(column["first"], column["width"], features, outputs)
            reference.learn(column, accounts, self.known, self.shapes[j], values)
            for kind in np.flatnonzero(accounts["open"]).tolist():
                if (
                    shapes.is_like_reference(self.recent, self.shapes, j)
                    if kind == RESHAPED
                    else _is_usual(column, accounts[kind], kind, values)
                ):
                    accounts["open"][kind], accounts["score"][kind], column["run"] = False, 0, 1

    def _gather(self, block: Block, categorical: Sequence[bool] | Bools) -> int:
        """Keep predictions until they make a reference. Returns the last event that went into it."""
        rows = np.flatnonzero(~block.is_label)[: OWN_REFERENCE - (len(self.early[0]) if self.early else 0)]
        fresh: list[Array] = [block.features[rows], block.outputs[rows]]
        if self.early:
            fresh = [np.concatenate(pair) for pair in zip(self.early, fresh, strict=True)]
        features, outputs = self.early = [read_only(each) for each in fresh]
        if len(features) < OWN_REFERENCE:
            return len(block)
        self._learn(features, outputs, categorical)
        self.columns["changes"] = self.columns["reference_changes"]
        return int(rows[-1])

    def _lay_out(self, outputs: int, categorical: Sequence[bool] | Bools) -> None:
        places = [(first, width) for _, first, width in self._inputs] + [(0, 0)] * (outputs > 0)
        coded = np.array([width == 1 and categorical[first] for first, width in places], np.bool_)
        columns = self.columns = np.zeros(len(places), COLUMN)
        columns["first"], columns["width"] = np.reshape(places, (-1, 2)).T
        columns["bits"] = np.where(coded, coded.cumsum() - 1, -1)
        columns["scaled"] = ~coded & ((columns["width"] > 0) | (not self._setup.classify))
        columns["low"], columns["high"], columns["last"], columns["rest"] = np.inf, -np.inf, np.nan, np.nan
        columns["common"] = columns["pile"] = columns["gone"] = np.nan
        self.recent = np.full((len(places), STRETCH), np.nan, np.float32)
        self.shapes = np.full((len(places), 4, CUTS), np.nan, np.float32)
        self.accounts = np.zeros((len(places), len(KINDS)), ACCOUNT)
        self.accounts["value"] = np.nan
        self.known = np.zeros((coded.sum(), 2, WORDS), np.uint64)


def _is_usual(column: Any, account: Any, kind: int, values: Floats) -> bool:
    """Whether reference values show an open fault too."""
    share = account["odd"] / account["seen"]
    if kind == NULL:
        return bool(share <= tolerated(kind, float(account["usual"])))
    if kind == STUCK:
        return bool(
            np.isclose(values, account["value"], rtol=1e-6, atol=0).mean() > 0.5
            and column["longest"] > len(values) / 2
        )
    values = values.astype(np.float32)
    if column["bits"] >= 0:
        return bool((values == np.float32(account["value"])).any())
    return bool(np.mean((account["least"] <= values) & (values <= account["most"])) > max(share / 2, 0.01))
