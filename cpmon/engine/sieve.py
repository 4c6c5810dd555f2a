"""Decides when, and whether, a label is evidence, so that what is learned stands for all of the traffic.

Labels that were picked with unequal chances are thinned to the lowest chance, which leaves a uniform sample.

Where slow outcomes report later, the first labels of any cohort are its fast ones. So timestamped labels that
overtake earlier predictions are held, and let go in the order of their predictions once their cohort has
matured: when all earlier labels are in, or the horizon has passed. Labels that come in order are never held,
nor are those whose lateness proves to be unrelated to their outcome.
"""

from typing import Any

import numpy as np

from cpmon.engine.block import ARRIVED_AT, CHANCE, ISSUED_AT, Block
from cpmon.engine.jit import Array, Bools, Floats, Ints, scan
from cpmon.engine.keys import uniform
from cpmon.engine.ledger import Ledger
from cpmon.engine.pending import SCRATCH, Column
from cpmon.engine.picking import NO_EVIDENCE
from cpmon.engine.state import Stateful

ARRIVES, SAMPLED, MATURES = 1, 2, 4
"""An event's role is a sum of these. A label that was held is two events: one arrives, the other matures."""
ORDINARY = ARRIVES | SAMPLED | MATURES
ALL_ORDINARY = np.zeros(0, np.int8)
"""The roles of a block in which every event is ordinary."""

THINNING_SEED = 0x51E7E
_CHANCES, _BELOW_FLOOR, _CHANCE_MEMORY = 32, 0.05, 2e6
"""Predictions' chances are counted in buckets, one to a halving, to find the floor that this share is below."""
_RECOVERY = 1.0001
"""If only labels have chances, the floor is their lowest, forgotten by this factor at each."""
_SHORTEST, _BUCKETS, _MEMORY = 1e-3, 160, 4000
"""Lags are counted in buckets, four to a doubling from a millisecond on, and halved when
they are this many more than ten times the predictions that await their cohort."""
_QUANTILE, _MARGIN = 0.99, 1.5
_FIRST_LAGS = 30
"""No prediction is passed over before so many labels have shown how late others may be."""
_OUTCOMES = 4

SIEVE = np.dtype(
    [(name, "i8") for name in ("seed", "cursor", "newest_row", "timed", "tied", "labels")]
    + [
        (name, "f8")
        for name in (
            "floor",
            "lowest",
            "foretold",
            "complete",
            "given",
            "horizon",
            "newest",
            "now",
            "previous",
            "total",
        )
    ]
    + [
        ("chances", "f8", (2, _CHANCES)),
        ("lags", "f8", _BUCKETS),
        ("means", "f8", _OUTCOMES + 1),
        ("moments", "f8", (2, _OUTCOMES + 1)),
    ]
)


class Sieve(Stateful):
    """Gives each event of a block its role, and puts held labels back in when they mature."""

    state = ("sieves", "active")

    def __init__(self, ledger: Ledger, seed: int) -> None:
        self.sieves = np.zeros(2, SIEVE)
        self.sieves["seed"], self.sieves[["floor", "lowest", "complete"]] = seed ^ THINNING_SEED, 1.0
        self.sieves["newest"] = self.sieves["now"] = self.sieves["previous"] = np.nan
        self.active = False
        """Whether any row has had a timestamp or a chance. Until then `sift` need not be called."""
        self._ledger = ledger
        self._last: Block | None = None

    @property
    def _held(self) -> Column:
        return self._ledger.pending.column("held label")

    @property
    def held_from(self) -> float:
        """The first row whose label may still be held."""
        return float(self.sieves[0]["cursor"]) if self.sieves[0]["timed"] else np.inf

    @property
    def horizon(self) -> float:
        """How many seconds a label is held at the most, now."""
        return float(_horizon(self.sieves[0])) if self.active else 0.0

    @property
    def completes(self) -> bool:
        return self.active and _completes(self.sieves[0])

    def sift(self, block: Block) -> tuple[Block, Array]:
        self.active, self._last = True, block
        slots, used = self._ledger.slots.values, self._ledger.count("slots")
        # Each slot can be let go once. Pages of this array that stay unused are never touched.
        steps = np.empty((len(block) + used, 2), np.int64)
        count, plain = _sift(
            self.sieves,
            self._ledger.books,
            slots[:used],
            self._held.values,
            block.is_label,
            block.slot,
            block.label,
            block.outputs,
            block.columns,
            steps,
        )
        if plain:
            return block, ALL_ORDINARY
        order, roles = steps[:count, 0], steps[:count, 1].astype(np.int8)
        if count > len(block):
            released = ~order[order < 0]
            order[order < 0] = np.arange(len(block), count)
            block = Block.join([block, self._ledger.recall(released, self._held.values[released])]).take(
                order
            )
        return block, roles

    def undo(self, block: Block) -> None:
        """Forget a block as the ledger gave it, if it was the last that was sifted."""
        if block is self._last:
            self.sieves[0] = self.sieves[1]
            self._held.values[block.slot[block.is_label]] = np.nan


