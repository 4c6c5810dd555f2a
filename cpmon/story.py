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


def name_of(item: Summary) -> str:
    """Return the group and version that a part, an alarm or a change of regime belongs to, if any."""
    version = item.get("model_version")
    return ", ".join(filter(None, [item.get("group"), version and f"version {version}"]))


def worst(summary: Summary, kind: str) -> list[tuple[str, Summary]]:
    """Return the labelled `classes` or `segments`, by the lowest coverage that luck cannot explain."""

    def hope(item: tuple[str, Summary]) -> float:
        served = item[1][summary["served"]]
        return float(served["coverage"] + (summary["alpha"] / served["labelled"]) ** 0.5 * 2)

    return sorted(
        (item for item in summary[kind].items() if item[1][summary["served"]]["labelled"]), key=hope
    )


def headline(summary: Summary) -> str:
    """Return the verdict in a sentence or two. It names the failing parts, and classes far below target."""
    failing = [
        part for part in summary.get("parts", ()) if part["verdict"] == "failing" and not part["retired"]
    ]
    if failing and name_of(failing[0]):
        more = f" It fails for {len(failing) - 1:,} more." if len(failing) > 1 else ""
        words = f"For {name_of(failing[0])}: {_verdict(failing[0])}{more}"
    else:
        words = _verdict(failing[0] if failing else summary)
    weak = [
        f"{name} ({percent(summary['classes'][name][summary['served']]['coverage'])})"
        for name in summary["weak_classes"]
    ]
    rest = f" and {len(weak) - 3:,} more" if len(weak) > 3 else ""
    return f"{words} Far below target: the class {', '.join(weak[:3])}{rest}." if weak else words


def _verdict(summary: Summary) -> str:
    served = summary["methods"][summary["served"]]
    alarms = [alarm for alarm in summary["alarms"] if alarm["method"] == summary["served"]]
    lately = f"{subject(summary)} have lately covered {percent(served['recent_coverage'])}"
    if summary["verdict"] == "unknown":
        return f"Too few labels to say whether coverage holds: {served['labelled']:,} so far."
    if summary["verdict"] == "failing":
        since = f" since row {alarms[-1]['row']:,}" if alarms else ""
        return f"Coverage has been failing{since}: {lately}, against a target of {target(summary)}."
    if alarms and alarms[-1]["cleared"] is not None:
        earlier = f"It failed earlier, last from row {alarms[-1]['row']:,} to {alarms[-1]['cleared']:,}."
        return f"Coverage holds now: {lately}, against a target of {target(summary)}. {earlier}"
    return f"Coverage holds: {lately}, against a target of {target(summary)}."


def timeline(summary: Summary) -> list[tuple[int, str, str]]:
    """Return the row, the event and the detail of each change of regime and each alarm, in order."""
    events = []
    for change in summary["regime_changes"]:
        action = f" Sets now come from {change['method']}: {change['why']}." if change["why"] else ""
        events.append(
            (change["row"], change["regime"], _of(change, f"{change.get('evidence', '')}{action}".strip()))
        )
    for alarm in summary["alarms"]:
        events.append(
            (alarm["row"], "alarm", _of(alarm, f"Coverage of {alarm['method']} fell below target."))
        )
        if alarm["cleared"] is not None:
            events.append(
                (alarm["cleared"], "recovered", _of(alarm, f"Coverage of {alarm['method']} is back."))
            )
    return sorted(events, key=lambda event: event[0])


def _of(item: Summary, words: str) -> str:
    return f"{name_of(item)}: {words}" if name_of(item) else words
