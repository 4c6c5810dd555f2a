"""Which rows the estimate keeps, and when it looks at them. Both go by counts and the rows' times alone."""

import numpy as np

from cpmon.plugin import Array, Block, Bools, Floats, Ints, Stateful, kernel, read_only, uniform

RISK, SIZE, EPOCH, KIND, MISSED, PART, POSITION, TIME, STAMP = range(9)
"""The facts of a kept row; a labelled one has those before `PART`. `SIZE` is the logarithm of its set's size, and
`EPOCH` names its calibration. `KIND` is the method whose sets it speaks for. `STAMP` is its own timestamp, where
`TIME` may be the clock's."""
FACTS = STAMP + 1
MOST_FEATURES = 128
_STRETCH, _LONGEST = 256, 1000
"""A look follows so many kept predictions, or more where few are kept. It never falls within one timestamp."""
LOOK, FIT = 1, 2

_FREE, _PER_DAY, _LEAST_SHARE = 4000, 500, 1 / 64
"""A row is kept with the chance (`_FREE` + `_PER_DAY` for each day so far) / rows so far, or at least this share."""
_DAY = 86_400.0
PACE = np.dtype(
    [("seen", "i8", 2)]
    + [(name, "i8") for name in ("unseen", "unfitted", "needed", "stretch")]
    + [(name, "f8") for name in ("days", "newest", "previous")]
)
"""The predictions and labels so far; those kept since the last look and fit, and how many a fit takes, and
how many more a look does; the days of traffic, its newest time, and the timestamp of the last prediction."""


class Sample(Stateful):
    """The latest kept rows, oldest first. The arrays are replaced and never changed, so a checkpoint copies nothing."""

    state = ("inputs", "facts")

    def __init__(self, most: int, width: int, labelled: bool) -> None:
        self.most = most
        self.inputs: Array = np.zeros((0, width), np.float32)
        self.facts: Array = np.zeros((0, PART), np.float32) if labelled else np.zeros((0, FACTS))

    def __len__(self) -> int:
        return len(self.facts)

    def add(self, inputs: Array, facts: Floats) -> None:
        if len(facts):
            first = max(len(self) + len(facts) - self.most, 0)
            self.inputs = read_only(np.concatenate([self.inputs[first:], inputs[-self.most :]]))
            facts = facts[-self.most :, : self.facts.shape[1]]
            self.facts = read_only(np.concatenate([self.facts[first:], facts], dtype=self.facts.dtype))

    def set_risks(self, risks: Floats) -> None:
        facts = self.facts.copy()
        facts[:, RISK] = risks
        self.facts = read_only(facts)


def inputs_of(block: Block, rows: Ints, size: Floats, cut: float) -> Array:
    """Return some rows as the trees read them: features, what the model said, and the size of the set.

    For classes the last input is the probability of those that have less than `cut`: the model's own idea of a miss.
    """
    features = block.features[:, :: max(-(-block.features.shape[1] // MOST_FEATURES), 1)][rows]
    return read_only(_joined(features, block.outputs[rows], size, cut))


def width_of(features: int, classify: bool) -> int:
    return len(range(0, features, max(-(-features // MOST_FEATURES), 1))) + (5 if classify else 2)


def evenly(rows: int, share: float) -> Ints:
    """Return about this share of so many rows, in step with no cycle of theirs."""
    return np.flatnonzero(np.random.default_rng(rows).random(rows) < share)


@kernel
def _joined(features: Array, outputs: Floats, size: Floats, cut: float) -> Array:
    at, classes = features.shape[1], outputs.shape[1]
    inputs = np.zeros((len(size), at + (5 if classes > 1 else 2)), np.float32)
    for i in range(len(size)):
        for j in range(at):
            inputs[i, j] = features[i, j]
        top, first, second = 0, outputs[i, 0] if classes else 0.0, 0.0
        for k in range(1, classes):
            second = max(second, min(first, outputs[i, k]))
            if outputs[i, k] > first:
                top, first = k, outputs[i, k]
        inputs[i, at], inputs[i, at + 1] = size[i], first
        if classes > 1:
            inputs[i, at + 2], inputs[i, at + 3] = second, top
            for k in range(classes):
                inputs[i, at + 4] += outputs[i, k] * (outputs[i, k] < cut)
    return inputs


@kernel
def pick(
    paces: Array,
    is_label: Bools,
    evidence: Bools,
    size: Floats,
    times: tuple[Floats, Floats],
    method: int,
    first: int,
) -> tuple[Ints, int, int]:
    """Return the events to keep from `first` on, up to where a look or a fit is due; that place; and which it is."""
    time, stamp = times
    pace, kept, count = paces[0], np.empty(min(len(time) - first, 4096), np.int64), 0
    for i in range(first, len(time)):
        kind = int(is_label[i])
        if not evidence[i, method] if kind else np.isnan(size[i, method]):
            continue
        if pace["unfitted"] >= pace["needed"]:
            return kept[:count], i, FIT
        if not kind and pace["unseen"] >= pace["stretch"] + _STRETCH and stamp[i] != pace["previous"]:
            return kept[:count], i, LOOK
        if count == len(kept):
            return kept, i, 0
        if not kind and time[i] > pace["newest"]:
            pace["days"] += min((time[i] - pace["newest"]) / _DAY, 1.0)
            pace["newest"] = time[i]
        pace["seen"][kind] += 1
        seen = pace["seen"][kind]
        allowed = max(_FREE + _PER_DAY * pace["days"], _LEAST_SHARE * seen)
        if uniform(kind, seen) * seen < allowed:
            kept[count] = i
            count += 1
            pace["unfitted"] += kind
            if not kind:
                pace["unseen"] += 1
                pace["stretch"] = min(max(_STRETCH * seen / allowed, _STRETCH), _LONGEST) - _STRETCH
        if not kind:
            pace["previous"] = stamp[i]
    return kept[:count], len(time), 0
