"""One property per function. Each raises if the plugin lacks it, and may return a figure worth showing."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import polars as pl

from cpmon.engine.block import Block
from cpmon.engine.jit import Floats
from cpmon.plugin.hookspecs import hookimpl
from cpmon.plugin.kinds import Detector, Method, Score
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
        for name in ("threshold", "lower", "upper", "set", "regime", "method"):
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
    """One event a call, many a call and all in one give the same results, to the bit."""
    log, singly = trial.log(), []
    remedy = "Learn at each event, refit only at a `period`, and keep no slot or array of a block."
    _same(trial.usual, trial.replay(log).rows.to_dicts(), "With all events in one call", remedy)
    monitor = trial.monitor(log)
    for predictions, labels in rounds(log):
        singly += [monitor.predict_one(row)._asdict() for row in predictions.to_dicts()]
        for part in labels.iter_slices(1 if len(labels) < 10 else 7):
            monitor.observe(part)
    _same(trial.usual, singly, "With one prediction a call", remedy)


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
    if issubclass(trial.plugin, Detector):
        raise Skipped("A detector makes no sets.")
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


CHECKS = (
    runs,
    runs_repeat,
    no_look_ahead,
    cuts_do_not_matter,
    resume_equals_run,
    instances_share_nothing,
    takes_odd_rows,
    scores_invert,
    covers_exchangeable_data,
    quiet_on_exchangeable_data,
)
