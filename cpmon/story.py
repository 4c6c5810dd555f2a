"""A summary in plain words: whether coverage holds, and what changed when."""

from collections.abc import Mapping
from typing import Any

Summary = Mapping[str, Any]


def percent(share: float | None) -> str:
    return "–" if share is None else f"{share:.1%}"


def target(summary: Summary) -> str:
    return f"{100 * (1 - summary['alpha']):g}%"


def subject(summary: Summary) -> str:
    """Return whose sets the verdict is about."""
    names = {"logged": "the sets that the model serves", "baseline": "sets frozen at calibration (baseline)"}
    return names.get(summary["served"], f"the sets of {summary['served']}")


def headline(summary: Summary) -> str:
    served = summary["methods"][summary["served"]]
    alarms = [alarm for alarm in summary["alarms"] if alarm["method"] == summary["served"]]
    lately = f"{subject(summary)} have lately covered {percent(served['recent_coverage'])}"
    if summary["verdict"] == "unknown":
        return f"Too few labels to say whether coverage holds: {served['labelled']:,} so far."
    if summary["verdict"] == "failing":
        since = f" since row {alarms[-1]['row']:,}" if alarms else ""
        return f"Coverage has been failing{since}: {lately}, against a target of {target(summary)}."
    if alarms:
        earlier = f"It failed earlier, last from row {alarms[-1]['row']:,} to {alarms[-1]['cleared']:,}."
        return f"Coverage holds now: {lately}, against a target of {target(summary)}. {earlier}"
    return f"Coverage holds: {lately}, against a target of {target(summary)}."


def timeline(summary: Summary) -> list[tuple[int, str, str]]:
    """Return the row, the event and the detail of each change of regime and each alarm, in order."""
    events = []
    for change in summary["regime_changes"]:
        action = f" Sets now come from {change['method']}: {change['why']}." if change["why"] else ""
        events.append((change["row"], change["regime"], f"{change.get('evidence', '')}{action}".strip()))
    for alarm in summary["alarms"]:
        events.append((alarm["row"], "alarm", f"Coverage of {alarm['method']} fell below target."))
        if alarm["cleared"] is not None:
            events.append((alarm["cleared"], "recovered", f"Coverage of {alarm['method']} is back."))
    return sorted(events, key=lambda event: event[0])
