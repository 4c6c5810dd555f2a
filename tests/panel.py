"""A demand panel on one pooled calibration: nightly batches, weekly versions, and badly covered top sellers."""

import numpy as np
import polars as pl

import cpmon

DAY, START = 86400, 1_700_006_400
ONSET, CALIBRATED_ON = 23, 7


class Panel:
    """From the night `ONSET` on, demand is three times the forecast in the store `broken`, of middling size."""

    def __init__(self, seed, series=3000, stores=20):
        self._rng = rng = np.random.default_rng(seed)
        self.store = np.arange(series) * stores // series
        sizes = rng.lognormal(0, 0.6, stores)
        self.broken = f"s{np.argsort(sizes)[stores // 2]}"
        self._level = 10 * sizes[self.store] * rng.lognormal(0, 0.8, series)
        self._noise = rng.normal(size=series)

    def night(self, night):
        rng, count = self._rng, len(self._level)
        self._noise = 0.5 * self._noise + 0.75**0.5 * rng.normal(size=count)
        shocks = 0.25 * self._noise + 0.08 * rng.normal(size=count)[self.store] + 0.03 * rng.normal()
        frame = pl.DataFrame({"number": self.store, "prediction": self._level, "shock": np.exp(shocks)})
        store, series = "s" + pl.col("number").cast(str), pl.int_range(count).cast(str)
        factor = 1 + 2 * (store == self.broken) * (night >= ONSET)
        return frame.select(
            "prediction",
            id=f"{night}-" + series,
            store=store,
            series=store + "/" + series,
            timestamp=pl.lit(START + night * DAY),
            label=pl.col("prediction") * pl.col("shock") * factor,
        )

    def monitor(self, nights, **settings):
        """Return a monitor that has had the labels of so many nights."""
        monitor = cpmon.Monitor("demand", **{"method": "split"} | settings)
        past = pl.concat(self.night(night) for night in range(-CALIBRATED_ON, 0))
        monitor.calibrate(
            past.with_columns(pl.lit(None, str).alias(by)) if (by := settings.get("by")) else past
        )
        for night in range(nights):
            self.run(monitor, night)
        return monitor

    def run(self, monitor, night):
        rows = self.night(night).with_columns(model_version=pl.lit(f"week{night // 7}"))
        monitor.record(rows.drop("label"))
        monitor.observe(rows.select("id", "label"))