@scan
def _count_lag(sieve: Any, lag: float, behind: int, weight: float) -> None:
    """Count by how long a label was overtaken, and set the horizon beyond nearly all such lags."""
    lags = sieve["lags"]
    lags[min(int(4 * np.log2(lag / _SHORTEST)) + 1, _BUCKETS - 1) if lag >= _SHORTEST else 0] += weight
    sieve["total"] += weight
    if sieve["total"] >= _MEMORY + 10 * behind:
        sieve["total"] /= 2
        for bucket in range(_BUCKETS):
            lags[bucket] /= 2
    if lag * _MARGIN > sieve["horizon"] or (sieve["horizon"] and sieve["labels"] % 64 == 0):
        bucket, beyond = _BUCKETS, 0.0
        while bucket and beyond <= (1 - _QUANTILE) * sieve["total"]:
            bucket -= 1
            beyond += lags[bucket]
        sieve["horizon"] = _MARGIN * _SHORTEST * 2 ** (bucket / 4) if bucket else 0.0


@scan
def _relate(sieve: Any, lag: float, label: float, chance: float, outputs: Floats, i: int) -> None:
    """Update the covariances of the lag with the label, its chance, and the side and size of the model's error."""
    if outputs.shape[1] > 1:
        error = 1 - outputs[i, int(label)] if label >= 0 else 1.0
    else:
        error = label - outputs[i, 0] if outputs.shape[1] else 0.0
    means, moments = sieve["means"], sieve["moments"]
    sieve["labels"] += 1
    lag_gap = np.sqrt(lag) - means[0]
    picked = chance if chance > 0 else 1.0
    for j, value in enumerate((np.sqrt(lag), np.arcsinh(label), picked, np.sign(error), np.sqrt(abs(error)))):
        gap = value - means[j]
        means[j] += gap / sieve["labels"]
        moments[0, j] += gap * (value - means[j])
        moments[1, j] += lag_gap * (value - means[j])


@scan
def _horizon(sieve: Any) -> float:
    if not np.isnan(sieve["given"]):
        return float(sieve["given"])
    # Rows that share a timestamp are one unit of evidence, so their labels must be let go together.
    if sieve["horizon"] and sieve["labels"] >= 200 and 2 * sieve["tied"] < sieve["timed"]:
        moments, noise = sieve["moments"], 0.05 + 2.5 / np.sqrt(sieve["labels"])
        related = False
        for j in range(1, _OUTCOMES + 1):
            related |= moments[1, j] ** 2 > noise**2 * moments[0, 0] * moments[0, j]
        return float(sieve["horizon"]) if related else 0.0
    return float(sieve["horizon"])


@scan
def _completes(sieve: Any) -> bool:
    """Whether holding labels fills their cohorts. Early labels that looked picked were then merely early."""
    return bool(sieve["complete"] > 0.5 and _horizon(sieve) > 0)


@scan
def _first_slot(slots: Array, row: int) -> int:
    """Return the first slot whose prediction is this row or a later one."""
    low, high = SCRATCH + 1, len(slots)
    while low < high:
        middle = (low + high) // 2
        low, high = (middle + 1, high) if slots[middle]["row"] < row else (low, middle)
    return low


@scan
def _predicted(sieve: Any, row: int, time: float) -> None:
    if not sieve["timed"]:
        sieve["cursor"] = row
    sieve["timed"] += 1
    sieve["tied"] += time == sieve["previous"]
    sieve["now"] = sieve["previous"] = time


@scan
def _foretell(sieve: Any, chance: float) -> None:
    """Count a prediction's chance. Each bucket also keeps the lowest that it has had."""
    counts, lowest, bucket = (
        sieve["chances"][0],
        sieve["chances"][1],
        min(int(-np.log2(chance)), _CHANCES - 1),
    )
    lowest[bucket] = min(lowest[bucket], chance) if counts[bucket] else chance
    counts[bucket] += 1
    sieve["foretold"] += 1
    if sieve["foretold"] >= _CHANCE_MEMORY:
        sieve["foretold"] /= 2
        for bucket in range(_CHANCES):
            counts[bucket] /= 2


@scan
def _floor(sieve: Any) -> float:
    bucket, below = _CHANCES, 0.0
    while below <= _BELOW_FLOOR * sieve["foretold"]:
        bucket -= 1
        below += sieve["chances"][0, bucket]
    return float(sieve["chances"][1, bucket])


