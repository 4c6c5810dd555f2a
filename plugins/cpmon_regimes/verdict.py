"""Turns the accounts into a regime, event by event.

Two alarms are kept: the inputs have moved, and the scores have moved beyond what the inputs explain. The
second is named `adversarial` while only the far tail has grown, and `drift` once the bulk has moved too.
"""

import numpy as np

from cpmon.plugin import Array, Bools, Floats, Ints, Regime, Stateful, inline, kernel
from cpmon_regimes.bets import TAIL, Accounts, Bets, settle
from cpmon_regimes.streams import SIGN, SIGN_EXPECTED, SIGN_LEFT, SIZE, SIZE_EXPECTED, SIZE_LEFT, Reference
from cpmon_shared import bins
from cpmon_shared.bins import BINS, NULL
from cpmon_shared.kernels import Packed

STATIONARY, COVARIATE_SHIFT, ADVERSARIAL, DRIFT = map(int, Regime)
STIRRING = 0.7
"""An alarm rises at level 1, and stays while the level keeps coming back to this."""
HOLD, LONGEST_HOLD = 200, 3200
"""Events below `STIRRING` that clear an alarm. One that comes back soon is held twice as long as before."""
FAR_SHARE, MINORITY = 0.012, 0.25
"""A size is far out in this top share of the reference. An attack sends only a minority there."""
BULK_CALM, BULK_DOUBTFUL, BULK_MOVED = 1.0, 4.0, 12.0
"""Nats of evidence on the bulk: to return to `adversarial`, to start as `drift`, and to turn to it."""

ON_INPUTS, ON_SCORES = range(2)
ALARM = np.dtype(
    [
        ("now", "i8"),  # predictions or labels seen
        ("until", "i8"),  # when the last stir runs out
        ("hold", "i8"),
        ("cleared", "i8"),
        ("regime", "i8"),
        ("harder", "i8"),  # on the inputs: until which row the expected scores count as moved
        ("far", "i8"),  # on the scores: the first bin of the far tail
    ]
)


class Verdict(Stateful):
    """The two alarms, the evidence on the bulk, and each stream's bin counts, halved every 64 events."""

    state = ("alarms", "shoulder", "bulk", "recent")

    def fit(self, reference: Reference) -> None:
        found, share, values = reference
        self.alarms = np.zeros(2, ALARM)
        self.alarms["hold"], self.alarms["cleared"] = HOLD, -(2**40)
        sizes = share[SIZE, :NULL]
        beyond = sizes[::-1].cumsum()[::-1]
        near = np.count_nonzero(beyond > FAR_SHARE + 4 / len(found))
        self.alarms["far"] = far = max(int(min(near, np.count_nonzero(sizes) - 1)), 1)

        # Drift fills the shoulder just short of the far tail, and an attack leaves it alone.
        shoulder = values[:SIZE_EXPECTED].copy()
        shoulder[[SIZE, SIZE_LEFT]] = shoulder[[SIZE, SIZE_LEFT]].clip(0.4)
        counts = bins.totals(found[found[:, SIZE] < far, :SIZE_EXPECTED]) + 1e-9
        shoulder -= np.average(shoulder, 1, counts, keepdims=True)
        self.shoulder = shoulder / np.sqrt(np.average(shoulder**2, 1, counts, keepdims=True)).clip(0.1)
        self.bulk = np.zeros(4)
        self.recent = np.zeros((len(share), BINS), np.int16)

    def advance(self, bets: Bets, found: Array, is_label: Bools, row: Ints, regime: Ints, start: int) -> int:
        """Fill `regime` from `start` on. Returns the event at which it changed, or the number of events."""
        own = self.alarms, self.shoulder, self.bulk, self.recent
        return _scan(*own, bets.accounts(), found, is_label, row, regime, start)


@inline
def _latch(alarm: Array, level: float, regime: int) -> None:
    """Raise, hold or clear an alarm."""
    if level >= 1 and alarm["regime"] == STATIONARY:
        soon = alarm["now"] - alarm["cleared"] < 8 * alarm["hold"]
        alarm["regime"], alarm["hold"] = regime, min(2 * alarm["hold"], LONGEST_HOLD) if soon else HOLD
    if level >= STIRRING:
        alarm["until"] = alarm["now"] + alarm["hold"]
    elif alarm["regime"] != STATIONARY and alarm["now"] > alarm["until"]:
        alarm["regime"], alarm["cleared"] = STATIONARY, alarm["now"]


