"""Traffic with features, in which a slice can be broken, or whose misses cluster although it is healthy."""

import numpy as np
import polars as pl

from days import Traffic

CITIES = np.array(["Oslo", "Rome", "Lima", "Kyiv", "Pune", "Graz", "Nice", "Bern"])
YOUNG_IN_OSLO = (pl.col("x_age") <= 40) & (pl.col("x_city") == "Oslo")
CLUSTERS = ("runs", "city days", "series", "bursts")


def with_features(log, seed=0):
    rng, n = np.random.default_rng([seed, 7]), len(log)
    return log.with_columns(
        x_age=rng.integers(18, 80, n),
        x_city=rng.choice(CITIES, n),
        x_load=rng.lognormal(size=n),
        x_noise=rng.normal(size=n),
    )


def traffic(days=40, seed=0, rows=400, **options):
    return with_features(Traffic(rows, **options).log(days, seed), seed)


def broken(log, where, start=25, end=np.inf, shift=2.5):
    return log.with_columns(
        pl.col("label") + shift * (where & pl.col("day").is_between(start, end, closed="left"))
    )


def rows_in(log, where):
    inside = pl.lit(True)
    for each in where:
        column = pl.col(each["column"])
        inside &= column.cast(str).fill_null("null").is_in(each["values"]) if "values" in each else True
        inside &= column > each["above"] if "above" in each else True
        inside &= column <= each["up_to"] if "up_to" in each else True
    return log.select(inside.fill_null(False)).to_series().to_numpy()


def overlap(log, where, truth):
    found, true = rows_in(log, where), log.select(truth.fill_null(False)).to_series().to_numpy()
    return (found & true).sum() / (found | true).sum()


def dependent(kind, seed):
    """Healthy traffic whose misses cluster where a search would find them."""
    rng = np.random.default_rng([seed, 3])
    if kind == "runs":
        log = traffic(400, seed, rows=24, serial=0.9)
        return log.with_columns(x_hour=pl.col("id") % 24, x_weather=np.cumsum(rng.normal(size=len(log))))
    if kind == "city days":
        log = traffic(60, seed, rows=1500, batch=True)
        shocks = rng.normal(size=(60, 8))[log["day"], log["x_city"].replace_strict(CITIES, range(8))]
        return log.with_columns(label=pl.col("label") * 0.85**0.5 + 0.15**0.5 * shocks)
    if kind == "series":
        log, errors = traffic(150, seed, rows=100, batch=True), rng.normal(size=(150, 100))
        for day in range(1, 150):
            errors[day] = 0.9 * errors[day - 1] + 0.19**0.5 * errors[day]
        item = pl.col("id") % 100
        return log.with_columns(label=errors.ravel(), x_item="item " + item.cast(str), x_price=item**2)
    log = traffic(6, seed, rows=8000)
    burst = (pl.col("id") % 9000 < 120) & (pl.col("id") % 4 == 0)
    return broken(log.with_columns(x_load=pl.when(burst).then(50).otherwise("x_load")), burst, 0)
