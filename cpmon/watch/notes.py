"""What a person should know of a summary's figures."""

from collections.abc import Mapping
from fractions import Fraction
from typing import Any

from cpmon.config import Config
from cpmon.engine.quantiles import scores_needed
from cpmon.labels.batches import FEW
from cpmon.plugin.prose import percent, some
from cpmon.watch.figures import OVERFLOW


def too_few(needed: int) -> str:
    return f"There are too few calibration rows, so sets are infinite: at least {needed:,} are needed."


def _class_advice(config: Config, summary: Mapping[str, Any]) -> str:
    if "class" not in (config.calibrate_per, summary["calibrated_per"]):
        return (
            "The target holds for all classes together. If each must be covered, serve sets that are "
            "calibrated per class."
        )
    if summary["served"] != summary["own"]:
        return "The served sets are not this monitor's own, which aim at the target in each class."
    if set(summary["weak_classes"]) & {name for names in summary["class_clusters"] for name in names}:
        return "A class with few labels shares its threshold with others; calibrate on more rows of it."
    return "Its rows may differ from those that its threshold rests on; calibrate on recent rows."


def write(config: Config, summary: Mapping[str, Any]) -> list[str]:
    notes = []
    have, finite = summary["calibration"], scores_needed(Fraction(repr(summary["alpha"])))
    if summary["warming_up"]:
        wanted = summary["calibration_needed"] or config.warmup
        notes.append(
            f"Warming up: no calibration rows were given, so the first {f'{wanted:,} ' if wanted else ''}labels "
            f"calibrate it, and {have:,} have come. Until then sets are split conformal on those, and infinite "
            f"below {finite:,}."
        )
    elif summary["own"] != "logged" and (needed := summary["calibration_needed"] or finite * (have < finite)):
        notes.append(too_few(needed))
    for name, count in list(summary["lacking_labels"].items())[:5]:
        notes.append(
            f"The class {name} needs {count:,} more labels for a threshold of its own; until then it is in every set."
        )

    notes += [
        each["error"]
        for each in (summary["guarantee"] or {}, *summary["details"].values())
        if isinstance(each.get("error"), str)
    ]
    if summary["few_batches"]:
        notes.append(
            f"The calibration rows have fewer than {FEW} timestamps, and rows that share one count as one batch, so "
            "alarms are slow and lenient. Calibrate on more batches, or leave out a timestamp that means nothing."
        )
    if summary["labelled_only"]:
        notes.append(
            f"Only {summary['labelled_share']:.1%} of the predictions have a label, and their outputs differ from the "
            "others', so these figures cover labelled rows only. They are no evidence against sets made for "
            "all rows; log label_probability to have them stand for all."
        )
    served = {name: summary["classes"][name][summary["served"]] for name in summary["weak_classes"]}
    if weak := [f"{name} ({percent(x['coverage'])})" for name, x in served.items() if not x["named_by"]]:
        notes.append(
            f"Far below target over all labels so far: the class{'es' * (len(weak) > 1)} {some(weak)}. "
            + _class_advice(config, summary)
        )
    if summary["unknown_classes"]:
        notes.append(
            f"{summary['unknown_classes']:,} labels were none of the classes; each counts as a miss."
        )
    if OVERFLOW in summary["segments"]:
        notes.append(
            f"There are more than {config.max_segments:,} segments; the rest count as (other). Raise max_segments."
        )
    # The labels of a version that was dropped cannot be told from early ones.
    gone = summary["late_labels"] + summary["orphan_labels"]
    gone += min(summary["waiting_labels"], summary["expired"]) if summary["parts"] else 0
    if gone > 0.01 * (summary["labelled"] + gone):
        notes.append(
            f"{gone:,} labels found no prediction. If theirs expired, raise max_age_days, max_pending or max_versions; "
            "otherwise check that the ids agree."
        )
    return notes
