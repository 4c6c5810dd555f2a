"""What an incident says of a failing slice."""

import math
from typing import Any

from cpmon.plugin import BASELINE, SERVED_ALREADY, Setup, prose
from cpmon_observers.evidence import Span
from cpmon_observers.recent import ADVICE, CAUSE
from cpmon_observers.slices.cases import Case
from cpmon_observers.standing import interval


def describe(case: Case, is_served: bool, setup: Setup) -> dict[str, Any]:
    config, figures, (time, row) = setup.monitor.config, case["figures"], case["since"]
    place, start = prose.conditions(case["where"]), prose.moment(time, int(row))
    if is_served:
        trouble = (
            f"Coverage failed from {start}" if case["over"] else f"Coverage has been failing since {start}"
        )
    else:
        trouble = f"The model {'was worse from' if case['over'] else 'has been worse since'} {start}"
    held = "" if is_served or case["over"] else ", and the served sets hold there only by adapting"
    also = "".join(f", and also where {prose.conditions(each)}" for each in case["also"])
    cause, advice = _diagnosis(case, setup)
    if case["over"]:
        shown = (
            "later labels show that it is over" if case["over"] == "healed" else "such rows no longer come"
        )
        advice = f"Nothing is urgent, since {shown}."
    method = {SERVED_ALREADY: "logged", BASELINE: "baseline"}.get(case["method"], config.method)
    return {
        "since": time,
        "since_row": int(row),
        "where": case["where"],
        "what": f"{trouble} where {place}{also}{held}. {_shown(figures, prose.sets_of(method))}",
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


def _diagnosis(case: Case, setup: Setup) -> tuple[str, str]:
    config, named = setup.monitor.config, {each["column"]: each.get("values") for each in case["where"]}
    if versions := named.get(config.model_version):
        version = f"version {prose.some(versions)}"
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
