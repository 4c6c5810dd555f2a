"""A summary in plain words: whether coverage holds, since when not, the likely cause and what to do."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from cpmon.plugin import prose
from cpmon.plugin.observers import EXPECTED_MISSES, LISTED
from cpmon.plugin.prose import REMEDIES, number, percent
from cpmon.watch.incidents import KINDS
from cpmon.watch.places import Places

Summary = Mapping[str, Any]

__all__ = ["Summary", "number", "percent"]
_FIGURES = {"mae": "mean absolute error", "bias": "bias"}
_FIGURES |= {"accuracy": "accuracy", "precision": "precision", "recall": "recall", "auc": "AUC"}
_LARGE_BATCH = 2000
_NEAR = 1.5
"""Coverage is said to hold if its interval rules out this multiple of alpha's odds of a miss."""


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


def target(summary: Summary) -> str:
    return prose.target(summary["alpha"])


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

    return sorted(summary["parts"], key=lambda part: part["rank"]) or [summary]


def worst(summary: Summary, kind: str) -> list[tuple[str, Summary]]:
    """Return the `classes` or `segments` that have labels, worst first."""
    return [item for item in summary[kind].items() if item[1][summary["served"]]["labelled"]]


def trouble(figures: Summary) -> str:
    """Return why a part, or the served sets of a segment or a class, are ranked high, if it is more than coverage."""
    words = [f"incident {id}" for id in figures.get("named_by", ())[:1]]
    if rise := figures.get("rise"):
        words.append(
            f"fell from {percent(rise['coverage_before'])} to {percent(rise['coverage'])} of {rise['labelled']:,} "
            f"since {prose.moment(rise['since'], rise['since_row'])}"
        )
    return "; ".join(words)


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
    """Return the verdict in a sentence or two, with the place of the incident that gives it."""
    places = Places(summary)
    if incident := _leading_incident(summary, places):
        where = [] if places.are_told(incident) else [f"Where: {places.words(incident)}."]
        return " ".join([incident["what"], *where, *_other_incidents(summary, incident, places)])
    if summary["verdict"] == "failing":
        return _of(part := ranked(summary)[0], f"Coverage is failing: {_lately(part)}")
    return _verdict(summary)


def findings(summary: Summary) -> dict[str, str]:
    """Return what follows the headline, under its headings: the cause if there is one, and what to do."""
    part = ranked(summary)[0]
    changed = {"What changed": _of(part, shift)} if (shift := _shift(part)) else {}
    if incident := _leading_incident(summary, Places(summary)):
        cause = {"Likely cause": incident["cause"]} if incident["cause"] else {}
        cause = cause or (changed if incident["kind"] == "estimate" else {})
        return cause | {"What to do": incident["advice"] or "Look into the incident."}
    if summary["verdict"] == "failing":
        return changed | {"What to do": "Find what changed when coverage began to fail."}
    steps = _awaited(summary) if summary["verdict"] == "unknown" else " ".join(_upkeep(summary, part))
    recent = summary["methods"][summary["served"]]["recent"]
    if recent["start"] and recent["start"] == recent["end"] and recent["labelled"] >= _LARGE_BATCH:
        steps += " All these rows have one timestamp, so they count as one batch. If it means nothing, leave it out."
    return changed | {"What to do": steps.strip() or "Nothing."}


def performance(summary: Summary) -> dict[str, str]:
    """Return the model's ordinary figures under a heading, if it has recent labels, and those of its answers."""
    if not (found := summary.get("performance")) or not found["labelled"]:
        return _answers(summary)
    words = []
    for key, name in _FIGURES.items():
        show = number if key in ("mae", "bias") else percent
        if found.get(key) is not None:
            start = found["calibration"][key]
            words.append(
                f"{name} {show(found[key])}" + f" ({show(start)} at calibration)" * (start is not None)
            )
    return ({"The model": f"{prose.capital(', '.join(words))}."} if words else {}) | _answers(summary)


def _answers(summary: Summary) -> dict[str, str]:
    if not (found := summary.get("answers")) or found["share"] is None:
        return {}
    words = f"{percent(found['share'])} of the rows were answered."
    if found["labelled"]:
        words += f" Of {found['labelled']:,} labelled answers, {percent(found['error'])} were wrong."
    return {"Answers": f"{words} The target is {100 * found['target']:g}% wrong."}


def open_incidents(summary: Summary, places: Places) -> list[Summary]:
    """Return the open incidents, the critical ones first. Among equally urgent ones the oldest leads."""
    found = (each for each in summary.get("incidents", ()) if each["closed"] is None)
    return sorted(found, key=lambda each: (each["severity"], places.urgency(each)))


def _leading_incident(summary: Summary, places: Places) -> Summary | None:
    """Return the most urgent of the open incidents that give the verdict."""
    return next((x for x in open_incidents(summary, places) if KINDS[x["kind"]] == summary["verdict"]), None)


def _other_incidents(summary: Summary, incident: Summary, places: Places) -> Iterator[str]:
    past = [each for each in summary["incidents"] if each["closed"] and each["kind"] == incident["kind"]]
    if first := past and prose.moment(past[0]["since"], past[0]["since_row"]):
        yield f"It has happened before, as early as {first}."
    if others := [each for each in open_incidents(summary, places) if each is not incident]:
        named = [each for each in others if each["where"] and each["severity"] == "critical"]
        where = f", {'one ' * (len(others) > 1)}where {places.words(named[0])}" if named else ""
        yield f"{len(others):,} more {'incidents are' if others[1:] else 'incident is'} open{where}."


