"""Simulated deployments, each healthy or failing from its middle on."""

import numpy as np
import polars as pl
from scipy.special import expit

START, MINUTE, HOUR, DAY = 1_700_006_400.0, 60, 3600, 86_400
Z90 = 1.6449


def deliveries(seed, failing=False, days=14, per_day=1500):
    """Orders come from 10:00 to 22:00, and a label arrives when its delivery does."""
    rng = np.random.default_rng(seed)
    rows = days * per_day
    time = np.sort(START + np.arange(rows) // per_day * DAY + rng.uniform(10, 22, rows) * HOUR)
    distance = rng.gamma(4, 1, rows)
    estimate = 20 + 4 * distance
    minutes = estimate * np.exp(0.3 * rng.normal(size=rows)) + 20 * failing * (np.arange(rows) >= rows // 2)
    times = {"timestamp": time, "label_timestamp": time + minutes * MINUTE}
    return pl.DataFrame({**times, "x_distance": distance, "prediction": estimate, "label": minutes})


def stores(seed, failing=False, days=200, count=2000, shared=0.5):
    """Every store's error has a part that the whole day shares."""
    rng = np.random.default_rng(seed)
    day, size = np.arange(days * count) // count, np.tile(rng.normal(size=count), days)
    error = shared * rng.normal(size=days)[day] + np.sqrt(1 - shared**2) * rng.normal(size=len(day))
    error += 1.4 * failing * (day >= days // 2)
    columns = {"timestamp": START + day * DAY, "x_size": size, "prediction": 10 + size}
    return pl.DataFrame({**columns, "label": 10 + size + error})


def fraud(seed, failing=False, rows=60_000):
    """About 0.5% of rows are fraud. In the failing form the score loses its meaning for honest rows."""
    rng = np.random.default_rng(seed)
    label = rng.random(rows) < 0.005
    signal = rng.normal(size=rows) + 2 * label
    signal += 0.9 * failing * (np.arange(rows) >= rows // 2) * ~label
    return pl.DataFrame({"p_fraud": expit(2 * signal - 7.3), "label": np.where(label, "fraud", "honest")})


def audited(seed, failing=False, rows=80_000, audit=0.04):
    """The tenth of rows with the highest predictions, and widest errors, is labelled, and a few of the rest."""
    rng = np.random.default_rng(seed)
    risk = rng.normal(size=rows)
    flagged = risk > 1.2816
    error = np.where(flagged, 4, 1) * rng.normal(size=rows) + 2 * failing * (np.arange(rows) >= rows // 2)
    chance = np.where(flagged, 1, audit)
    columns = {"x_risk": risk, "prediction": risk, "truth": risk + error, "label_probability": chance}
    return pl.DataFrame(columns).with_columns(
        label=pl.when(pl.Series(rng.random(rows) < chance)).then("truth")
    )


def canary(seed, failing=False, rows=20_000):
    """From row 5,000 on, 5% of requests go to a new version, which covers 0.60 in the failing form."""
    rng = np.random.default_rng(seed)
    new = (rng.random(rows) < 0.05) & (np.arange(rows) >= 5000)
    x = rng.normal(size=rows)
    label = x + np.where(new & failing, 1.95, 1) * rng.normal(size=rows)
    return pl.DataFrame(
        {"model_version": np.where(new, "v2", "v1"), "x_a": x, "prediction": x, "label": label}
    )


def horizons(seed, failing=False, days=600, count=5):
    """Each day, a forecast for each of a few stores and the next seven days. Errors grow with the horizon."""
    rng = np.random.default_rng(seed)
    day, store, horizon = (each.ravel() for each in np.mgrid[:days, :count, 1:8])
    error = (
        horizon * rng.normal(size=len(day)) * np.where(failing & (horizon == 3) & (day >= days // 2), 2.5, 1)
    )
    keys = {"store": store, "day": day, "horizon": horizon, "timestamp": START + day * DAY}
    return pl.DataFrame({**keys, "prediction": 50.0 + store, "label": 50 + store + error})


def demand(seed, days=90, count=3000):
    """Daily sales of many items, of which a few sell a hundred times as much as most. It has no failing form."""
    rng = np.random.default_rng(seed)
    day, item = (each.ravel() for each in np.mgrid[:days, :count])
    mean = np.exp(rng.normal(1.5, 1.3, count))[item] * np.where(day % 7 > 4, 1.25, 1)
    sold = rng.poisson(mean * rng.gamma(8, 1 / 8, len(day)) * np.exp(0.05 * rng.normal(size=days))[day])
    times = {"timestamp": START + day * DAY, "label_timestamp": START + (day + 1.5) * DAY}
    inputs = {"x_store": item % 30, "x_weekday": day % 7}
    prediction = mean * np.exp(0.1 * rng.normal(size=count))[item]
    return pl.DataFrame({**times, **inputs, "prediction": prediction, "label": sold.astype(float)})
