"""One property per function. Each raises if the plugin lacks it, and may return a figure worth showing."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import polars as pl

from cpmon.engine.block import Block
from cpmon.engine.jit import Floats
from cpmon.monitor import Monitor
from cpmon.plugin.answerers import Answerer
from cpmon.plugin.hookspecs import hookimpl
from cpmon.plugin.kinds import Choice, Detector, Method, Policy, Score
from cpmon.testing.trial import CALIBRATION, ROWS, Trial, play, rounds

REPEATS = 30
SHORTFALL = 0.015
"""How far the mean coverage of REPEATS logs may fall short: over 3 standard errors of split conformal's."""
FALSE_REGIMES = 0.05


class Skipped(Exception):
    """The property does not apply, for the reason given."""


class Broken(Exception):
    """The plugin lacks the property."""


def _same(expected: pl.DataFrame, results: Iterable[Mapping[str, Any]], when: str, remedy: str) -> None:
    for row, (first, second) in enumerate(zip(expected.to_dicts(), results, strict=True)):
        for name in ("threshold", "lower", "upper", "set", "regime", "method", "answer"):
            if (one := first.get(name)) != (other := second.get(name)):
                raise Broken(f"{when}, row {row} has the {name} {other!r} and not {one!r}. {remedy}")


def runs(trial: Trial) -> None:
    """Every row of the example gets a set."""
    summary = trial.replay(trial.log()).summary
    if summary["rejected"]:
        raise Broken(f"Rows were set aside: {summary['rejected_reasons']}. Let `example` give usable values.")


def runs_repeat(trial: Trial) -> None:
    """The same events give the same results on every run."""
    first, second = (trial.replay(trial.log()).rows for _ in range(2))
    _same(first, second.to_dicts(), "On a second run", "Draw from `uniform(setup.seed, row)`.")


def no_look_ahead(trial: Trial) -> None:
    """A set depends on earlier events and its own row only."""
    log, other = trial.log(), trial.log(seed=1, change=0)
    expected = trial.replay(log).rows
    for row in range(CALIBRATION, ROWS, 97):
        known = (log["label_timestamp"] < row) | (log["timestamp"] < CALIBRATION)
        forged = pl.concat([log[: row + 1], other[row + 1 :]])
        forged = forged.with_columns(log["label"].zip_with(known, other["label"]))
        shown = slice(row + 1 - CALIBRATION)
        remedy = "Walk the block in order, and use no figure of the whole block."
        _same(expected[shown], trial.replay(forged).rows[shown].to_dicts(), "With another future", remedy)


def cuts_do_not_matter(trial: Trial) -> None:
    """Many events a call and all in one give the same results, to the bit."""
    remedy = "Learn at each event, refit only at a `period`, and keep no slot or array of a block."
    _same(trial.usual, trial.replay(trial.log()).rows.to_dicts(), "With all events in one call", remedy)


def single_events_agree(trial: Trial) -> None:
    """`predict_one` and `observe_one` give the same results as calls with many rows."""
    monitor, singly = trial.monitor(log := trial.log()), []
    for number, (predictions, labels) in enumerate(rounds(log)):
        singly += [monitor.predict_one(row)._asdict() for row in predictions.to_dicts()]
        for label in labels.to_dicts():
            monitor.observe_one(label["id"], label["label"]) if number % 8 else monitor.observe([label])
    _same(trial.usual, singly, "With single events", "Expect blocks of one event, and labels before it.")


def resume_equals_run(trial: Trial) -> None:
    """Saving and loading changes nothing."""
    monitor, results = trial.monitor(log := trial.log()), []
    for number, each in enumerate(rounds(log)):
        monitor = monitor if number % 4 else trial.resumed(monitor)
        results += play(monitor, *each).to_dicts()
    remedy = "Name in `state` all that changes or that `calibrate` sets."
    _same(trial.usual, results, "After a save and a load", remedy)


