"""The observer of the model's ordinary figures, such as its mean error or its accuracy."""

import math
from typing import Any

import numpy as np

from cpmon.plugin import OWN, Calibration, Floats, Issued, Observer, Setup, hookimpl, prose

_RECENT, _POSITIVES, _KEPT = 1000, 100, 5000
"""Recent labels are so many, or as many more as hold so many of each of two classes, up to the last number."""
_POINTS, _FIRST_STEP = 48, 250
"""The timeline has at most so many points. They are so many labels apart at first, and then ever twice as many."""
_OUTCOME, _OUTPUT, _TIME, _ROW = range(4)
_MEANINGS = {
    "mae": "The mean absolute error",
    "bias": "The mean of the prediction less the label",
    "accuracy": "How often the likeliest class is right",
    "precision": "How often the positive class is right where it is the likelier one",
    "recall": "How often the positive class is the likelier one where it is right",
    "auc": "The chance that a positive row gets a higher probability than a negative one",
}


class Performance(Observer):
    """Reports the model's error or accuracy: on recent labels, at calibration, and over time. It always runs."""

    name = "performance"
    summary_keys = ("performance",)
    gauges = {
        f"{prefix}{key}": f"{meaning}, {when}."
        for key, meaning in _MEANINGS.items()
        for prefix, when in (("", "on recent labels"), ("calibration_", "at the latest calibration"))
    }
    state = {
        "latest": "_latest",
        "labels": "_labels",
        "step": "_step",
        "points": "_points",
        "start": "_start",
    }

    def __init__(self, setup: Setup, options: Any) -> None:
        super().__init__(setup, options)
        self._keys = (
            [*_MEANINGS][2 : 6 if len(setup.classes) == 2 else 3] if setup.classify else [*_MEANINGS][:2]
        )
        self._latest, self._labels, self._step = np.zeros((4, 0)), 0, _FIRST_STEP
        """The latest labels of a fair sample, and how many there have been."""
        self._points = np.zeros((0, 2 + len(self._keys)))
        """The time, the row and the recent figures after every `_step` labels."""
        self._start = np.full(len(self._keys), np.nan)

    @hookimpl
    def restart(self, calibration: Calibration) -> None:
        if rows := calibration.rows:
            self._start = np.array(self._figures(*self._reduced(rows.label, rows.outputs)))

    @hookimpl
    def observe(self, issued: Issued) -> None:
        block, places = issued.block, np.flatnonzero(issued.evidence[:, OWN])
        if not len(places):
            return
        reduced = self._reduced(block.label[places], block.outputs[places])
        labels = np.hstack([self._latest, [*reduced, issued.time[places], issued.made_at[places]]])
        done, self._labels = self._labels, self._labels + len(places)
        while (done := done + self._step - done % self._step) <= self._labels:
            recent = self._recent(labels[:, : labels.shape[1] - (self._labels - done)])
            point = *recent[[_TIME, _ROW], -1], *self._figures(recent[_OUTCOME], recent[_OUTPUT])
            self._points = np.vstack([self._points, point])
            if len(self._points) == _POINTS:
                self._points, self._step = self._points[1::2].copy(), 2 * self._step
        self._latest = labels[:, -(_KEPT if "auc" in self._keys else _RECENT) :].copy()

    def _reduced(self, label: Floats, outputs: Floats) -> tuple[Floats, Floats]:
        """Return the labels, and the prediction, the positive class's probability or else the likeliest class."""
        return label, outputs.argmax(axis=1).astype(float) if outputs.shape[1] > 2 else outputs[:, -1]

    def _recent(self, labels: Floats) -> Floats:
        count = _RECENT
        for wanted in (0, 1) if "auc" in self._keys else ():
            back = np.flatnonzero(labels[_OUTCOME, ::-1] == wanted)
            count = max(count, back[_POSITIVES - 1] + 1 if len(back) >= _POSITIVES else _KEPT)
        return labels[:, -min(count, _KEPT) :]

    @np.errstate(all="ignore")
    def _figures(self, label: Floats, output: Floats) -> list[float]:
        if not self.setup.classify:
            return [float(np.abs(output - label).mean()), float((output - label).mean())]
        if "auc" not in self._keys:
            return [float((output == label).mean())]
        said, positive = output > 0.5, label == 1
        found, others = np.sum(said & positive), np.sort(output[~positive])
        below = sum(np.searchsorted(others, output[positive], side).sum() for side in ("left", "right"))
        pairs = positive.sum() * len(others)
        return [(said == label).mean(), found / said.sum(), found / positive.sum(), below / 2 / pairs]

    def _named(self, figures: Any) -> dict[str, float | None]:
        return {
            key: float(x) if math.isfinite(x) else None for key, x in zip(self._keys, figures, strict=True)
        }

    def report(self) -> dict[str, Any]:
        recent, start = self._recent(self._latest), self._named(self._start)
        if not recent.shape[1] and np.isnan(self._start).all():
            return {}
        now = self._named(self._figures(*recent[:2]) if recent.shape[1] else np.nan * self._start)
        points = [
            {"time": prose.iso(time), "row": int(row), **self._named(figures)}
            for time, row, *figures in self._points.tolist()
        ]
        found = now | {"labelled": recent.shape[1], "calibration": start, "timeline": points}
        positive = {"positive": self.setup.classes[1]} if "auc" in self._keys else {}
        return now | {f"calibration_{key}": x for key, x in start.items()} | {"performance": found | positive}
