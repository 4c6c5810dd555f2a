"""A summary in plain words: whether coverage holds, since when not, the likely cause and what to do."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from cpmon.plugin.observers import EXPECTED_MISSES, LISTED
from cpmon.watch.incidents import KINDS

Summary = Mapping[str, Any]

_MEANINGS = {
    "covariate_shift": "The model is asked about other cases than it was calibrated on",
    "adversarial": "Some requests look forged or corrupted",
    "drift": "The outcomes no longer follow the model as they did",
}
_REMEDIES = {
    "covariate_shift": "If the moved inputs are no fault upstream, calibrate again on recent labels.",
    "adversarial": "Trace the largest errors to their source, and keep such rows out of calibration.",
    "drift": "Find what changed, then retrain, or calibrate again on recent labels.",
}
_FEW = 3


class Spell(NamedTuple):
    """The rows from `start` up to `end` that were in one regime, and the change that began them."""

    start: int
    end: int
    regime: str
    method: str | None
    change: Summary


def printable(words: object) -> str:
    """Spell out the control characters in users' text, which could move a cursor or reverse a line."""
    return "".join(each if each.isprintable() else repr(each)[1:-1] for each in str(words))


def percent(share: float | None) -> str:
    return "–" if share is None else f"{share:.1%}"


def number(value: float | None) -> str:
    """Return about four digits.

    >>> number(0.012345), number(123456.7), number(1e30), number(None)
    ('0.01235', '123,457', '1e+30', '–')
    """
    return "–" if value is None else format(value, ",.0f" if 1e3 <= abs(value) < 1e12 else ".4g")


def target(summary: Summary) -> str:
    return f"{100 * (1 - summary['alpha']):g}%"


def name_of(item: Summary) -> str:
    """Return the group and version that a part, an alarm or a change of regime belongs to, if any."""
    words = {"group": "group", "model_version": "version"}
    return ", ".join(f"{word} {item[key]}" for key, word in words.items() if item.get(key))


def title(part: Summary) -> str:
    """Return what tells a part from the others."""
    return ", ".join(filter(None, [name_of(part), f"target {target(part)}"]))


def margin(summary: Summary) -> float:
    """Return by how much the served sets have lately covered more than their target."""
    recent = summary["methods"][summary["served"]]["recent_coverage"]
    return 0.0 if recent is None else float(recent - 1 + summary["alpha"])


def ranked(summary: Summary) -> list[Summary]:
    """Return the parts, worst first: the first decides the verdict. A plain monitor is its only part."""

    def rank(part: Summary) -> tuple[Any, ...]:
        verdict = ("failing", "at_risk", "ok", "unknown").index(part["verdict"])
        return part["retired"], verdict, part["alpha"] != summary["alpha"], margin(part)

    return sorted(summary["parts"], key=rank) or [summary]


def worst(summary: Summary, kind: str) -> list[tuple[str, Summary]]:
    """Return the labelled `classes` or `segments`, by the lowest coverage that luck cannot explain."""

    def hope(item: tuple[str, Summary]) -> float:
        served = item[1][summary["served"]]
        return float(served["coverage"] + (summary["alpha"] / served["labelled"]) ** 0.5 * 2)

    return sorted(
        (item for item in summary[kind].items() if item[1][summary["served"]]["labelled"]), key=hope
    )


def alarms(part: Summary, method: str, end: int) -> list[tuple[int, int]]:
    """Return the rows at which each alarm of a method rose and cleared. An open one lasts until `end`."""
    return [
        (alarm["row"], end if alarm["cleared"] is None else alarm["cleared"])
        for alarm in part["alarms"]
        if alarm["method"] == method
    ]


def spells(part: Summary, end: int) -> list[Spell]:
    """Return the regimes in order, or nothing if none are detected."""
    changes = part["regime_changes"]
    if len(changes) < LISTED and (changes or part["regime"]):
        changes = [{"row": 0, "regime": "stationary", "method": None}, *changes]
    ends = [*(change["row"] for change in changes[1:]), end]
    return [
        Spell(change["row"], stop, change["regime"], change["method"], change)
        for change, stop in zip(changes, ends, strict=False)
    ]