@inline
def _weigh_bulk(
    bulk: Floats, far: bool, size: float, sign: float, size_pace: float, sign_pace: float
) -> float:
    """Advance four CUSUMs: the rest grew, leans up, leans down, or the far tail is no minority."""
    bulk[0] += (far - MINORITY) * size_pace
    if not far:
        bulk[1] += 0.3 * (size - 0.15) * size_pace
        bulk[2] += 0.3 * (sign - 0.22) * sign_pace
        bulk[3] += 0.3 * (-sign - 0.22) * sign_pace
    moved = 0.0
    for k in range(4):
        bulk[k] = min(max(bulk[k], 0.0), BULK_MOVED)
        moved = max(moved, bulk[k])
    return moved


@kernel
def _scan(
    alarms: Array,
    shoulder: Floats,
    bulk: Floats,
    recent: Array,
    packed_accounts: Packed,
    found: Array,
    is_label: Bools,
    row: Ints,
    regime: Ints,
    start: int,
) -> int:
    accounts = Accounts(*packed_accounts)
    gains, wealth, bar, pace = accounts.gains, accounts.wealth, accounts.bar, accounts.pace
    inputs, scores, levels = alarms[ON_INPUTS], alarms[ON_SCORES], np.empty(len(bar))
    before = max(inputs["regime"], scores["regime"])
    # Inputs that wander in the reference too move the scores before their own alarm can rise.
    wandering = min(pace[SIZE_EXPECTED], pace[SIGN_EXPECTED]) < 0.5
    for i in range(start, len(found)):
        alarm = alarms[ON_SCORES if is_label[i] else ON_INPUTS]
        alarm["now"] = 1 + (alarm["now"] if is_label[i] else row[i])
        level, name = 0.0, COVARIATE_SHIFT
        for stream in range(0 if is_label[i] else SIZE_EXPECTED, SIZE_EXPECTED if is_label[i] else len(bar)):
            levels[stream] = settle(gains, wealth, stream, found[i, stream], bar[stream]) / bar[stream]
            level = max(level, levels[stream])
            if alarm["now"] % 64 == 0:
                for place in range(BINS):
                    recent[stream, place] >>= 1
            recent[stream, found[i, stream]] += 64

        if is_label[i]:
            harder = wandering or row[i] < inputs["harder"]
            size, sign = (SIZE_LEFT, SIGN_LEFT) if harder else (SIZE, SIGN)
            far, leans = found[i, SIZE] >= scores["far"], shoulder[sign, found[i, sign]]
            moved = _weigh_bulk(bulk, far, shoulder[size, found[i, size]], leans, pace[size], pace[sign])

            tail = left = 0.0
            for k in range(TAIL):
                tail = max(tail, wealth[SIZE, TAIL + k] / bar[SIZE])
                left = max(left, wealth[SIZE_LEFT, k] / bar[SIZE_LEFT])
            level = max(levels[SIZE], levels[SIGN])
            if wandering or row[i] < inputs["until"]:
                # The additive model is poor in the tail, so the tail may start an attack but not a drift.
                if moved < BULK_DOUBTFUL or scores["regime"] != STATIONARY:
                    left = max(levels[SIZE_LEFT], 0.0 if harder else tail)
                level = min(level, max(left, levels[SIGN_LEFT]))

            name = ADVERSARIAL if tail >= STIRRING and moved < BULK_DOUBTFUL else DRIFT
            if scores["regime"] == ADVERSARIAL and moved >= BULK_MOVED:
                scores["regime"] = DRIFT
            elif scores["regime"] == DRIFT and min(level, tail) >= 1 and moved < BULK_CALM:
                scores["regime"] = ADVERSARIAL
        elif max(levels[SIZE_EXPECTED], levels[SIGN_EXPECTED]) >= 0.5:
            inputs["harder"] = inputs["now"] + HOLD
        _latch(alarm, level, name)

        regime[i] = max(inputs["regime"], scores["regime"])
        if regime[i] == COVARIATE_SHIFT < before and inputs["until"] - inputs["now"] < inputs["hold"] // 2:
            # Both have calmed down, so there is no call for a short spell of covariate shift.
            regime[i] = inputs["regime"] = STATIONARY
        if regime[i] != before:
            return i
    return len(found)
