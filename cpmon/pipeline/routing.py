"""Shares out one call's events among several models, and puts their answers back together."""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np

from cpmon.engine.events import (
    FAULT,
    GROUP,
    KEY,
    KIND,
    LONE_LABEL,
    NO_ROOM,
    OWN_LABEL,
    PREDICTION,
    VERSION,
    Outcome,
)
from cpmon.engine.jit import Bools, Floats, Ints, scan
from cpmon.pipeline.model import Model
from cpmon.pipeline.tape import Tape

NONE = 0
"""The code of the group or version of a row that names none."""

# Where versions disagree on a label, it takes the first of these fates that any of them gave it.
_PRECEDENCE = np.ones(Outcome.BAD_FIELD + 1, np.int64)
_PRECEDENCE[[Outcome.JOINED, Outcome.UNKNOWN_CLASS]], _PRECEDENCE[Outcome.WAITING] = 0, 2


class Share(NamedTuple):
    """One model's part in a call."""

    model: Model
    places: Ints
    events: Floats
    copied: Bools
    """Which of them are labels that came in another version's row."""


class Routed(NamedTuple):
    answers: list[Floats]
    outcomes: Ints
    spare: int
    """How many labels wait in some ledger although they joined, or wait, in another."""


def codes(field: Floats) -> Ints:
    """Return the groups or versions that a field holds."""
    return np.fmax(field, NONE).astype(np.int64)


def split(values: Ints) -> list[tuple[int, Ints]]:
    """Return each value with its places, in order."""
    if not len(values) or (values == values[0]).all():
        return [(int(values[0]), np.arange(len(values)))] if len(values) else []
    order = np.argsort(values, kind="stable")
    found, starts = np.unique(values[order], return_index=True)
    return list(zip(found.tolist(), np.split(order, starts[1:]), strict=True))


def by_model(events: Floats) -> list[tuple[int, int, Ints]]:
    pairs = split(codes(events[:, GROUP]) << 32 | codes(events[:, VERSION]))
    return [(code >> 32, code & 0xFFFFFFFF, places) for code, places in pairs]


@scan
def all_of(events: Floats, version: int) -> bool:
    """Whether every row is this version's."""
    for i in range(len(events)):
        if events[i, KIND] != LONE_LABEL and np.fmax(events[i, VERSION], NONE) != version:
            return False
    return True


def _reach(events: Floats, labels: Ints, groups: dict[int, dict[int, Model]]) -> dict[int, Ints]:
    """Return which of these labels each group gets: those that it has predicted, and those that none has."""
    if not len(labels) or len(groups) == 1:
        return {}
    keys, anywhere, known = events[labels, KEY : KEY + 2], np.zeros(len(labels), np.bool_), {}
    for group, versions in groups.items():
        found = np.zeros(len(labels), np.bool_)
        for model in versions.values():
            model.tracks[0].ledger.mark_predicted(keys, found)
        known[group] = labels[found]
        anywhere |= found
    return {group: np.concatenate([own, labels[~anywhere]]) for group, own in known.items()}


def share_out(
    events: Floats, groups: dict[int, dict[int, Model]], asleep: Callable[[Model], bool]
) -> Iterable[Share]:
    """A label reaches every version of its group that is awake, and the groups that predicted it if it names none."""
    kind, version = events[:, KIND], codes(events[:, VERSION])
    lone = kind == LONE_LABEL
    spreads = lone | ((kind == OWN_LABEL) & ~np.isnan(events[:, KEY]) & (events[:, FAULT] == 0))
    by_group = dict(split(codes(events[:, GROUP])))
    everywhere = by_group.get(NONE, np.zeros(0, np.int64))
    everywhere = everywhere[lone[everywhere]]
    for group, reached in _reach(events, everywhere, groups).items():
        members = by_group.get(group, reached)
        by_group[group] = np.union1d(members[~lone[members]] if group == NONE else members, reached)
    for group, members in by_group.items():
        for code, model in groups[group].items():
            own = (version[members] == code) & ~lone[members]
            if (own.any() or not asleep(model)) and len(places := members[own | spreads[members]]):
                part = events[places]
                copied = (version[places] != code) & (part[:, KIND] == OWN_LABEL)
                part[copied, KIND] = LONE_LABEL
                yield Share(model, places, part, copied)


def route(
    events: Floats,
    shares: Sequence[Share],
    shape: tuple[int, int],
    rows: dict[int, int],
    clock: float | None,
    tape: Tape | None,
) -> Routed:
    """Run every share, or none if one fails. `shape` is the number of alphas and the width of an answer.

    `rows` has how many predictions each group has made, and is kept up to date.
    """
    attempts = []
    try:
        for share in shares:
            attempts.append(share.model.attempt(share.events, clock))
    except BaseException:
        for share, attempt in zip(shares, attempts, strict=False):
            share.model.undo(attempt)
        raise

    outcomes, ranks, waiting = np.full(len(events), int(Outcome.SKIPPED)), np.full(len(events), 3), 0
    for share, attempt in zip(shares, attempts, strict=True):
        fates = attempt[0].fates[:, 0]
        rank = _PRECEDENCE[np.minimum(fates, Outcome.BAD_FIELD)]
        better = ~share.copied & (rank < ranks[share.places])
        outcomes[share.places[better]], ranks[share.places[better]] = fates[better], rank[better]
        waiting += int(np.count_nonzero(fates == Outcome.WAITING))

    outcomes[(outcomes == Outcome.SKIPPED) & (events[:, KIND] == PREDICTION)] = Outcome.BAD_FIELD + NO_ROOM
    fresh, numbers = outcomes == Outcome.ISSUED, np.zeros(len(events), np.int64)
    for group, places in split(codes(events[:, GROUP])):
        numbers[places] = rows.get(group, 0) + np.cumsum(fresh[places])
        rows[group] = int(numbers[places[-1]])

    predictions = events[:, KIND] == PREDICTION
    answers, answer_of = (
        np.full((shape[0], int(predictions.sum()), shape[1]), np.nan),
        np.cumsum(predictions) - 1,
    )
    for (model, places, part, _), attempt in zip(shares, attempts, strict=True):
        answers[:, answer_of[places[predictions[places]]]] = model.commit(
            part, attempt, numbers[places[fresh[places]]], tape
        )
    return Routed(list(answers), outcomes, waiting - int(np.count_nonzero(outcomes == Outcome.WAITING)))