def instances_share_nothing(trial: Trial) -> None:
    """Another monitor in the same process changes nothing."""
    expected, logs, results = trial.usual, (trial.log(), trial.log(seed=1, change=0)), []
    monitor, neighbour = map(trial.monitor, logs)
    for own, other in zip(*map(rounds, logs), strict=True):
        results += play(monitor, *own).to_dicts()
        play(neighbour, *other)
    _same(expected, results, "Beside another monitor", "Keep state on `self`, made in `__init__`.")


def takes_odd_rows(trial: Trial) -> None:
    """One calibration row, equal scores, no ids, wild labels and a new segment raise no error."""
    log = trial.log()
    for calibration in (log[:1], log[[0] * 30].drop("id")):
        monitor = trial.monitor(calibration)
        monitor.predict(log[CALIBRATION:].drop("id"))
        odd = pl.lit("none of them") if trial.task == "classification" else pl.col("label") * 1e12
        monitor.predict(log[:CALIBRATION].with_columns(label=odd))
        monitor.status()
    segmented = trial.monitor(log.with_columns(place=pl.lit("old")), segment="place", calibrate_per="segment")
    segmented.predict(log[CALIBRATION:].with_columns(place=pl.lit("new")))


def serves_as_candidate(trial: Trial) -> None:
    """A method that a policy picks now and then gives the sets that it gives when it is pinned."""
    if not issubclass(trial.plugin, Method):
        raise Skipped("It is not a method.")
    # The other rows get infinite sets, so misses stay rarer than alpha and the guard widens nothing.
    name = trial.plugin.name
    both = [Choice("nexcp" if name == "split" else "split", {"window": 1}), Choice(name)]
    members = {"choices": lambda *_: both, "select": lambda _, block, regime: block.row % 11 == 0}
    policy = type("Seldom", (Policy,), {"name": "conformance policy", **members})
    log = trial.log().drop("timestamp", "label_timestamp")  # with times, a policy would hold labels back
    pinned = trial.replay(log).rows
    picked = trial.replay(log, method="conformance policy", plugins=[trial.plugin, policy]).rows
    # Under a policy no set is empty.
    filled = pl.col("set").list.len() > 0 if "set" in picked else pl.col("lower") <= pl.col("upper")
    compared = pinned.select(filled).to_series() & (picked["method"] == name)
    given = picked.filter(compared).drop("regime").to_dicts()
    _same(pinned.filter(compared), given, "Among its rows as a candidate", "Check `uses_features`.")


def takes_a_sliding_window(trial: Trial) -> None:
    """A method that has the option `window` also works with a short one that slides."""
    if not issubclass(trial.plugin, Method) or "window" not in trial.plugin.Options.model_fields:
        raise Skipped("It is not a method with the option `window`.")
    sliding = Trial(trial.plugin, trial.task, {**trial.given, f"{trial.plugin.name}.window": 50})
    cuts_do_not_matter(sliding)
    resume_equals_run(sliding)


def scores_invert(trial: Trial) -> None:
    """A label is in the set at a threshold just above its score, and not at one just below."""
    if not issubclass(trial.plugin, Score):
        raise Skipped("It is not a score.")
    scores, thresholds = np.zeros(ROWS), np.zeros(ROWS)

    class Probe(Method):
        name = "conformance probe"

        @hookimpl
        def threshold_correction(self, block: Block, score: Floats) -> Floats:
            scores[block.row[block.is_label]] = score[block.is_label]
            return thresholds[block.row]

    def covered() -> pl.Series:
        options = {key: value for key, value in trial.settings["options"].items() if key != "split.window"}
        probed = trial.replay(trial.log(), method=Probe.name, options=options, plugins=[trial.plugin, Probe])
        return probed.rows["covered"]

    covered()
    for side in (1, -1):
        thresholds[:] = np.where(np.isfinite(scores), scores + side * 1e-9 * (1 + abs(scores)), side * np.inf)
        if wrong := (covered() != (side > 0)).sum():
            raise Broken(
                f"{wrong} labels are on the wrong side of the set that their own score gives. "
                "A `pure` score must return the same fit at a label as at its prediction."
            )


