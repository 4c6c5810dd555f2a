"""Compares what a resumed monitor says with what the release said, and names each place that differs."""

import math

ROUNDING, DRIFT = 1e-9, 0.02
"""By what share a figure may differ: for a pinned method, whose sums may be taken in another order, and for `auto`."""
_PART = ("group", "model_version", "alpha")
_BY_SETS = ("misses", "infinite_sets")
_UNMATCHED = ("waiting_labels", "orphan_labels")
"""With several groups or versions, the release only estimated these, and a part counted the labels of the others.
They are then not compared. That such labels were kept shows in `labelled`, once their predictions have come."""
_MOST = 25
AS_STORED = "summary as stored"
"""The place of a summary that no event has changed since the release wrote it."""
_LATER = ("summary at the save", "summary at the end")


def is_number(value):
    return isinstance(value, int | float) and not isinstance(value, bool)


def of_summary(wanted, found, tolerance, place):
    """Yield the differences in the keys that `wanted` has. Counts are equal, but for those that follow from sets."""
    if isinstance(wanted, dict) and isinstance(found, dict):
        for key, value in _with_full_sets(wanted).items():
            if key == "assumption" and value.startswith("Each label is one of the classes"):
                continue  # Other labels are now left out.
            if key == "promise" and found[key].startswith(value + " That "):
                continue  # It now goes on to say for which classes it holds.
            if key in _UNMATCHED and (".parts" in place or _has_several_models(wanted)):
                continue
            if key == "calibration_needed" and wanted["own"] == "logged":
                continue  # The release named a number although a monitor that only audits needs no calibration.
            if key in found and _is_judged_anew(key, value, found[key], place):
                continue
            if key not in found:
                yield f"{place}.{key} is missing; the release had {value!r:.200}"
            elif key == "parts":
                own, theirs = _by_name(found[key]), _by_name(value)
                yield from (f"{place}.parts.{name} is new" for name in own.keys() - theirs.keys())
                yield from of_summary(theirs, own, tolerance, f"{place}.parts")
            else:
                yield from of_summary(value, found[key], tolerance, f"{place}.{key}")
    elif isinstance(wanted, list) and isinstance(found, list) and len(wanted) == len(found):
        for index, pair in enumerate(zip(wanted, found, strict=True)):
            yield from of_summary(*pair, tolerance, f"{place}[{index}]")
    elif not _close(wanted, found, tolerance, place):
        yield f"{place} is {found!r:.300}; the release had {wanted!r:.300}"


def _with_full_sets(summary):
    """The release's mean size left out infinite sets of classes, which now count as all classes."""
    if summary.get("task") != "classification" or "methods" not in summary:
        return summary

    def counted(figures):
        size, share = figures["mean_size"], figures["infinite"]
        size = (size or 0) * (1 - share) + len(summary["classes"]) * share if share else size
        if "size_sum" in figures:
            full = len(summary["classes"]) * figures["infinite_sets"]
            figures = figures | {"size_sum": figures["size_sum"] + full}
        return figures | {"mean_size": size}

    return counted(summary) | {"methods": {name: counted(each) for name, each in summary["methods"].items()}}


def _is_judged_anew(key, wanted, found, place):
    """The release's alarms and failing verdicts are kept. Today's detector judges the rest, and all later events."""
    if key == "recent_coverage":
        return (
            wanted is None
            or found is None
            or abs(wanted - found) < (0.2 if place.startswith(_LATER) else 0.1)
        )
    if key == "verdict" and "failing" not in (wanted, found):
        return True
    return key in ("verdict", "alarm", "alarms") and place.startswith(_LATER)


def _has_several_models(summary):
    return len({(part["group"], part["model_version"]) for part in summary["parts"]}) > 1


def _by_name(parts):
    return {"({})".format(", ".join(str(part.get(key)) for key in _PART)): part for part in parts}


def _close(wanted, found, tolerance, place):
    if not (is_number(wanted) and is_number(found)):
        return wanted == found
    if place.endswith(".repeats") and not place.startswith(AS_STORED):
        # The release counted a repeated label once for every version and group that had a copy. Now it counts once.
        return found <= wanted
    if isinstance(wanted, int):
        return abs(wanted - found) <= (2 if tolerance == DRIFT and place.endswith(_BY_SETS) else 0)
    share = 0 if place.endswith("_time") else tolerance
    return math.isclose(wanted, found, rel_tol=share, abs_tol=share / 2)


def of_answers(wanted, found, exact, place):
    """Yield the differences in a step's result.

    Unless it is `exact`, a bound may move by `DRIFT` of half its interval, a threshold by that share of itself,
    and that share of the rows, or one, may have another set of classes or be covered where they were not.
    """
    if not isinstance(wanted, list) or len(wanted) != len(found):
        if isinstance(wanted, list):
            yield f"{place} has {len(found)} rows; the release had {len(wanted)}"
        else:
            yield from of_summary(wanted, found, 0, place)
        return
    flipped = {}
    for index, (theirs, own) in enumerate(zip(wanted, found, strict=True)):
        for key, value in (theirs or {}).items():
            answer = own.get(key, "missing")
            if answer == value or (not exact and _near(theirs, key, answer)):
                continue
            line = f"{place}, row {index} (id {theirs.get('id')}): {key} is {answer!r}; the release had {value!r}"
            if not exact and key.startswith(("set", "covered")):
                flipped.setdefault(index, line)
            else:
                yield line
    if len(flipped) > max(DRIFT * len(wanted), 1):
        yield from flipped.values()


def _near(row, key, answer):
    if not (isinstance(row[key], float) and isinstance(answer, float)):
        return False
    scale = (row["upper"] - row["lower"]) / 2 if key.startswith(("lower", "upper")) else row[key]
    return math.isfinite(scale) and abs(answer - row[key]) <= DRIFT * abs(scale)


def report(name, differences):
    """Return a failure's message."""
    more = [f"and {len(differences) - _MOST} more"] * (len(differences) > _MOST)
    return "\n  ".join([f"{name} differs from the release:", *differences[:_MOST], *more])
