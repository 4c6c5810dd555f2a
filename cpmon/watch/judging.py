"""Makes what observers are shown: each label held against its sets, and the rows that were set aside."""

from collections.abc import Callable
from typing import Any

import numpy as np

from cpmon.engine.block import LOGGED, Arrays, Block
from cpmon.engine.events import GROUP, KEY, KIND, LABEL_TIME, LONE_LABEL, PREDICTION, TIME, Outcome, codes
from cpmon.engine.jit import Bools, Direct, Floats, Ints, inline, read_only, scan
from cpmon.engine.sets import BASELINE, CELLS, METHODS, OWN, SERVED_ALREADY, THRESHOLD, holds, size_of
from cpmon.inputs.ids import Finder
from cpmon.labels.selection_bias import speaks_of
from cpmon.pipeline.issuing import Issuer, Place
from cpmon.plugin.observers import Issued, SetAside

_HUGE = 1e290
"""A larger set counts as infinite, so that the sum of sizes stays finite."""


def judge(
    block: Block,
    issuer: Issuer,
    level: int,
    clock: float,
    names: Callable[[int], tuple[str | None, str | None]],
    codes: Ints,
    keys: Floats,
    find: Finder,
) -> Issued:
    """Return a block with its sets at one alpha. The result stays valid after slots and records have moved.

    `keys` are those of the events' ids.
    """
    place, shape, tags = issuer.places[level], (len(block), len(METHODS)), block.tags
    found: Any = (
        np.empty((len(block), place.cells)),
        np.empty((len(block), place.cells)),
        np.empty(shape),
        np.empty(shape, np.bool_),
        np.empty(shape, np.bool_),
    )
    # What the model serves is meant for one level only, which is taken to be the first.
    _JUDGE.call(block.arrays(), place, issuer.answers.values, issuer.baselines.values, level == 0, found)
    sets, baseline, size, missed, evidence = map(read_only, found)
    events = tags["part"], tags["position"], tags["time"], tags["weight"]
    return Issued(
        block, *events, sets, size, missed, evidence, clock, names, codes, baseline, _ids(keys, find)
    )


def _ids(keys: Floats, find: Finder) -> Callable[[Ints], list[str | None]]:
    return lambda places: find(keys[places])


def set_aside(
    events: Floats,
    outcomes: Ints,
    unused: Ints,
    reason: Callable[[int], str],
    group: Callable[[int], str | None],
    clock: float,
    find: Finder,
) -> SetAside:
    """Describe the events at the places `unused`. `reason` names an outcome, and `group` a group's code."""
    kinds, groups = events[unused, KIND], codes(events[:, GROUP])
    times = np.where(kinds == LONE_LABEL, events[unused, LABEL_TIME], events[unused, TIME])
    issued, joined = outcomes == Outcome.ISSUED, np.isin(outcomes, (Outcome.JOINED, Outcome.UNKNOWN_CLASS))
    counts, last = np.cumsum(np.column_stack([issued, joined]), axis=0), np.full(groups.max() + 1, -1)
    np.maximum.at(last, groups[issued], np.flatnonzero(issued))
    arrays: Any = kinds != PREDICTION, times, counts[-1] - counts[unused], last[groups[unused]] > unused
    is_label, times, behind, followed = map(read_only, arrays)
    reasons, names = _named(outcomes[unused], reason), _named(groups[unused], group)
    return SetAside(reasons, is_label, times, behind, names, followed, clock, _ids(events[unused, KEY], find))


def _named(values: Ints, name: Callable[[int], Any]) -> tuple[Any, ...]:
    found, which = np.unique(values, return_inverse=True)
    return tuple(np.array([name(each) for each in found.tolist()], object)[which].tolist())


@inline
def _note(sizes: Floats, evidence: Bools, i: int, method: int, size: float, tag: Any) -> None:
    sizes[i, method] = np.inf if size > _HUGE else size
    evidence[i, method] = tag["matured"] and size == size and speaks_of(method, tag["bias"])


@scan
def _judge(
    block: Arrays,
    place: Place,
    answers: Floats,
    baselines: Floats,
    watches_logged: bool,
    found: tuple[Floats, Floats, Floats, Bools, Bools],
) -> None:
    sets, frozen, sizes, missed, evidence = found
    classify, cells, forecasts = place.classify, place.cells, baselines.shape[1] > 0
    for i in range(len(sets)):
        tag, slot, label, is_label = block.tags[i], block.slot[i], block.label[i], block.is_label[i]
        for cell in range(cells):
            sets[i, cell] = answers[tag["record"], place.answer + CELLS + cell]
            frozen[i, cell] = baselines[slot, place.baseline + cell] if forecasts else 0.0
        own = baseline = logged = np.nan
        missed[i, OWN] = missed[i, BASELINE] = missed[i, SERVED_ALREADY] = False
        if forecasts:
            own = size_of(sets, i, 0, cells, classify)
            baseline = size_of(baselines, slot, place.baseline, cells, classify)
            if classify:
                own = np.inf if answers[tag["record"], place.answer + THRESHOLD] == np.inf else own
                baseline = np.inf if baselines[slot, place.baseline + cells] else baseline
            if is_label:
                missed[i, OWN] = not holds(sets, i, 0, label, classify)
                missed[i, BASELINE] = not holds(baselines, slot, place.baseline, label, classify)
        if watches_logged and not np.isnan(block.columns[i, LOGGED]):
            logged = size_of(block.columns, i, LOGGED, cells, classify)
            missed[i, SERVED_ALREADY] = is_label and not holds(block.columns, i, LOGGED, label, classify)
        _note(sizes, evidence, i, OWN, own, tag)
        _note(sizes, evidence, i, BASELINE, baseline, tag)
        _note(sizes, evidence, i, SERVED_ALREADY, logged, tag)


_JUDGE = Direct(_judge)