def covers_exchangeable_data(trial: Trial) -> str:
    """On exchangeable rows, the mean coverage reaches 1 - alpha."""
    if issubclass(trial.plugin, Detector | Answerer):
        raise Skipped("It makes no sets.")
    summaries = [trial.replay(trial.log(seed, change=None)).summary for seed in range(REPEATS)]
    coverage, infinite = (np.mean([each[key] for each in summaries]) for key in ("coverage", "infinite"))
    target = 1 - summaries[0]["alpha"]
    found = f"Coverage is {coverage:.3f} for a target of {target:g}, and {infinite:.0%} of sets are infinite."
    if coverage < target - SHORTFALL:
        raise Broken(found)
    return found


def quiet_on_exchangeable_data(trial: Trial) -> str:
    """On exchangeable rows, a detector seldom names another regime than `stationary`."""
    if not issubclass(trial.plugin, Detector):
        raise Skipped("It is not a detector.")
    regimes = pl.concat(trial.replay(trial.log(seed, change=None)).rows["regime"] for seed in range(REPEATS))
    share = (regimes != "stationary").sum() / len(regimes)
    found = f"{share:.1%} of rows were given another regime."
    if share > FALSE_REGIMES:
        raise Broken(found)
    return found


def _findings(trial: Trial, monitor: Monitor) -> dict[str, Any]:
    """Return what an observer has made of the events so far, unless it has failed."""
    summary, name = monitor.status(), trial.plugin.name
    if failures := [note for note in summary["notes"] if f"{name!r} failed" in note]:
        raise Broken(failures[0])
    kinds = sorted(each["kind"] for each in summary["incidents"] if each["closed"] is None)
    return {"report": summary["details"].get(name, {}), "open": kinds}


def observes(trial: Trial) -> None:
    """An observer takes a log without an error, and reports a number or None for each of its gauges."""
    report = _findings(trial, trial.replay(trial.log()).monitor)["report"]
    for key in getattr(trial.plugin, "gauges", ()):
        if not isinstance(report.get(key, ""), int | float | None):
            raise Broken(f"`report` gives no number for the gauge {key!r}. Give None while there is none.")


def changes_no_set(trial: Trial) -> None:
    """The sets are those of a monitor without the observer."""
    without = trial.replay(trial.log(), observers=(), options={}).rows
    _same(without, trial.usual.to_dicts(), "With the observer", "Make each `Need` optional and unbounded.")


def finds_the_same(trial: Trial) -> None:
    """An observer's report and open incidents depend neither on the batches nor on saving and loading."""
    expected = _findings(trial, trial.replay(log := trial.log()).monitor)
    for resumes, when in enumerate(("In small batches", "After a save and a load")):
        monitor = trial.monitor(log)
        for number, each in enumerate(rounds(log)):
            monitor = trial.resumed(monitor) if resumes and number % 4 == 0 else monitor
            play(monitor, *each)
            found = _findings(trial, monitor)
        if found != expected:
            raise Broken(f"{when} it finds {found}, and not {expected}. Count each event, in `state`.")


def takes_parts_and_bad_rows(trial: Trial) -> None:
    """Groups, versions that are dropped, several alphas and rejected rows raise no error."""
    monitor = trial.monitor(log := trial.log(), by="x_kind", max_versions=2, alpha=(0.1, 0.2))
    # A version makes way only after its group has had 1,000 predictions without it.
    rows = pl.concat([log] * 4 + [log[:3].with_columns(pl.col("^(prediction|p_a)$") * np.nan)])
    for version in range(4):
        monitor.predict(rows.drop("id", "timestamp", "label_timestamp").with_columns(model_version=version))
    _findings(trial, monitor)


OBSERVER_CHECKS = (observes, changes_no_set, finds_the_same, takes_parts_and_bad_rows)
CHECKS = (
    runs,
    runs_repeat,
    no_look_ahead,
    cuts_do_not_matter,
    single_events_agree,
    resume_equals_run,
    instances_share_nothing,
    takes_odd_rows,
    serves_as_candidate,
    takes_a_sliding_window,
    scores_invert,
    covers_exchangeable_data,
    quiet_on_exchangeable_data,
)
