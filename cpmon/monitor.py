"""The monitor: rows in, sets out, and a verdict on coverage."""

from collections.abc import Iterable, Mapping
from typing import Any

import polars as pl

from cpmon.config import Config
from cpmon.inputs.tables import Rows
from cpmon.pipeline.calibrator import Recalibration
from cpmon.pipeline.results import Prediction, Receipt
from cpmon.plugin.kinds import Plugin
from cpmon.runtime import Runtime
from cpmon.state import archive


class Monitor:
    """Issues conformal sets for one model, joins its labels by id, and says whether coverage holds.

    Rows are a Polars or pandas frame, a dict of arrays or a list of dicts. A call of the wrong shape raises
    `InputError`. A call that raises or is interrupted changes nothing; a bad row is set aside and counted. Threads may
    share a monitor.

    >>> monitor = Monitor(name="eta", alpha=0.1, method="aci")
    >>> monitor.calibrate({"prediction": [0] * 19, "label": range(1, 20)})
    Receipt(accepted=19, rejected=0, reasons={})
    >>> monitor.predict_one({"id": "a", "prediction": 30}).upper
    48.0
    >>> monitor.observe_one("a", 41.5)
    >>> monitor.status()["coverage"]
    1.0
    """

    def __init__(self, name: str = "model", *, plugins: Iterable[type[Plugin]] = (), **settings: Any) -> None:
        """`settings` are the fields of `Config`. `plugins` are classes to know beside the installed ones."""
        self._runtime = Runtime(plugins, name=name, **settings)

    @property
    def name(self) -> str:
        return self.config.name

    @property
    def config(self) -> Config:
        """The settings in force."""
        return self._runtime.config

    def calibrate(self, rows: Rows, piece: tuple[int, int] | None = None) -> Receipt:
        """Calibrate on labelled rows that the model was not trained on, oldest first.

        Calls add up until the next prediction. After that, a call starts a new calibration, as after a retrain:
        labels of earlier predictions still count, but teach it nothing. Rows too few for a finite set never replace
        a calibration that works.

        To send one calibration in several calls while predictions go on, number them: `piece=(1, 3)` to `(3, 3)`.
        It takes effect with the last.
        """
        return self._runtime.calibrate(rows, piece)

    def recalibrate(self, last: int | None = None) -> Recalibration:
        """Calibrate each group and version that serves on its latest labelled rows: about 1,000, or the `last` few.

        One that has too few keeps its calibration, with a `CalibrationWarning`.
        """
        return self._runtime.recalibrate(last)

    def retire(self, version: Any) -> None:
        """End a model version, so that it leaves the verdict. It comes back if it predicts again.

        None stands for the rows that name no version.
        """
        self._runtime.retire(version)

    def predict(self, rows: Rows) -> pl.DataFrame:
        """Return each row's set, with null results for a bad row. A row that has a label is labelled next."""
        return self._runtime.predict(rows)

    def record(self, rows: Rows) -> Receipt:
        """Take in predictions that were served without this monitor's sets, such as those of a log."""
        return self._runtime.record(rows)

    def observe(self, labels: Rows) -> Receipt:
        """Take in labels, as rows of id and label, in any order and at any delay. A null label is passed over."""
        return self._runtime.observe(labels)

    def predict_one(self, row: Mapping[str, Any]) -> Prediction:
        """As `predict`, for one row, with the result columns as attributes."""
        return self._runtime.predict_one(row)

    def observe_one(self, id: Any, label: Any) -> None:
        """As `observe`, for one label. An id of several columns is a tuple."""
        self._runtime.observe_one(id, label)

    def status(self) -> dict[str, Any]:
        """Return the summary, as a dict of JSON values."""
        return self._runtime.summary()

    def adjust(self, **settings: Any) -> None:
        """Change settings that nothing learned depends on, such as `max_pending`. Others may only be repeated."""
        self._runtime.adjust(settings)

    def save(self, path: archive.Place) -> None:
        """Write all state to a file, as arrays and JSON."""
        self._runtime.save(path)

    @classmethod
    def load(
        cls,
        path: archive.Place,
        *,
        options: Mapping[str, Any] | None = None,
        plugins: Iterable[type[Plugin]] = (),
    ) -> "Monitor":
        """Resume a saved monitor. Code is never saved: pass again the `options` that are functions, and `plugins`."""
        return monitor_of(Runtime.resume(archive.read(path), options or {}, plugins), cls)


def runtime_of(monitor: Monitor) -> Runtime:
    return monitor._runtime


def monitor_of(runtime: Runtime, kind: type[Monitor] = Monitor) -> Monitor:
    """Return the public face of a runtime."""
    monitor = kind.__new__(kind)
    monitor._runtime = runtime
    return monitor