def _of(item: Summary, words: str) -> str:
    return f"For {name_of(item)}, {words[0].lower()}{words[1:]}" if name_of(item) else words


def _lately(summary: Summary) -> str:
    """Return the served sets' recent coverage, with its interval and its period."""
    served = summary["methods"][summary["served"]]
    recent, sets = served["recent"], prose.sets_of(summary["served"])
    if recent["low"] is None:
        return f"{sets} have no recent labels."
    start, end = prose.moment(recent["start"]), prose.moment(recent["end"])
    period = "" if not start else f", of {start}" if start == end else f", from {start} to {end}"
    covered = prose.coverage(served["recent_coverage"], recent["low"], recent["high"])
    return (
        f"{sets} covered {covered} of the latest {recent['labelled']:,} labels{period}, against a target of "
        f"{target(summary)}."
    )


def _is_near(summary: Summary, coverage: float | None) -> bool:
    alpha = summary["alpha"]
    return coverage is not None and 1 - coverage <= _NEAR * alpha / (1 + (_NEAR - 1) * alpha)


def _falls_short(summary: Summary) -> bool:
    """Whether the served sets' interval lies below the target, and their calibration is small enough to explain it."""
    served = summary["methods"][summary["served"]]
    high, tolerated = served["recent"]["high"], served["tolerated_coverage"]
    return high is not None and high < 1 - summary["alpha"] and served["recent_coverage"] >= tolerated


def _verdict(summary: Summary) -> str:
    name, served = summary["served"], summary["methods"][summary["served"]]
    recent = served["recent"]
    if not summary["predictions"]:
        return "No predictions have come yet."
    if summary["verdict"] == "unknown":
        if served["labelled"] * summary["alpha"] < EXPECTED_MISSES:
            return f"Too few labels to tell whether coverage holds: {served['labelled']:,} so far."
        if recent["labelled"] * summary["alpha"] < EXPECTED_MISSES or summary["labelled_only"]:
            return "Too few of the labels so far can speak for all rows to tell whether coverage holds."
        if _is_near(summary, recent["low"]):
            return f"Newer labels are needed to tell whether coverage still holds: {_lately(summary)}"
        if recent["high"] < 1 - summary["alpha"]:
            return f"Coverage is below its target, but not far enough for an incident: {_lately(summary)}"
        return f"Too few labels to tell whether coverage holds: {_lately(summary)}"

    past = [alarm for alarm in summary["alarms"] if alarm["method"] == name and alarm["cleared"] is not None]
    if _falls_short(summary):
        words = "Coverage is a little low, by no more than the luck of its calibration explains"
    elif recent["high"] is not None and recent["high"] < 1 - summary["alpha"]:
        words = "Coverage is a little low, but not far enough for an incident"
    elif recent["low"] is None or _is_near(summary, recent["low"]):
        words = "Coverage holds" + " now" * bool(past)
    else:
        words = "Coverage is near its target, but it takes more labels to show that it holds"
    if closed := [each for each in summary["incidents"] if each["kind"] == "coverage" and each["closed"]]:
        often = "once," if len(closed) == 1 else f"{len(closed):,} times, last"
        start = prose.moment(closed[-1]["since"], closed[-1]["since_row"])
        return f"{words}: {_lately(summary)} It failed {often} from {start}."
    if not past:
        return f"{words}: {_lately(summary)}"
    least = "at least " * (len(summary["alarms"]) >= LISTED)
    often = "once," if len(past) == 1 else f"{least}{len(past):,} times, last"
    where = f" of {name_of(past[-1])}" if name_of(past[-1]) else ""
    rows = f"from row {past[-1].get('since_row', past[-1]['row']):,} to {past[-1]['cleared']:,}"
    return f"{words}: {_lately(summary)} It failed {often} {rows}{where}."


def _shift(part: Summary) -> str | None:
    """Describe the present regime, unless it is stationary."""
    return (
        prose.shift(part["regime_changes"][-1])
        if part["regime"] in REMEDIES and part["regime_changes"]
        else None
    )


def _awaited(summary: Summary) -> str:
    if not summary["predictions"]:
        return "Send the model's predictions, each with an id, and then their labels by that id."
    if summary["waiting_labels"] + summary["orphan_labels"] > summary["labelled"]:
        return "Most labels have found no prediction. Check that both carry the same ids."
    if _falls_short(summary):
        return "Calibrate on more rows, which leaves less to luck."
    return "Wait for more labels." if summary["labelled"] else "Send the labels, by id, as they become known."


def _are_alike_in_size(part: Summary) -> bool:
    own, served = (part["methods"][part[role]]["mean_size"] for role in ("own", "served"))
    return own is not None and served is not None and own <= 2 * served


def _upkeep(summary: Summary, part: Summary) -> list[str]:
    """Return what is worth doing although coverage holds."""
    steps, served = [], summary["methods"][summary["served"]]
    failures = {role: len(alarms(part, part[role], 0)) for role in ("served", "own")}
    if part["regime"] == "adversarial":
        steps.append(REMEDIES["adversarial"])
    elif _falls_short(summary):
        steps.append("Calibrate on more rows, which leaves less to luck.")
    if served["infinite"] > summary["alpha"] / 2:
        steps.append(f"Mind that {percent(served['infinite'])} of the sets are infinite, and so say nothing.")
    elif failures["served"] > max(failures["own"], 1) and _are_alike_in_size(part):
        steps.append(f"Consider serving the sets of {part['own']}, which have failed less often.")
    elif not failures["served"] and margin(summary) > summary["alpha"] / 2:
        steps.append(
            "The sets cover more than they must; calibrating on recent labels may make them smaller."
        )
    return steps
