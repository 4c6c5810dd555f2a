"""A monitor's summary. The terminal, the pages and the metrics all read this one dict."""

from collections import Counter
from collections.abc import Sequence

from cpmon.config import Config
from cpmon.pipeline import tally
from cpmon.pipeline.audit import LISTED
from cpmon.pipeline.binding import Binding
from cpmon.pipeline.fleet import Fleet
from cpmon.pipeline.results import rejections
from cpmon.pipeline.tally import Tally
from cpmon.watch import notes
from cpmon.watch.figures import Summary, blank, headline, of_methods, of_slices
from cpmon.watch.part import of_track

__all__ = ["Summary", "summarise"]

_VERDICTS = ("failing", "ok", "unknown")
"""Of several models' verdicts, the first of these that any has is the monitor's."""
_KEYS = ("group", "model_version")


def summarise(
    config: Config, binding: Binding | None, reasons: Counter[str], serves: bool, early: int
) -> Summary:
    """Return the figures of the first alpha over all models, and in `parts` those of each model and alpha."""
    if binding:
        result = _of_fleet(config, binding, serves)
    else:
        result = (
            blank(config)
            | _pooled(config, Counter(waiting=early), [], serves, forecasts=True)
            | {"parts": []}
        )
    rejected = rejections(reasons)
    result |= {"rejected": sum(rejected.values()), "rejected_reasons": rejected}
    result |= {"late_labels": reasons["too_late"], "unknown_classes": reasons["unknown_class"]}
    return result | {"notes": notes.write(config, result)}


def _of_fleet(config: Config, binding: Binding, serves: bool) -> Summary:
    """Counts are summed over all models. The verdict is the worst of those in use, and the rest the latest one's."""
    layout, fleet = binding.layout, binding.fleet
    models, counts = fleet.shown(), Counter[str]()
    parts: list[Summary] = []
    for model in models:
        names = layout.groups.name(model.group), layout.versions.name(model.version)
        key = dict(zip(_KEYS, names, strict=True), retired=fleet.retired(model))
        parts += [key | of_track(config, layout, track, serves) for track in model.tracks]
        counts.update(tally.totals(model.tracks[0]))
        counts.update(None if key["retired"] else tally.recent(model.tracks[0]))
    counts.update(fleet.dropped[0])
    counts["waiting"], counts["orphans"] = _unmatched(fleet)

    main = parts[:: len(config.alpha)]
    by_age = sorted(zip(models, main, strict=True), key=lambda pair: pair[0].last_row)
    live = [part for _, part in by_age if not part["retired"]] or main
    result = {name: value for name, value in live[-1].items() if name not in (*_KEYS, "retired")}
    result |= _pooled(
        config, counts, [part for part in parts if not part["retired"]] or parts, serves, layout.forecasts
    )
    if len(main) > 1:
        result |= of_slices(layout, sum(model.tracks[0].audit.slices for model in models), result)
        result["labelled_share"] = (
            result["labelled"] / result["predictions"] if result["predictions"] else None
        )
        result["regime_changes"] = _merged(main, "regime_changes")
    if len(parts) > 1:
        # The first alpha's alarms are the monitor's own; the others say whose they are.
        result["alarms"] = _merged(parts, "alarms", config.alpha[0])
    return result | {"parts": parts if len(parts) > 1 or _key(parts[0]) else []}


def _key(part: Summary) -> Summary:
    return {name: part[name] for name in _KEYS if part[name] is not None}


def _merged(parts: Sequence[Summary], name: str, alpha: float | None = None) -> list[Summary]:
    items = [
        item | _key(part) | ({} if alpha in (None, part["alpha"]) else {"alpha": part["alpha"]})
        for part in parts
        for item in part[name]
    ]
    return sorted(items, key=lambda item: item["row"])[-LISTED:]


def _unmatched(fleet: Fleet) -> tuple[int, int]:
    """Return how many labels wait for a prediction, and how many have been given up. With one model it is exact."""
    waiting = [model.count("waiting") for model in fleet.models()]
    orphans = sum(model.count("orphans") for model in fleet.models()) + int(
        fleet.dropped[0].get("orphans", 0)
    )
    unmatched = max(sum(waiting) + orphans - fleet.spare_labels, 0)
    return min(unmatched, max(waiting)), max(unmatched - max(waiting), 0)


def _pooled(
    config: Config, counts: Tally, parts: Sequence[Summary], serves: bool, forecasts: bool
) -> Summary:
    """Return the figures that these counts give, with the worst verdict of the parts."""
    methods = of_methods(config, counts, forecasts)
    for name, figures in methods.items():
        figures["verdict"] = _worst([part["methods"][name] for part in parts if name in part["methods"]])
        figures["alarm"] = figures["verdict"] == "failing"
    logged = any(part["served"] == "logged" for part in parts)
    return headline(counts, methods, serves, logged) | {"verdict": _worst(parts)}


def _worst(figures: Sequence[Summary]) -> str:
    return str(min((each["verdict"] for each in figures), key=_VERDICTS.index, default="unknown"))
