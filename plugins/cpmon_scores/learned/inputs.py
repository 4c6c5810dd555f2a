"""Turns a row's features and first output into one byte each, so that no value is ever far out."""

import numpy as np

from cpmon.plugin import Array, Block, Bools, Floats, scan
from cpmon_scores.learned.rough import clip, scattered

NULL = 0
MIDDLE = 128
"""The code of an input's running mean. Numbers and categories take the codes 1 to 255."""

MEAN, SPREAD, CATEGORICAL, CATEGORIES = range(4)
"""The rows of a codebook, which has a column per input. The categories seen so far fill the rest of it."""

_SQUASH = 4.5
"""A value this many spreads from the mean lies halfway to the last code."""
_CLIP = 8.0
_HORIZON, _EVERY = 5000, 5
"""Means follow this many labels, and past that many they learn from one in a few."""


def new_codebook(categorical: Bools, categories: int) -> Floats:
    codebook = np.full((CATEGORIES + categories, len(categorical) + 1), np.nan)
    codebook[CATEGORICAL] = [*categorical, False]
    codebook[SPREAD] = 0
    return codebook


def survey(codebook: Floats, block: Block) -> None:
    """Start each mean and spread from these rows, leaving out the tails."""
    columns = np.vstack([block.features.T, block.outputs[:, 0]])
    columns = np.sort(np.where(np.isfinite(columns), columns, np.nan))
    for entry, column in zip(codebook.T, columns, strict=True):
        values = column[: column.searchsorted(np.nan)]
        if len(values):
            tail = len(values) // 10
            values = values.clip(values[tail], values[-1 - tail])
            entry[MEAN] = values[0] + (values - values[0]).mean()
            entry[SPREAD] = 1.1 * np.abs(values - entry[MEAN]).mean()


@scan
def encode(codebook: Floats, features: Array, output: float, codes: Array) -> None:
    """Write the codes of a row."""
    for j in range(len(features)):
        codes[j] = _number_code(features[j] - codebook[MEAN, j], codebook[SPREAD, j])
    codes[-1] = _number_code(output - codebook[MEAN, -1], codebook[SPREAD, -1])
    places = len(codebook) - CATEGORIES
    for j in range(len(features)):
        if codebook[CATEGORICAL, j] and np.isfinite(features[j]):
            place = _place(codebook, j, features[j])
            # Places alternate around the middle, so that a feature with few categories has small codes.
            place = places // 2 + (place // 2 if place % 2 == 0 else -1 - place // 2)
            codes[j] = 1 + int((place + 0.5) * 254 / places)


@scan
def learn(codebook: Floats, features: Array, output: float, labels: int, speed: float) -> None:
    """Let a labelled row move the means and spreads, and claim places for its categories."""
    every = _EVERY if labels > _HORIZON else 1
    if scattered(labels) * every >= 1:
        return
    rate = speed * every / min(labels + 200, _HORIZON)
    for j in range(len(features) + 1):
        value = features[j] if j < len(features) else output
        if not np.isfinite(value):
            continue
        gap = value - codebook[MEAN, j]
        if codebook[CATEGORICAL, j]:
            place = CATEGORIES + _place(codebook, j, value)
            codebook[place, j] = value if np.isnan(codebook[place, j]) else codebook[place, j]
        elif np.isnan(codebook[MEAN, j]):
            codebook[MEAN, j] = value
        elif 0 < abs(gap) < np.inf:
            spread = codebook[SPREAD, j] if codebook[SPREAD, j] > 0 else abs(gap)
            gap = clip(gap, _CLIP * spread)
            codebook[MEAN, j] += rate * gap
            codebook[SPREAD, j] = spread + rate * (abs(gap) - spread)


@scan
def _number_code(gap: float, spread: float) -> int:
    code = MIDDLE + 0.5 + 127 * (gap / (abs(gap) + _SQUASH * spread + 1e-300))
    return np.int32(code if code > 0 else NULL)  # type: ignore[return-value]


@scan
def _place(codebook: Floats, j: int, category: float) -> int:
    """Return a category's place, or the first that is free. Once none is, categories share."""
    places = len(codebook) - CATEGORIES
    for place in range(places):
        known = codebook[CATEGORIES + place, j]
        if known == category or np.isnan(known):
            return place
    return int(category) % places
