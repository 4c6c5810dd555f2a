"""A simulated delivery-time model that meets each regime in turn."""

from typing import NamedTuple

import numpy as np
import polars as pl

WARMUP, DELAY = 2000, 20


class Phase(NamedTuple):
    rows: int
    regime: str
    what: str


PHASES = (
    Phase(3000, "stationary", "business as usual"),
    Phase(3000, "covariate_shift", "longer trips, on which the model is less sure"),
    Phase(3000, "stationary", "back to normal"),
    Phase(3000, "adversarial", "6% of requests are forged, and get absurd estimates"),
    Phase(3000, "stationary", "back to normal"),
    Phase(3000, "drift", "road works slow every trip, and no feature shows it"),
)
"""What happens after the warm-up."""


def deliveries(seed: int = 0) -> pl.DataFrame:
    """Return the log of `WARMUP` ordinary rows and then the `PHASES`, in minutes."""
    random = np.random.default_rng(seed)
    regime = np.repeat(
        ["stationary", *(phase.regime for phase in PHASES)], [WARMUP, *(phase.rows for phase in PHASES)]
    )
    rows = len(regime)

    distance = np.exp(random.normal(1.2 + 0.45 * (regime == "covariate_shift"), 0.5))
    items = random.poisson(2, rows) + 1
    rain = random.random(rows) < 0.2
    estimate = 12 + 3 * distance + items + 4 * rain
    minutes = estimate + (1 + 0.5 * distance) * random.normal(size=rows) + 6 * (regime == "drift")
    forged = (regime == "adversarial") & (random.random(rows) < 0.06)
    return pl.DataFrame(
        {
            "timestamp": np.datetime64("2025-03-01", "ms") + np.arange(rows) * np.timedelta64(2, "m"),
            "x_distance_km": distance,
            "x_items": items,
            "x_weather": np.where(rain, "rain", "dry"),
            "prediction": estimate + forged * random.uniform(40, 80, rows),
            "label": minutes,
        }
    )
