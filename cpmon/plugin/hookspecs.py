"""The hooks: four that make a method, and those through which observers watch it.

    threshold = threshold_correction( weighted quantile( score, weight, level_update ) )

These four are called in this order, once per block, and each has at most one provider. A hook walks the block in
order and lets no event depend on a later one. It never sees what later hooks did with its answer.

The observers' hooks have any number of providers, and change no set.

An implementation names only the arguments that it needs. All arrays that it is given are read-only.
"""

from fractions import Fraction

import pluggy

from cpmon.engine.block import Block
from cpmon.engine.jit import Floats
from cpmon.engine.window import Weights, Window
from cpmon.plugin.observers import Assessment, Calibration, Issued, Review, SetAside

hookspec = pluggy.HookspecMarker("cpmon")
hookimpl = pluggy.HookimplMarker("cpmon")


@hookspec(firstresult=True)
def score(block: Block) -> Floats:
    """Return the fit of each event, which says how badly any label would fit it.

    For regression that is `interval_fit(low, high, scale)`: a label y scores max(low - y, y - high) / scale,
    and the set at threshold q is [low - q * scale, high + q * scale]. For classes it is an array of shape
    (events, classes), and the set holds the classes that score at most q.

    The engine keeps a prediction's fit and scores the label with it, so rows at labels are ignored.
    """
    raise NotImplementedError


@hookspec(firstresult=True)
def weight(block: Block, score: Floats, window: Window) -> Weights:
    """Return how much each calibration point, and each test point, counts. Without it, all count 1.

    `score` is each label's score, and NaN at predictions. `window` is as it was before the block.
    """
    raise NotImplementedError


@hookspec(firstresult=True)
def level_update(block: Block, p_value: Floats, score: Floats, window: Window) -> Floats | float | Fraction:
    """Return the miss rate to ask for: one per event, or one number for all. Without it, that is alpha.

    `p_value` is each label's conformal p-value in the window as it was at issue, and NaN at predictions.
    A level missed that label exactly when `level >= p_value`. A level of 0 or less gives the whole label
    space, and one of 1 or more the empty set. A single number is taken as an exact decimal.
    """
    raise NotImplementedError


@hookspec(firstresult=True)
def threshold_correction(
    block: Block, threshold: Floats, score: Floats, fit: Floats, window: Window
) -> Floats:
    """Return the final threshold of each event, given the window's quantile. Without it, that stands.

    `threshold` is NaN at labels, where the answer is ignored, and may be infinite at predictions.
    `covers(fit, i, threshold, label, classify)` tells whether a threshold's set held a label.
    A method that sets `class_thresholds` returns shape (events, classes).
    """
    raise NotImplementedError


@hookspec
def observe(issued: Issued) -> None:
    """See predictions with the sets that were issued for them, and labels with whether those sets held.

    Events come in order and in batches: at the latest after about 2,000 more, and always before a summary.
    """


@hookspec
def set_aside(rows: SetAside) -> None:
    """See the rows that were rejected, and the labels that came too late."""


@hookspec
def restart(part: int, calibration: Calibration) -> None:
    """Learn that a part is new, has been given calibration rows, or has been calibrated on them."""


@hookspec
def forget(part: int) -> None:
    """Drop what is kept for a part that has made way for a newer version. Another may get its number."""


@hookspec
def review(facts: Review) -> None:
    """Judge all that has been seen, since a summary follows. Incidents may be opened, revised and closed."""


@hookspec
def assess(part: int | None) -> Assessment | None:
    """Say how the watched methods stand on a part, or for None on all traffic. It must change no state.

    Of several observers' verdicts the worst counts.
    """
