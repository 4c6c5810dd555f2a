"""Candidates with a threshold of their own for each segment or class: Mondrian conformal prediction."""

from dataclasses import replace
from typing import Any

import numpy as np

from cpmon.engine.block import Block
from cpmon.engine.events import split
from cpmon.engine.jit import Bools, Floats, Ints, read_only
from cpmon.pipeline.candidate import Candidate, Issue, by_class, highest
from cpmon.pipeline.clusters import ALONE, cluster, enough_labels
from cpmon.plugin.kinds import Guarantee, Setup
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
    """Each class has a threshold of its own, or while its labels are few that of its cluster.

    A class in no cluster, such as either of a binary model's, is in every set while its scores are too few for
    a finite threshold. A cluster with too few gets the pooled one.

    The threshold that is reported is the pooled one: each class's score is shifted by how far its own lies from it.
    """

    state = Sliced.state | {"clusters": "_clusters"}

    def __init__(self, spec: CandidateSpec, setup: Setup) -> None:
        super().__init__(spec, setup)
        self._count = len(setup.classes)
        self._clusters = np.full(self._count, ALONE)
        """The cluster that each class began in. The slice of cluster c comes c places after those of the classes."""
        self._enough = min(enough_labels(self._count, setup.alpha), spec.window or 2**62)

    def calibrate(self, block: Block, score: Floats) -> None:
        super().calibrate(block, score)
        own = block.label[:, None] == np.arange(self._count)
        shares = (own.sum(axis=0) < self._enough) & (self._count > 2)
        self._clusters, spent = cluster(block.label, score, shares, self._setup.alpha, self._setup.seed)
        for k in range(self._count):
            # A frozen window never gains the labels to leave its cluster.
            if self._clusters[k] == ALONE or self.window.slides:
                self._add(k).calibrate(block.take(own[:, k]), score[own[:, k]])
        for code, members in self._members():
            rows = np.isin(block.label, members) & ~spent
            self._add(code).calibrate(block.take(rows), score[rows])

    def _members(self) -> list[tuple[int, Ints]]:
        """Return each cluster's slice, and the classes that still share it."""
        sharing = [k for k in np.flatnonzero(self._clusters != ALONE).tolist() if self._wanting(k) > 0]
        clusters = self._clusters[sharing]
        return [(self._count + c, np.array(sharing)[clusters == c]) for c in np.unique(clusters).tolist()]

    def _wanting(self, k: int) -> float:
        """Return how many more labels take a class out of its cluster."""
        return self._enough - self._slices[k].window.size if k in self._slices else np.inf

    def run(self, block: Block, fit: Floats, score: Floats, wanted: Bools | None) -> Issue:
        pooled, own = self.thresholds(block, fit, score, None), np.zeros(fit.shape)
        shared = []
        for code, members in self._members():
            labels = block.is_label[:, None] & (block.label[:, None] == members)
            stays = np.cumsum(labels, axis=0) - labels < [self._wanting(k) for k in members.tolist()]
            seen = np.where(block.is_label, (labels & stays).any(axis=1), stays.any(axis=1))
            candidate = self._slices[code]
            sizes = candidate.window.size + np.cumsum(seen & block.is_label) * candidate.window.slides
            found = _columns(self._of(candidate, block, fit, score, seen), members)
            found = np.where((sizes < candidate.needed())[:, None], _columns(pooled, members), found)
            shared.append((members, stays, found))
        for k, candidate in self._slices.items():
            if k < self._count:
                found = self._of(candidate, block, fit, score, ~block.is_label | (block.label == k))
                own[:, k] = found[:, k] if self.class_thresholds else found
        for members, stays, found in shared:
            own[:, members] = np.where(stays, found, own[:, members])
        return by_class(fit, own, highest(pooled))

    def _of(self, candidate: Candidate, block: Block, fit: Floats, score: Floats, seen: Bools) -> Floats:
        """Show a slice the events that it is to see. The others get the threshold 0."""
        found = np.zeros(fit.shape if self.class_thresholds else len(block))
        if seen.all():
            return candidate.thresholds(block, fit, score, None)
        if seen.any():
            found[seen] = candidate.thresholds(
                block.take(seen), read_only(fit[seen]), read_only(score[seen]), None
            )
        return found

    def lacking(self) -> dict[int, int]:
        alone = np.flatnonzero(self._clusters == ALONE).tolist()
        short = {k: self._slices[k].needed() - self._slices[k].window.size for k in alone}
        return {k: count for k, count in short.items() if count > 0}

    def sharing(self) -> list[list[int]]:
        return [members.tolist() for _, members in self._members()]

    def scoped(self, promise: Guarantee, overall: bool) -> Guarantee:
        clusters = self._members()
        shared = [len(members) for code, members in clusters if not self._slices[code].shortfall()]
        alone = self._count - sum(len(members) for _, members in clusters)
        pooled = self._count - alone - sum(shared)
        scopes = [f"each class{f' that has its own threshold ({alone:,})' * bool(clusters)}"] * bool(alone)
        if shared:
            scopes.append(
                f"each cluster of classes that share a threshold ({sum(shared):,} classes in {len(shared)}), "
                "but not for each class in a cluster"
            )
        lead = (
            "That is for all classes together; beyond it, sets aim at 1 - alpha" if overall else "That holds"
        )
        words = [promise.promise, *[f"{lead} for {', and for '.join(scopes)}."] * bool(scopes)]
        if pooled:
            words.append(
                f"{pooled:,} classes with very few labels have the pooled threshold, and no promise."
            )
        return promise._replace(promise=" ".join(words))

    def restore(self, saved: dict[str, Any]) -> None:
        """Release 0.1.0 had no clusters."""
        super().restore({"clusters": np.full(self._count, ALONE)} | saved)


def _columns(thresholds: Floats, classes: Ints) -> Floats:
    return thresholds[:, None] if thresholds.ndim == 1 else thresholds[:, classes]
