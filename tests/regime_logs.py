"""Logs whose regime changes at a known row. Run it to print how well the detector names each kind."""

import numpy as np
import polars as pl

import cpmon

WARMUP, CHANGE, ROWS = 1000, 3000, 5000
REGIME_OF = {
    "no change": "stationary",
    "a trifle": "stationary",
    "two inputs move": "covariate_shift",
    "all inputs move a little": "covariate_shift",
    "two inputs spread out": "covariate_shift",
    "a hard category grows": "covariate_shift",
    "an input turns null": "covariate_shift",
    "noise doubles": "drift",
    "labels lean": "drift",
    "noise creeps up": "drift",
    "inputs move and noise doubles": "drift",
    "3% are attacked": "adversarial",
    "8% are attacked, one way": "adversarial",
    "15% are attacked": "adversarial",
}


def make(kind, task="regression", seed=0, rows=ROWS, change=CHANGE, end=None):
    """Return a log that is of this kind from `change` to `end`. The seed also picks its shape."""
    rng, row = np.random.default_rng(seed), np.arange(rows)
    after = (row >= change) & (row < (end or rows))
    width, correlation = (4, 10, 20)[seed % 3], (0.0, 0.5)[seed // 3 % 2]

    x = rng.normal(size=(rows, width))
    x[after, :2] *= 1.8 if "spread" in kind else 1
    x = x @ np.linalg.cholesky(correlation ** abs(np.subtract.outer(range(width), range(width)))).T
    x[after, :2] += 0.8 if kind.startswith(("two inputs move", "inputs move")) else 0
    x[after] += {"a trifle": 0.08, "all inputs move a little": 0.4}.get(kind, 0)
    group = rng.choice(4, rows, p=[0.5, 0.3, 0.15, 0.05])
    if "category" in kind:
        group[after] = rng.choice(4, after.sum(), p=[0.2, 0.2, 0.3, 0.3])

    growth = (
        1.0 if "doubles" in kind else 0.03 if "trifle" in kind else ("creeps" in kind) * (row - change) / 1e3
    )
    hardness = np.exp(0.35 * x[:, 0] + 0.2 * x[:, 1]) * np.array([1, 1, 1.4, 2.2])[group]
    lean = after * {"labels lean": 1.0, "a trifle": 0.05}.get(kind, 0)
    attacked = after & (rng.random(rows) < (int(kind.split("%")[0]) / 100 if "%" in kind else 0))
    if task == "regression":
        noise = rng.standard_t(4, rows) / 1.2 if seed % 2 else rng.normal(size=rows)
        push = rng.uniform(12, 25, rows) * (1 if "one way" in kind else rng.choice([-1, 1], rows))
        label = x[:, 2] - x[:, 3] + 0.15 * x[:, 1] ** 2 + hardness * (1 + after * growth) * noise + lean
        outputs = {"prediction": x[:, 2] - x[:, 3] + attacked * push, "label": label}
    else:
        logits = 2 * x[:, 1:4] @ rng.normal(size=(3, (3, 8, 2, 4)[seed % 4]))
        truth = logits / (hardness * (1 + after * growth) ** 2)[:, None] + rng.gumbel(size=logits.shape)
        truth[:, 0] += 4 * lean
        label = truth.argmax(axis=1)
        logits[attacked, label[attacked]] -= 25
        chances = np.exp(logits) / np.exp(logits).sum(axis=1, keepdims=True)
        outputs = {f"p_{k}": column for k, column in enumerate(chances.T)} | {"label": label.astype(str)}

    x[:, 1] = np.exp(x[:, 1])
    x[rng.random(rows) < np.where(after & ("null" in kind), 0.25, 0.02), 3] = np.nan
    features = {f"x_{j}": column for j, column in enumerate(x.T)} | {"x_group": np.array(list("abcd"))[group]}
    return pl.DataFrame({"id": row, **features, **outputs}).fill_nan(None)


def detect(log, warmup=WARMUP, **settings):
    return cpmon.replay(log, warmup=warmup, **{"method": "split", "detect": True} | settings)


def judge(result, start=CHANGE - WARMUP):
    """Return the commonest regime that was named after the change, the delay, and whether one came early."""
    regime = result.rows["regime"].cast(pl.String)
    moved = (regime != "stationary").arg_true()
    later = moved.filter(moved >= start)
    if len(later) <= 0.02 * (len(regime) - start):
        return "stationary", len(regime) - start, len(later) < len(moved)
    return regime.gather(later).mode().min(), later[0] - start, len(later) < len(moved)


def unlabelled_from(log, row):
    return log.with_columns(label=pl.when(pl.int_range(len(log)) < row).then("label"))


def covered(result, labels):
    """Return whether each of the last sets holds its label, which the monitor may never have seen."""
    rows = result.rows.tail(len(labels)).with_columns(label=labels)
    label = pl.col("label")
    holds = (
        pl.col("set").list.contains(label) if "set" in rows.columns else label.is_between("lower", "upper")
    )
    return rows.select(holds).to_series().to_numpy()


def false_changes(task, seeds=range(100), rows=21_000):
    """Return how often 100,000 unchanged rows leave `stationary`."""
    found = (detect(make("no change", task, seed, rows)).summary["regime_changes"] for seed in seeds)
    count = sum(change["regime"] != "stationary" for changes in found for change in changes)
    return count * 1e5 / len(seeds) / (rows - WARMUP)


if __name__ == "__main__":
    print("False changes per 100,000 rows:", false_changes("regression"), false_changes("classification"))
    for kind, truth in REGIME_OF.items():
        cells = []
        for task in ("regression", "classification"):
            named, delays, early = zip(
                *(judge(detect(make(kind, task, seed))) for seed in range(60)), strict=True
            )
            cells += [f"{named.count(truth) / 60:.0%}", f"{np.median(delays):.0f}", f"{np.mean(early):.0%}"]
        print("", kind, f"`{truth}`", *cells, "", sep=" | ")
