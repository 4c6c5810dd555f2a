"""Puts the evidence behind a change of regime into words."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from cpmon.plugin import Bools, Floats, Regime
from cpmon_methods import bins
from cpmon_methods.bins import NULL
from cpmon_regimes.bets import Bets
from cpmon_regimes.streams import INPUTS, SIGN, SIZE, SIZE_EXPECTED
from cpmon_regimes.verdict import ON_INPUTS, ON_SCORES, Verdict

MOST_FEATURES = 5
CAVEAT = (
    "Logs alone cannot tell a small attack on every request from drift; "
    "that takes the model's outputs under input noise."
)
_INPUT_MOVES = "is higher", "is lower", "is more spread out", "is less spread out"
_SIZE_MOVES = "scores are larger", "scores are smaller", "scores vary more", "scores vary less"
_SIGN_MOVES = "labels lie above the predictions more often", "labels lie below the predictions more often"


def explain(
    regime: Regime, bets: Bets, verdict: Verdict, names: Sequence[str], categorical: Bools
) -> dict[str, Any]:
    """Return `evidence` and `features`; for a shift also `e_value`, and for an attack or drift `caveat`."""
    if regime == Regime.stationary:
        return {"evidence": "The calibration data fit the traffic again.", "features": []}

    recent = verdict.recent / np.maximum(verdict.recent.sum(axis=1, keepdims=True), 1)
    change, normal, levels = recent - bets.share, bins.normal_scores(bets.share), bets.levels()
    moved = []
    if verdict.alarms["regime"][ON_INPUTS] or levels[SIZE_EXPECTED:].max() >= 0.5:
        farthest = np.argsort(-abs(change[INPUTS:]).sum(axis=1), kind="stable")
        moved = [j for j in farthest if levels[INPUTS + j] >= 0.5][:MOST_FEATURES]
    moves = [
        f"{names[j]} {_input_move(change[INPUTS + j], normal[INPUTS + j], categorical[j])}" for j in moved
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
            what = _SIGN_MOVES[int(leans < 0)]
        evidence = f"Compared with the calibration data, {what}, and the inputs do not explain it."
    if moves:
        evidence += f" Among the inputs, {', '.join(moves)}."
    return {"evidence": evidence, "features": features, "e_value": bets.e_value(leader), "caveat": CAVEAT}


def _main_move(change: Floats, normal: Floats) -> int:
    """Return 0 or 1 if the mean rose or fell, and 2 or 3 if rather the spread did."""
    mean, spread = change @ normal, change @ normal**2 / 3
    return int(mean < 0) if abs(mean) >= abs(spread) else 2 + int(spread < 0)


def _input_move(change: Floats, normal: Floats, categorical: bool) -> str:
    if abs(change[NULL]) > abs(change).sum() / 4:
        return "is null more often" if change[NULL] > 0 else "is null less often"
    return "has another mix of values" if categorical else _INPUT_MOVES[_main_move(change, normal)]
