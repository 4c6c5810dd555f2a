"""A replay taken in steps: its options, then its result rows chunk by chunk, then its summary."""

from collections.abc import Callable, Iterable, Iterator
from datetime import timedelta
from typing import Any

import numpy as np
import polars as pl

from cpmon.engine.events import VALUES
from cpmon.errors import EmptyLog, InputError
from cpmon.inputs.columns import Header
from cpmon.inputs.tables import Rows
from cpmon.logs.files import Reader
from cpmon.pipeline.sample import MOST
from cpmon.replays.folder import Folder
from cpmon.replays.run import Run
from cpmon.replays.schedule import Delay
from cpmon.runtime import Runtime
from cpmon.state import archive

CHUNK = 2**22
"""The first chunk has about this many cells. A log that is no larger is seen whole, which may shorten its warm-up."""
_LATER, _GROUPED = 2**20, 16
"""Later chunks have so many, to stay in the processor's cache. With groups, all are so many times larger."""

Progress = Callable[[int, int], None]


class Replayer:
    """One pass over one log. The options are those of `cpmon.replay`.

    >>> replayer = Replayer(warmup=19, method="split")
    >>> frames = (pl.DataFrame({"prediction": 0, "label": [label]}) for label in [*range(1, 20), 18, 19])
    >>> pl.concat(replayer.rows(frames))["covered"].to_list(), replayer.summary()["coverage"]
    ([True, False], 0.5)
    """

    def __init__(
        self,
        folder: Folder | None = None,
        /,
        *,
        labels: Rows | None = None,
        calibration: Rows | None = None,
        warmup: int | None = None,
        label_delay: int | str | timedelta | None = None,
        format: str | None = None,
        reading: dict[str, Any] | None = None,
        keep_labels: bool = False,
        retire: Any = None,
        recalibrate: bool = False,
        **settings: Any,
    ) -> None:
        if warmup is not None and not (isinstance(warmup, int | np.integer) and warmup >= 0):
            raise InputError(f"warmup must be a whole number of rows, 0 or more, but it is {warmup!r}")
        if warmup and calibration is not None:
            raise InputError("give either a warm-up or calibration rows, not both")
        self._retire = [] if retire is None else retire if isinstance(retire, list | tuple) else [retire]
        self._recalibrate, self._notes = recalibrate, list[str]()
        if (self._retire or recalibrate) and not folder:
            raise InputError(
                "retire and recalibrate change a monitor that is kept; name its folder with --state"
            )
        saved = folder and folder.saved
        if saved and label_delay is None:
            label_delay = saved["label_delay"]
        delay = Delay.read(label_delay)
        # Should labels come too late for the warm-up rows, as many first labels calibrate instead.
        defaults: dict[str, Any] = {"max_age_days": None, "warmup": min(warmup, MOST) if warmup else None}
        self.runtime = resumed(saved, settings) if saved else Runtime(**defaults | settings)
        self._folder, self._format, self._reading = folder, format, reading
        self._usual, self._at_once = warmup is None and calibration is None, label_delay is None
        self._own_labels = labels is None
        self._readers: list[Reader] = []

        self._run = run = Run(
            self.runtime, 0 if calibration is not None else None if warmup is None else int(warmup), delay
        )
        run.keeps_labels = keep_labels
        if saved:
            run.restore(saved)
        reader = self._reader()
        if calibration is not None:
            run.calibrate(pl.concat(reader.predictions(calibration)))
        run.expect_labels(() if labels is None else reader.labels(labels))

    def rows(
        self, parts: Iterable[Rows | None], whole: bool = False, progress: Progress | None = None
    ) -> Iterator[pl.DataFrame]:
        """Yield the result rows of a log whose parts are rows or paths.

        Raises `OutOfOrder` if a chunk starts before the last one ended, unless the log is taken `whole`.
        """
        run, folder, done, total = self._run, self._folder, 0, 0

        def advance(rows: int) -> None:
            nonlocal done
            done += rows
            if progress:
                progress(done, total)

        frames = (frame for part in parts for frame in self._frames(part))
        for frame, last in chunks(frames, whole, self.runtime.config.by is not None):
            if not (len(frame) or (folder and folder.saved and frame.width)):
                raise InputError("the log has no rows")
            self._check(frame)
            total = done + len(frame) if last else 0
            rows = (
                run.resume(frame, folder, advance, self._before_save)
                if folder
                else run.push(frame, last, advance)
            )
            if last:
                self._finish()
            yield rows

    def columns(self, sample: pl.DataFrame) -> pl.DataFrame:
        """Return the empty result of a log like this, in place of a replay. Refuses a wrong shape."""
        frame = pl.concat(self._reader().predictions(sample))
        self._check(frame)
        if Header(frame.columns, self.runtime.config).all_outputs():
            self.runtime.read(frame)  # only its values show the classes
        return self._run.push(frame.clear(), True, lambda _: None)

    def summary(self) -> dict[str, Any]:
        """Return the summary, once all rows have been taken."""
        run = self._run
        assert run.header is not None
        summary, layout = run.runtime.summary(), run.runtime.started.layout
        summary["warmup"] = warmed = max(feeder.warmed for feeder in run.feeders.values())
        summary["unused_columns"] = unused = layout.unused(run.header)
        summary["best_case"] = layout.forecasts and self._at_once and not run.timed
        summary["warnings"] = [warning] if (warning := run.few_join()) else []
        notes = [*summary["notes"], *dict.fromkeys(note for each in self._readers for note in each.notes)]
        notes += self._notes
        if self._usual and warmed:
            each = " of each group, at the most," if layout.config.by else ""
            notes.append(
                f"The first {warmed:,} rows{each} calibrate; choose otherwise with --warmup or --calibration."
            )
        if summary["best_case"]:
            notes.append(
                "Labels were revealed at once, so the adaptive figures are a best case; "
                "give label_timestamp or --label-delay for the real ones."
            )
        if summary["waiting_labels"] and not warning:
            notes.append(f"{summary['waiting_labels']:,} labels match no prediction's id.")
        if unused:
            shown = ", ".join(unused[:20]) + ", ..." * (len(unused) > 20)
            notes.append(f"Left out: {shown}. Name features with --features.")
        return summary | {"notes": notes}

    def _before_save(self) -> None:
        """Apply the controls. The review gives incidents their ids, which the next run must find in the folder."""
        for version in self._retire:
            self.runtime.retire(version)
        if self._recalibrate:
            # Labels that wait for the next run's first row are known now, unless their delay is only simulated.
            for feeder in self._run.feeders.values() if self._at_once else ():
                feeder.finish()
            self._notes += self.runtime.recalibrate().notes()
        self.runtime.review()

    def _frames(self, part: Rows | None) -> Iterator[pl.DataFrame]:
        try:
            if part is None:
                raise EmptyLog("give a log; only a run that goes on from a --state folder can do without")
            yield from self._reader().predictions(part)
        except EmptyLog:
            if not (self._folder and self._folder.saved):
                raise
            # A later day of a daily job may bring labels only.
            yield pl.DataFrame(schema=dict.fromkeys(self.runtime.started.layout.schema.available, pl.String))

    def _reader(self) -> Reader:
        self._readers.append(Reader(self.runtime.config, self._format, self._reading))
        return self._readers[-1]

    def _check(self, frame: pl.DataFrame) -> None:
        renamed = ("timestamp", "label_timestamp", "label") * self._own_labels
        Header(frame.columns, self.runtime.config).check_renamed(
            "timestamp", "lower", "upper", "set", "model_version", *renamed
        )

    def _finish(self) -> None:
        self._run.finish()
        if not self._folder:
            self._run.check_warmup()
        for reader in self._readers:
            self.runtime.count_rejected(reader.rejected)