@scan
def _sampled(sieve: Any, row: int, chance: float) -> bool:
    """Whether a label is in the uniform sample. There is none until some of the least likely rows have labels."""
    if not chance > 0:
        return True
    sieve["lowest"] = min(sieve["lowest"] * _RECOVERY, chance)
    sieve["floor"] = _floor(sieve) if sieve["foretold"] else sieve["lowest"]
    return bool(
        uniform(sieve["seed"], row) * chance <= sieve["floor"] and sieve["lowest"] <= 2 * sieve["floor"]
    )


@scan
def _labelled(
    sieve: Any, row: int, i: int, label: float, outputs: Floats, columns: Floats, behind: int
) -> bool:
    """Take note of a timestamped label, and return whether its cohort has been let go already."""
    if row >= sieve["newest_row"]:
        sieve["newest_row"], sieve["newest"] = row, columns[i, ISSUED_AT]
    if columns[i, ARRIVED_AT] > sieve["now"]:
        sieve["now"] = columns[i, ARRIVED_AT]
    lag = max(sieve["newest"] - columns[i, ISSUED_AT], 0.0)
    _relate(sieve, lag, label, columns[i, CHANCE], outputs, i)
    _count_lag(
        sieve, lag, behind, min(sieve["floor"] / columns[i, CHANCE], 1.0) if columns[i, CHANCE] > 0 else 1.0
    )
    gone = row < sieve["cursor"]
    # Stragglers come in runs of the slowest, unless lateness has proved unrelated to the outcome.
    if (
        gone
        and lag
        and not columns[i, CHANCE] > 0
        and (_horizon(sieve) or not (sieve["horizon"] or sieve["given"] == 0))
    ):
        columns[i, CHANCE] = NO_EVIDENCE
    return bool(gone)


@scan
def _ripe(sieve: Any, book: Any, entry: Any, behind: int) -> bool:
    """Whether to go on without this prediction's label, with so many predictions behind it."""
    if behind > book["max_pending"] or sieve["now"] - entry["time"] > book["max_age"]:
        return True
    if entry["row"] > sieve["newest_row"] or sieve["labels"] < _FIRST_LAGS:
        return False
    age = sieve["newest"] - entry["time"] if np.isnan(sieve["given"]) else sieve["now"] - entry["time"]
    return not 0 <= age < _horizon(sieve)


@scan
def _sift(
    sieves: Array,
    books: Array,
    slots: Array,
    held: Floats,
    is_label: Bools,
    slot_of: Ints,
    label: Floats,
    outputs: Floats,
    columns: Floats,
    steps: Ints,
) -> tuple[int, bool]:
    """Write each step's event, or ~slot for a label that is let go, and its role.

    Returns the number of steps, and whether they are just the block's events, all ordinary. In `held`, NaN is
    a label that has not come, and infinity one that is not to be let go.
    """
    sieves[1] = sieves[0]
    sieve, issued, count, plain = sieves[0], books[1]["slots"], 0, True
    cursor = _first_slot(slots, sieve["cursor"])
    for i, slot in enumerate(slot_of):
        row, timed, role = slots[slot]["row"], not np.isnan(columns[i, ISSUED_AT]), ORDINARY
        if is_label[i]:
            sampled = _sampled(sieve, row, columns[i, CHANCE])
            ripe = not timed or _labelled(sieve, row, i, label[i], outputs, columns, issued - cursor)
            role = ARRIVES + SAMPLED * sampled + MATURES * ripe
            held[slot] = label[i] if sampled and not ripe else np.inf
            if columns[i, CHANCE] <= 0 and not ripe:
                slots[slot]["chance"] = columns[i, CHANCE]
        elif columns[i, CHANCE] > 0:
            _foretell(sieve, columns[i, CHANCE])
        if not is_label[i] and slot != SCRATCH:
            held[slot], issued = np.nan, slot + 1
            if timed:
                cursor = cursor if sieve["timed"] else slot
                _predicted(sieve, row, columns[i, ISSUED_AT])
        own = count
        steps[own, 0], steps[own, 1] = i, role
        count += 1

        while sieve["timed"] and cursor < issued:
            if np.isnan(held[cursor]) and not _ripe(sieve, books[0], slots[cursor], issued - cursor):
                break
            sieve["complete"] += ((not np.isnan(held[cursor])) - sieve["complete"]) / 200
            if slots[cursor]["chance"] <= 0 and _completes(sieve):
                slots[cursor]["chance"] = np.nan
            if cursor == slot and count == own + 1:
                columns[i, CHANCE] = slots[slot]["chance"]
                steps[own, 1] = role | MATURES
            elif np.isfinite(held[cursor]):
                steps[count, 0], steps[count, 1] = ~cursor, SAMPLED | MATURES
                count += 1
            sieve["cursor"] = slots[cursor]["row"] + 1
            cursor += 1
        if count > own + 1 or steps[own, 1] != ORDINARY:
            plain = False
    return count, plain
