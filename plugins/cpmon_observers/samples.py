"""Which rows the estimate keeps, and when it looks at them. Both go by counts and the rows' times alone."""

import numpy as np

from cpmon.plugin import Array, Block, Bools, Floats, Ints, Stateful, kernel, read_only, uniform
from cpmon_shared.faults import inputs_in

RISK, SIZE, EPOCH, KIND, MISSED, TIME, POSITION, LABEL, SET, _, PART, STAMP = range(12)
"""The facts of a kept row; a labelled one has those before `PART`. `SIZE` is the logarithm of its set's size, and
`EPOCH` names its calibration. `KIND` is the method whose sets it speaks for. `STAMP` is its own timestamp, where
`TIME` may be the clock's. `SET` takes two places."""
FACTS = STAMP + 1
MOST_FEATURES, _PARTS = 128, 32
"""The most features that the trees read, and how many of those may be parts of wide vectors."""
OF_CLASSES = 4
"""How many inputs of the trees come from a classifier's output. They are the last."""
_STRETCH, _LONGEST = 256, 1000
"""A look follows so many kept predictions, or more where few are kept. It never falls within one timestamp."""
LOOK, FIT = 1, 2
_POWERS, _SCALED, _NEGLIGIBLE = 2 ** np.linspace(-2, 2, 33), 2**15, 1e-12
"""The powers that are tried, on about so many probabilities."""

_FREE, _PER_DAY, _LEAST_SHARE = 4000, 500, 1 / 64
"""A row is kept with the chance (`_FREE` + `_PER_DAY` for each day so far) / rows so far, or at least this share."""
_DAY = 86_400.0
PACE = np.dtype(
    [("seen", "i8", 2)]
    + [(name, "i8") for name in ("unseen", "unfitted", "needed", "stretch")]
    + [(name, "f8") for name in ("days", "newest", "previous", "looked")]
)
"""The predictions and labels so far; those kept since the last look and fit, and how many a fit takes, and
how many more a look does; the days of traffic, its newest time, the timestamp of the last prediction, and the
newest time at the last look."""


class Sample(Stateful):
    """The latest kept rows, oldest first. The arrays are replaced and never changed, so a checkpoint copies nothing."""

    state = ("inputs", "facts")

    def __init__(self, most: int, width: int, labelled: bool, grouped: bool) -> None:
        """A replay sends one group after another, so `grouped` rows are put in the order of their times."""
        self.most, self._grouped = most, grouped
        self.inputs: Array = np.zeros((0, width), np.float32)
        self.facts: Array = np.zeros((0, PART), np.float32) if labelled else np.zeros((0, FACTS))

    def __len__(self) -> int:
        return len(self.facts)

    def add(self, inputs: Array, facts: Floats) -> None:
        inputs = np.concatenate([self.inputs, inputs])
        facts = np.concatenate([self.facts, facts[:, : self.facts.shape[1]].astype(self.facts.dtype)])
        if self._grouped and (facts[1:, TIME] < facts[:-1, TIME]).any():
            # A row without a time keeps its place after those before it.
            times = np.where(np.isnan(facts[:, TIME]), np.fmax.accumulate(facts[:, TIME]), facts[:, TIME])
            order = np.argsort(np.nan_to_num(times, nan=-np.inf), kind="stable")[-self.most :]
            inputs, facts = inputs.take(order, 0), facts.take(order, 0)
        self.inputs, self.facts = read_only(inputs[-self.most :]), read_only(facts[-self.most :])

    def set_risks(self, risks: Floats) -> None:
        facts = self.facts.copy()
        facts[:, RISK] = risks
        self.facts = read_only(facts)


def features_read(features: tuple[str, ...]) -> Ints:
    """Return the places of those that the trees read. The parts of wide vectors do not crowd out the others."""
    lone = np.zeros(len(features), np.bool_)
    lone[[first for _, first, width in inputs_in(features) if width == 1]] = True
    parts = _at_most(np.flatnonzero(~lone), _PARTS if lone.any() else MOST_FEATURES)
    return np.concatenate([_at_most(np.flatnonzero(lone), MOST_FEATURES - len(parts)), parts])


def _at_most(places: Ints, most: int) -> Ints:
    return places[:: max(-(-len(places) // most), 1)]


def inputs_of(block: Block, rows: Ints, features: Ints, size: Floats, cut: float, power: float) -> Array:
    """Return some rows as the trees read them: some features, what the model said, and the size of the set.

    For classes the last input is the probability of those that have less than `cut`: the model's own idea of a miss.
    Its probabilities are first raised to this `power`, and made to sum to 1.
    """
    return read_only(_joined(block.features[rows[:, None], features], block.outputs[rows], size, cut, power))


def best_power(rows: Block) -> float:
    """Return the power of a classifier's probabilities under which its labels are likeliest (temperature scaling)."""
    known = np.flatnonzero(rows.label >= 0)[: max(_SCALED // rows.outputs.shape[1], 500)]
    own = rows.label[known].astype(np.int64)
    logs = np.log(rows.outputs[known].clip(_NEGLIGIBLE))
    # A class that the model has ruled out says nothing of how it weighs the others.
    possible = rows.outputs[known, own] > _NEGLIGIBLE
    logs, own = logs[possible], logs[possible, own[possible]]
    losses = [np.log(np.exp(power * logs).sum(axis=1)).sum() - power * own.sum() for power in _POWERS]
    return float(_POWERS[np.argmin(losses)]) if len(own) else 1.0


def evenly(rows: int, share: float) -> Ints:
    """Return about this share of so many rows, in step with no cycle of theirs."""
    return np.flatnonzero(np.random.default_rng(rows).random(rows) < share)


@kernel
def _joined(features: Array, outputs: Floats, size: Floats, cut: float, power: float) -> Array:
    at, classes = features.shape[1], outputs.shape[1]
    inputs = np.zeros((len(size), at + 1 + (OF_CLASSES if classes > 1 else 1)), np.float32)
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
            outside, total = 0.0, 1e-300
            for k in range(classes):
                weight = max(outputs[i, k], 0.0) ** power
                outside, total = outside + weight * (outputs[i, k] < cut), total + weight
            inputs[i, at + 4] = outside / total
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
