"""Turns a row's features and first output into one byte each, so that no value is ever far out."""

import numpy as np

from cpmon.plugin import Array, Block, Bools, Floats, kernel

NULL = 0
MIDDLE = 128
"""The code of an input's running mean. Numbers and categories take the codes 1 to 255."""

MEAN, SPREAD, CATEGORICAL, CATEGORIES = range(4)
"""The columns of a codebook, which has a row per input. The categories seen so far fill the rest of it."""

_SQUASH = 4.5
"""A value this many spreads from the mean lies halfway to the last code."""
_CLIP = 8.0
_HORIZON = 5000


def new_codebook(categorical: Bools, categories: int) -> Floats:
    codebook = np.full((len(categorical) + 1, CATEGORIES + categories), np.nan)
    codebook[:, CATEGORICAL] = [*categorical, False]
    codebook[:, SPREAD] = 0
    return codebook


def survey(codebook: Floats, block: Block) -> None:
    """Start each mean and spread from these rows, leaving out the tails."""
    for entry, column in zip(codebook, [*block.features.T, block.outputs[:, 0]], strict=True):
        values = np.sort(column[np.isfinite(column)]).astype(np.float64)
        if len(values):
            tail = len(values) // 10
            values = values.clip(values[tail], values[-1 - tail])
            entry[MEAN] = values[0] + (values - values[0]).mean()
            entry[SPREAD] = 1.1 * np.abs(values - entry[MEAN]).mean()


@kernel
def encode(codebook: Floats, features: Array, outputs: Floats, i: int, labels: int, codes: Array) -> None:
    """Write the codes of event i. At a label, `labels` counts it and the codebook learns; else pass 0."""
    rate = 1 / min(labels + 200, _HORIZON)
    places = codebook.shape[1] - CATEGORIES
    for j in range(len(codes)):
        value = features[i, j] if j < features.shape[1] else outputs[i, 0]
        if not np.isfinite(value):
            codes[j] = NULL
        elif codebook[j, CATEGORICAL]:
            # The first categories get a place each, and later ones share.
            place = int(value) % places
            for probe in range(places):
                known = codebook[j, CATEGORIES + probe]
                if labels and np.isnan(known):
                    codebook[j, CATEGORIES + probe] = known = value
                if known == value:
                    place = probe
                    break
            # Places alternate around the middle, so that a feature with few categories has small codes.
            place = places // 2 + (place // 2 if place % 2 == 0 else -1 - place // 2)
            codes[j] = 1 + int((place + 0.5) * 254 / places)
        else:
            if labels and np.isnan(codebook[j, MEAN]):
                codebook[j, MEAN] = value
            gap, spread = value - codebook[j, MEAN], codebook[j, SPREAD]
            if not 0 < abs(gap) < np.inf:
                codes[j] = MIDDLE
                continue
            codes[j] = int(MIDDLE + 0.5 + 127 * (gap / (abs(gap) + _SQUASH * spread)))
            if labels:
                spread = spread if spread > 0 else abs(gap)
                gap = min(max(gap, -_CLIP * spread), _CLIP * spread)
                codebook[j, MEAN] += rate * gap
                codebook[j, SPREAD] = spread + rate * (abs(gap) - spread)