def resumed(saved: dict[str, Any], settings: dict[str, Any]) -> Runtime:
    """Return the monitor of a saved run, under settings that repeat its own or can change."""
    given = {key: value for key, value in settings.items() if value is not None}
    code = {key: option for key, option in given.get("options", {}).items() if callable(option)}
    if "options" in given:
        # They are compared as they were saved, where a tuple or an array has become a list.
        given["options"] = archive.storable_options(given["options"]) | code
    runtime = Runtime.resume(saved["monitor"], options=code, plugins=given.pop("plugins", ()))
    runtime.adjust(given)
    return runtime


def chunks(
    frames: Iterable[pl.DataFrame], whole: bool = False, grouped: bool = False
) -> Iterator[tuple[pl.DataFrame, bool]]:
    """Cut frames anew, wherever they were cut before. Yields each chunk with whether it is the last."""
    gathered, rows, cells = [], 0, CHUNK * _GROUPED if grouped else CHUNK
    for frame in frames:
        gathered.append(frame)
        rows += len(frame)
        while not whole and rows > (size := -(-cells // (frame.width + VALUES))):
            joined = pl.concat(gathered)
            yield joined[:size], False
            gathered, rows, cells = [joined[size:]], rows - size, cells if grouped else min(cells, _LATER)
    yield pl.concat(gathered) if gathered else pl.DataFrame(), True
