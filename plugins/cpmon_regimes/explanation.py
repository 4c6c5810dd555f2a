"""Puts the evidence behind a change of regime into words."""

from typing import Any

import numpy as np

from cpmon.plugin import Floats, Regime, Setup
from cpmon_regimes.mix import Mixes
from cpmon_regimes.streams import INPUTS, SIGN, SIZE, SIZE_EXPECTED
from cpmon_regimes.verdict import ON_SCORES
from cpmon_regimes.watch import Watch
from cpmon_shared import bins, watched
from cpmon_shared.bins import NULL

MOST_FEATURES = MOST_CLASSES = 5
CAVEAT = (
    "Logs alone cannot tell a small attack on every request from drift; "
    "that takes the model's outputs under input noise."
)
_INPUT_MOVES = "is higher", "is lower", "is more spread out", "is less spread out"
_SIZE_MOVES = "scores are larger", "scores are smaller", "scores vary more", "scores vary less"
_SIGN_MOVES = "labels lie above the predictions more often", "labels lie below the predictions more often"
_CLASS_MOVES = "the top class is wrong more often", "the top class is wrong less often"


def calm() -> dict[str, Any]:
    return {"evidence": "The calibration data fit the traffic again.", "features": []}


def unstable() -> dict[str, Any]:
    evidence = "Input noise moves the outputs more than it did in the calibration data, for such inputs."
    return {"evidence": evidence, "features": []}


def moved_inputs(watch: Watch, setup: Setup) -> dict[int, float]:
    """Return the inputs with evidence against them, and the share of their mass that moved, largest first.

    The model's output is named only if no feature is, since it follows them.
    """
    distance = abs(_recent(watch) - watch.bets.share)[INPUTS:].sum(axis=1) / 2
    suspect = watch.bets.levels()[INPUTS:] >= (0.5 if watch.verdict.alarms["regime"].any() else np.inf)
    farthest = [j for j in np.argsort(-distance, kind="stable").tolist() if suspect[j]]
    farthest = [j for j in farthest if j < len(setup.features)] or farthest
    return {j: round(float(distance[j]), 3) for j in farthest[:MOST_FEATURES]}


def explain(regime: Regime, watch: Watch, setup: Setup) -> dict[str, Any]:
    """Return `evidence` and `features`; for a shift also `e_value`, and for an attack or drift `caveat`."""
    if regime == Regime.stationary:
        return calm()

    names, categorical = watched.described(setup)
    bets, verdict, recent, moved = watch.bets, watch.verdict, _recent(watch), moved_inputs(watch, setup)
    change, normal, levels = recent - bets.share, bins.normal_scores(bets.share), bets.levels()
    moves = [
        f"{names[j]} {_input_move(recent[INPUTS + j], bets.share[INPUTS + j], normal[INPUTS + j], categorical[j])}"
        for j in moved
    ]
    features = [names[j] for j in moved]

    if regime == Regime.covariate_shift:
        what = ", ".join(moves) or "no single one stands out"
        rest = "The scores show nothing that this does not explain."
        if not verdict.alarms["now"][ON_SCORES]:
            rest = "No label has come yet."
        leader = SIZE_EXPECTED + int(levels[SIZE_EXPECTED:].argmax())
        evidence = f"The inputs have moved: {what}. {rest}"
        return {"evidence": evidence, "features": features, "e_value": bets.e_value(leader)}

    leader = SIZE if levels[SIZE] >= levels[SIGN] else SIGN
    if regime == Regime.adversarial:
        far = slice(verdict.alarms["far"][ON_SCORES], None)
        evidence = (
            f"{recent[SIZE, far].sum():.0%} of the latest scores are far out, where the calibration data had "
            f"{bets.share[SIZE, far].sum():.1%}, and the others have not moved."
        )
    else:
        leans = change[SIGN] @ normal[SIGN]
        what = _SIZE_MOVES[_main_move(change[SIZE], normal[SIZE])]
        if levels[SIGN] >= 0.5 and abs(leans) > abs(change[SIZE] @ normal[SIZE]):
            what = (_CLASS_MOVES if setup.classify else _SIGN_MOVES)[int(leans < 0)]
        evidence = f"Compared with the calibration data, {what}, and the inputs do not explain it."
    if moves:
        evidence += f" Among the inputs, {', '.join(moves)}."
    return {"evidence": evidence, "features": features, "e_value": bets.e_value(leader), "caveat": CAVEAT}


def with_classes(words: dict[str, Any], mixes: Mixes, setup: Setup) -> dict[str, Any]:
    """Add the classes that grew to an explanation, if any did: to its `evidence`, and as `classes`."""
    (rows, grown), verb = mixes.grown(), "grew"
    if not grown and bins.outputs_of(setup)[0][1] in words["features"]:
        # Among many classes, their mix is seen to move before any one of them has rows enough to be sure of.
        leading = list(mixes.predictions.grown(changed=True).items())[:MOST_CLASSES]
        rows, grown, verb = "predictions", dict(leading), "seem to have grown most"
    if not grown:
        return words
    shares = [f"{setup.classes[k]} ({before:.1%} to {now:.1%})" for k, (before, now) in grown.items()]
    more = f" and {len(shares) - MOST_CLASSES} more" * (len(shares) > MOST_CLASSES)
    sentence = f"Among the latest {rows}, these classes {verb}: {', '.join(shares[:MOST_CLASSES])}{more}."
    return words | {
        "evidence": f"{words['evidence']} {sentence}",
        "classes": [setup.classes[k] for k in grown],
    }


def _recent(watch: Watch) -> Floats:
    counts = watch.verdict.recent
    return np.asarray(counts / np.maximum(counts.sum(axis=1, keepdims=True), 1))


def _main_move(change: Floats, normal: Floats) -> int:
    """Return 0 or 1 if the mean rose or fell, and 2 or 3 if rather the spread did."""
    mean, spread = change @ normal, 0.9 * change @ abs(normal)
    return int(mean < 0) if abs(mean) >= abs(spread) else 2 + int(spread < 0)


def _input_move(recent: Floats, share: Floats, normal: Floats, categorical: bool) -> str:
    """Nulls are judged apart from the values, and each in standard errors, since a few new nulls say much."""
    nulls = (recent[NULL] - share[NULL]) / np.sqrt(share[NULL] * (1 - share[NULL]))
    change = recent / max(1 - recent[NULL], 1e-9) - share / (1 - share[NULL])
    change[NULL] = 0
    if categorical:
        move, size = "has another mix of values", abs(change).sum() / 2
    else:
        move = _INPUT_MOVES[_main_move(change, normal)]
        size = max(abs(change @ normal), abs(change @ abs(normal)))
    if abs(recent[NULL] - share[NULL]) > 0.02 and abs(nulls) > size * np.sqrt(1 - recent[NULL]):
        return f"is null or infinite {'more' if nulls > 0 else 'less'} often"
    return move
