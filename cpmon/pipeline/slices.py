"""Candidates with a threshold of their own for each segment or class: Mondrian conformal prediction."""

from dataclasses import replace
from typing import Any

import numpy as np

from cpmon.engine.block import Block
from cpmon.engine.events import split
from cpmon.engine.jit import Bools, Floats, Ints, read_only
from cpmon.pipeline.candidate import Candidate, Issue, by_class, highest
from cpmon.plugin.kinds import Setup
from cpmon.plugin.recipe import CandidateSpec

OVERFLOW = 0
"""The code of the segments past the cap."""


class Sliced(Candidate):
    """A pooled candidate, and a copy of it for each slice that sees only that slice's labels."""

    def __init__(self, spec: CandidateSpec, setup: Setup) -> None:
        super().__init__(spec, setup)
        self._spec, self._setup = spec, setup
        self._slices: dict[int, Candidate] = {}

    def _owner(self, code: int) -> str:
        return f"{self._setup.owner}/slice {code}"

    def _add(self, code: int) -> Candidate:
        self._slices[code] = Candidate(self._spec, replace(self._setup, owner=self._owner(code)))
        return self._slices[code]

    def export(self) -> dict[str, Any]:
        return super().export() | {
            "slices": {str(code): each.export() for code, each in self._slices.items()}
        }

    def restore(self, saved: dict[str, Any]) -> None:
        super().restore(saved)
        self._slices = {}
        for code, state in saved["slices"].items():
            self._add(int(code)).restore(state)


class PerSegment(Sliced):
    """A segment whose scores are too few for a finite threshold gets the pooled one, and is marked so."""

    def _owner(self, code: int) -> str:
        # No two segments have the same slot, so they can share their pending columns.
        return super()._owner(0)

    def _segments(self, block: Block) -> list[tuple[int, Ints]]:
        codes = block.columns[:, self._setup.index("segment")].astype(np.int64)
        return [(code, events) for code, events in split(codes) if code != OVERFLOW]

    def calibrate(self, block: Block, score: Floats) -> None:
        super().calibrate(block, score)
        for code, rows in self._segments(block):
            self._add(code).calibrate(block.take(rows), score[rows])

    def run(self, block: Block, fit: Floats, score: Floats, wanted: Bools | None) -> Issue:
        threshold, pooled = self.thresholds(block, fit, score, wanted).copy(), np.ones(len(block), np.bool_)
        for code, events in self._segments(block):
            if code not in self._slices:
                self._add(code).calibrate(block.take(slice(0)), score[:0])
            own, rows = self._slices[code], block.take(events)
            sizes = np.minimum(own.window.size + np.cumsum(rows.is_label), own.window.capacity)
            found = own.thresholds(rows, read_only(fit[events]), read_only(score[events]), None)
            enough = sizes >= own.needed()
            threshold[events[enough]], pooled[events[enough]] = found[enough], False
        if self.class_thresholds:
            fit, threshold, _ = by_class(fit, threshold, highest(threshold))
        return fit, threshold, pooled


class PerClass(Sliced):
    """A class whose scores are too few for a finite threshold is in every set.

    The threshold that is reported is the pooled one: each class's score is shifted by how far its own lies from it.
    """

    def calibrate(self, block: Block, score: Floats) -> None:
        super().calibrate(block, score)
        for k in range(len(self._setup.classes)):
            self._add(k).calibrate(block.take(block.label == k), score[block.label == k])

    def run(self, block: Block, fit: Floats, score: Floats, wanted: Bools | None) -> Issue:
        pooled, own = highest(self.thresholds(block, fit, score, None)), np.zeros(fit.shape)
        for k, candidate in self._slices.items():
            if (seen := ~block.is_label | (block.label == k)).any():
                found = candidate.thresholds(
                    block.take(seen), read_only(fit[seen]), read_only(score[seen]), None
                )
                own[seen, k] = found[:, k] if self.class_thresholds else found
        return by_class(fit, own, pooled)

    def lacking(self) -> dict[int, int]:
        short = {k: each.needed() - each.window.size for k, each in self._slices.items()}
        return {k: count for k, count in short.items() if count > 0}
