"""What an incident says of a failing slice."""

import math
from typing import Any

from cpmon.plugin import BASELINE, SERVED_ALREADY, Setup, prose
from cpmon_observers.evidence import Span
from cpmon_observers.recent import ADVICE, CAUSE
from cpmon_observers.slices.cases import Case
from cpmon_observers.standing import interval
from cpmon_observers.words import REPAIR

_ENDINGS = {
    "healed": "later labels show that these rows have recovered",
    "gone": "such rows no longer come",
    "accepted": "the calibration now has such rows",
}


def describe(case: Case, setup: Setup, is_served: bool, alone: bool, explains: bool) -> dict[str, Any]:
    """Unless the slice `explains` the failure, it is only named as the worst of it.

    Unless the case holds its incident `alone`, that outlasts it.
    """
    is_over = bool(case["over"]) and alone
    config, figures, (time, row) = setup.monitor.config, case["figures"], case["since"]
    verbs = ("Coverage has been failing since", "Coverage failed from")
    verbs = verbs if is_served else ("The model has been worse since", "The model was worse from")
    trouble = f"{verbs[is_over]} {prose.moment(time, int(row))}"
    place = ", and also where ".join(prose.conditions(each) for each in (case["where"], *case["also"]))
    held = "" if is_served or case["over"] else ", and the served sets hold there only by adapting"
    cause, advice = _diagnosis(case, setup) if explains else ("", prose.REMEDIES["drift"])
    if case["over"]:
        advice = f"Nothing is urgent, since {_ENDINGS[case['over']]}."
        advice += "" if alone else " This closes once enough later labels are healthy."
    method = {SERVED_ALREADY: "logged", BASELINE: "baseline"}.get(case["method"], config.method)
    return {
        "since": time,
        "since_row": int(row),
        "where": case["where"] if explains else [],
        "what": f"{trouble}{'' if explains else ', most of all'} where {place}{held}. "
        + _shown(figures, prose.sets_of(method)),
        "cause": cause,
        "advice": advice,
    }


def _shown(figures: dict[str, Any], sets: str) -> str:
    labels, misses, past = figures["labels"], figures["misses"], figures["past_rate"]
    low, high = interval(Span(labels, misses, 0.0, figures["dispersion"], math.nan, math.nan))
    others = [] if math.isnan(past) else [f"{prose.percent(1 - past)} before"]
    others += [f"{prose.percent(1 - figures['rest'])} on the other rows"] if "rest" in figures else []
    share = f"On that {prose.percent(figures['share'])} of the traffic" if "share" in figures else "There"
    return (
        f"{share}, {sets} covered {prose.coverage(1 - misses / labels, 1 - high, 1 - low)} of {labels:,} labels "
        f"that were looked at{', against ' * bool(others)}{' and '.join(others)}."
    )


def broken_input(setup: Setup) -> str | None:
    """Return what an open `data` incident says."""
    return next((x["what"] for x in setup.incidents.listed if x["kind"] == "data" and x["holders"]), None)


def _diagnosis(case: Case, setup: Setup) -> tuple[str, str]:
    config, named = setup.monitor.config, {each["column"]: each.get("values") for each in case["where"]}
    if broken := broken_input(setup):
        return broken, REPAIR
    if versions := named.get(config.model_version):
        version = f"version {prose.some(versions)}"
        if case["inherited"]:
            return (
                f"The failure began in {version}, which serves no more.",
                "Check these rows in its successor.",
            )
        return f"The failure is in {version}, on these rows only.", f"Roll back {version}."
    if math.isnan(case["figures"]["past_rate"]):
        return (
            "Such rows are new, so the model and its calibration have hardly seen them.",
            "Check that these rows are meant to reach the model. If so, retrain or calibrate with some of them.",
        )
    if setup.classify and config.label in named:
        return (
            "Rows of this class no longer look to the model as they did.",
            "Check how the class is labelled, and look at the examples. If the labels are right, retrain.",
        )
    return CAUSE, ADVICE