def caveats(shown: Sequence[Spell]) -> list[str]:
    """Return what limits the naming of these regimes, each once."""
    return list(dict.fromkeys(filter(None, (spell.change.get("caveat") for spell in shown))))


def headline(summary: Summary) -> str:
    """Return the verdict in a sentence or two. It names the failing parts, and classes far below target."""
    failing = [
        part for part in summary.get("parts", ()) if part["verdict"] == "failing" and not part["retired"]
    ]
    if incident := _leading_incident(summary):
        words = incident["what"]
    elif failing:
        first = ranked(summary)[0]
        others = len({name_of(part) for part in failing}) - 1
        words = _of(first, _verdict(first)) + f" It fails for {others:,} more." * (others > 0)
    else:
        words = _verdict(summary)
    weak = [
        f"{name} ({percent(methods[summary['served']]['coverage'])})"
        for name, methods in worst(summary, "classes")
        if name in summary["weak_classes"]
    ]
    return f"{words} Far below target: the class{'es' * (len(weak) > 1)} {_some(weak)}." if weak else words


def findings(summary: Summary) -> dict[str, str]:
    """Return what follows the headline, under its headings: the cause if there is one, and what to do."""
    part = ranked(summary)[0]
    if incident := _leading_incident(summary):
        return {"What to do": incident["advice"] or "Look into the incident."}
    if summary["verdict"] == "failing":
        cause, remedy = _diagnosis(summary, part)
        return {"Likely cause": cause, "What to do": f"{_stopgap(part)}{remedy}"}
    changed = {"What changed": _of(part, shift)} if (shift := _shift(part)) else {}
    steps = _awaited(summary) if summary["verdict"] == "unknown" else " ".join(_upkeep(summary, part))
    return changed | {"What to do": steps or "Nothing."}


def _leading_incident(summary: Summary) -> Summary | None:
    """Return the oldest open incident that gives the verdict."""
    found = (each for each in summary.get("incidents", ()) if each["closed"] is None)
    return next((each for each in found if KINDS[each["kind"]] == summary["verdict"]), None)


def _some(names: Sequence[str]) -> str:
    return ", ".join(names[:_FEW]) + f" and {len(names) - _FEW:,} more" * (len(names) > _FEW)


def _of(item: Summary, words: str) -> str:
    return f"For {name_of(item)}, {words[0].lower()}{words[1:]}" if name_of(item) else words


def _verdict(summary: Summary) -> str:
    name, served = summary["served"], summary["methods"][summary["served"]]
    if not summary["predictions"]:
        return "No predictions have come yet."
    if summary["verdict"] == "unknown":
        if served["labelled"] * summary["alpha"] < EXPECTED_MISSES:
            return f"Too few labels to say whether coverage holds: {served['labelled']:,} so far."
        return "The latest labels do not yet settle whether coverage holds."

    whose = {"logged": "the sets that the model serves", "baseline": "sets frozen at calibration (baseline)"}
    lately = (
        f"{whose.get(name, f'the sets of {name}')} have lately covered {percent(served['recent_coverage'])}, "
        f"against a target of {target(summary)}."
    )
    raised = [alarm for alarm in summary["alarms"] if alarm["method"] == name]
    if rare := next((alarm for alarm in raised if "class" in alarm and alarm["cleared"] is None), None):
        return f"Coverage of the class {rare['class']} has been failing since row {rare['row']:,}; overall, {lately}"
    if summary["verdict"] == "failing":
        since = f" since row {raised[-1]['row']:,}" if raised else ""
        before = f" It failed before, too, as early as row {raised[0]['row']:,}." if len(raised) > 1 else ""
        return f"Coverage has been failing{since}: {lately}{before}"
    if not (past := [alarm for alarm in raised if alarm["cleared"] is not None]):
        return f"Coverage holds: {lately}"
    least = "at least " * (len(summary["alarms"]) >= LISTED)
    often = "once," if len(past) == 1 else f"{least}{len(past):,} times, last"
    where = f" of {name_of(past[-1])}" if name_of(past[-1]) else ""
    rows = f"from row {past[-1]['row']:,} to {past[-1]['cleared']:,}"
    return f"Coverage holds now: {lately} It failed {often} {rows}{where}."


