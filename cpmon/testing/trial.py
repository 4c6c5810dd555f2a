"""One plugin at work on one task: its monitors, its logs, and the ways to send it a log."""

import io
from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import Any

import numpy as np
import polars as pl

from cpmon.monitor import Monitor
from cpmon.plugin.answerers import Answerer
from cpmon.plugin.kinds import Detector, Plugin, Score, Task
from cpmon.plugin.observers import Observer
from cpmon.replays import Replay, replay
from cpmon.testing.rows import example_rows

CALIBRATION, ROWS, CHANGE = 200, 1000, 500
"""A log has ROWS rows. The first CALIBRATION of them calibrate, and it shifts at row CHANGE."""


class Trial:
    """Puts a plugin in its place: a method or policy as the method, any other beside `split`."""

    def __init__(self, plugin: type[Plugin], task: Task, options: Mapping[str, Any]) -> None:
        self.plugin, self.task, self.given = plugin, task, options

    def _example(self, rows: pl.DataFrame) -> tuple[dict[str, Any], dict[str, Any]]:
        example = getattr(self.plugin, "example", None)
        options, columns = example(rows.drop("label")) if example else ({}, {})
        return {**options, **self.given}, dict(columns)

    @cached_property
    def settings(self) -> dict[str, Any]:
        name, own = self.plugin.name, self._example(example_rows(self.task, ROWS))[0]
        options = {key if "." in key else f"{name}.{key}": value for key, value in own.items()}
        if issubclass(self.plugin, Score):
            # In a sliding window, the scores of live labels show in later sets.
            options = {"split.window": CALIBRATION} | options
            place: dict[str, Any] = {"method": "split", "score": name}
        elif issubclass(self.plugin, Detector):
            place = {"method": "split", "detector": name, "detect": True}
        elif issubclass(self.plugin, Observer):
            place = {"method": "split", "observers": name}
        elif issubclass(self.plugin, Answerer):
            place = {"method": "split", "answerer": name, "max_error": 0.2}
        else:
            place = {"method": name}
        return place | {"options": options, "plugins": [self.plugin]}

    def log(self, seed: int = 0, change: int | None = CHANGE) -> pl.DataFrame:
        """Return rows that are predicted in rounds. Labels come between rounds: late, shuffled or never."""
        rows, rng = example_rows(self.task, ROWS, seed, change), np.random.default_rng(0)
        ends = np.cumsum(rng.choice([1, 2, 5, 30, 60], ROWS))
        own = np.searchsorted(ends, np.arange(ROWS), side="right")
        known_at = ends[own + rng.geometric(0.5, ROWS) - 1] - rng.uniform(0.1, 0.9, ROWS)
        comes = pl.Series((rng.random(ROWS) > 0.1) | (np.arange(ROWS) < CALIBRATION))
        rows = rows.with_columns(
            **self._example(rows)[1], timestamp=np.arange(ROWS), label_timestamp=known_at
        )
        return rows.with_columns(label=pl.when(comes).then("label"))

    def replay(self, log: pl.DataFrame, **settings: Any) -> Replay:
        """Send all events at once, so that blocks are long and hold both predictions and labels."""
        return replay(log[CALIBRATION:], calibration=log[:CALIBRATION], **self.settings | settings)

    def monitor(self, log: pl.DataFrame, **settings: Any) -> Monitor:
        monitor = Monitor(**self.settings | settings)
        monitor.calibrate(log[:CALIBRATION])
        return monitor

    def resumed(self, monitor: Monitor) -> Monitor:
        monitor.save(file := io.BytesIO())
        file.seek(0)
        code = {key: value for key, value in self.settings["options"].items() if _holds_code(value)}
        return Monitor.load(file, options=code, plugins=[self.plugin])

    @cached_property
    def usual(self) -> pl.DataFrame:
        """The results of the usual log, sent to one monitor round by round."""
        monitor = self.monitor(log := self.log())
        return pl.concat(play(monitor, *each) for each in rounds(log))


def rounds(log: pl.DataFrame) -> Iterator[tuple[pl.DataFrame, pl.DataFrame]]:
    """Yield the predictions of each round, and the labels that come before the next."""
    live = log[CALIBRATION:]
    labels = live.select("id", "label", "label_timestamp").drop_nulls().sort("label_timestamp")
    known = labels["label_timestamp"].search_sorted(live["timestamp"].cast(pl.Float64)).to_list()
    starts = np.flatnonzero(np.diff(known, prepend=-1)).tolist()
    for start, stop in zip(starts, [*starts[1:], len(live)], strict=True):
        until = known[stop] if stop < len(live) else len(labels)
        yield live[start:stop].drop("label", "label_timestamp"), labels[known[start] : until]


def play(monitor: Monitor, predictions: pl.DataFrame, labels: pl.DataFrame) -> pl.DataFrame:
    results = monitor.predict(predictions)
    monitor.observe(labels)
    return results


def _holds_code(option: Any) -> bool:
    items = list(option.values()) if isinstance(option, Mapping) else option
    return any(map(_holds_code, items)) if isinstance(items, list | tuple) else callable(option)