def _shift(part: Summary) -> str | None:
    """Describe the present regime, unless it is stationary."""
    if part["regime"] not in _MEANINGS or not part["regime_changes"]:
        return None
    change = part["regime_changes"][-1]
    named = f"{part['regime'].replace('_', ' ')}, since row {change['row']:,}"
    return f"{_MEANINGS[part['regime']]} ({named}). {change.get('evidence', '')}".strip()


def _diagnosis(summary: Summary, part: Summary) -> tuple[str, str]:
    """Return the likely cause of a failure, and its remedy."""
    baseline = part["methods"].get("baseline")
    if 2 * summary["unknown_classes"] > summary["methods"][summary["served"]]["misses"]:
        return (
            f"{summary['unknown_classes']:,} labels are none of the model's classes.",
            "Check how the labels are spelt. If a class is new, retrain with it.",
        )
    if part["served"] == "logged" and baseline and baseline["verdict"] == "ok":
        return (
            f"The served sets are too small or misplaced: on the same traffic, sets frozen at calibration "
            f"cover {percent(baseline['recent_coverage'])}.",
            f"Calibrate the model's own sets again, and check that they are meant to cover {target(part)}.",
        )
    if shift := _shift(part):
        return shift, _REMEDIES[part["regime"]]
    if part["regime"]:
        return (
            "No shift has been found. It may be a small one, or the calibration rows may not be typical.",
            "Calibrate again, on more and recent labelled rows that the model was not trained on.",
        )
    if part["own"] == "logged":
        return (
            "Not known, since the rows hold the served sets but not the model's outputs.",
            "Log the prediction or the probabilities too, so that cpmon can name the regime and issue sets.",
        )
    return (
        "Not known, since a pinned method detects no regimes unless asked.",
        "Turn on detect to have the regime named, or let the method auto follow it.",
    )


def _stopgap(part: Summary) -> str:
    """Point to the monitor's own sets, if they hold where the served ones do not."""
    own = part["methods"][part["own"]]
    if own["verdict"] != "ok":
        return ""
    lately = percent(own["recent_coverage"])
    return f"For now, serve the sets of {part['own']}, which have lately covered {lately}. "


def _awaited(summary: Summary) -> str:
    if not summary["predictions"]:
        return "Send the model's predictions, each with an id, and then their labels by that id."
    if summary["waiting_labels"] + summary["orphan_labels"] > summary["labelled"]:
        return "Most labels have found no prediction. Check that both carry the same ids."
    return "Wait for more labels." if summary["labelled"] else "Send the labels, by id, as they become known."


def _upkeep(summary: Summary, part: Summary) -> list[str]:
    """Return what is worth doing although coverage holds."""
    steps, served = [], summary["methods"][summary["served"]]
    failures = {role: len(alarms(part, part[role], 0)) for role in ("served", "own")}
    if part["methods"].get("baseline", {}).get("verdict") == "failing":
        frozen = percent(part["methods"]["baseline"]["recent_coverage"])
        steps.append(f"Look at the model itself: sets frozen at calibration now cover only {frozen}.")
        steps += filter(None, [_REMEDIES.get(part["regime"])])
    elif part["regime"] == "adversarial":
        steps.append(_REMEDIES["adversarial"])
    if served["infinite"] > summary["alpha"] / 2:
        steps.append(f"Mind that {percent(served['infinite'])} of the sets are infinite, and so say nothing.")
    elif failures["served"] > max(failures["own"], 1):
        steps.append(f"Consider serving the sets of {part['own']}, which have failed less often.")
    elif not failures["served"] and margin(summary) > summary["alpha"] / 2:
        steps.append(
            "The sets cover more than they must; calibrating on recent labels may make them smaller."
        )
    if summary["weak_classes"]:
        steps.append("If each class must be covered, serve sets that are calibrated per class.")
    return steps
