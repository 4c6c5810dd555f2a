"""Which classes share a threshold, for want of labels of their own.

It follows clustered conformal prediction: some rows say which classes have like scores, and only the others
calibrate each cluster. The paper runs k-means on quantiles of the scores. A few labels a class cannot give
those, so here the classes are put in order of their scores' mean rank, and cut into runs.

Reference: Ding, Angelopoulos, Bates, Jordan and Tibshirani (2023), Class-Conditional Conformal Prediction with
Many Classes.
"""

import math

import numpy as np

from cpmon.engine.jit import Bools, Floats, Ints

ALONE = -1
"""The cluster of a class that is in none."""
MOST_CLUSTERS = 4
_SORTING_SHARE = 1 / 3
_STEADY = 10
"""A threshold is steady once so many scores are expected above it."""


def enough_labels(classes: int, alpha: float) -> int:
    """Return how many labels give a class a threshold of its own.

    One that rests on few scores is often far too high, which puts its class into most sets. The more classes
    there are, the more of them that befalls, so the more scores must lie above it: from 2 up to `_STEADY`.

    >>> enough_labels(3, 0.1), enough_labels(150, 0.05)
    (19, 199)
    """
    return math.ceil(min(max(math.isqrt(classes), 2), _STEADY) / alpha - 1e-9) - 1


def cluster(label: Floats, score: Floats, shares: Bools, alpha: float, seed: int) -> tuple[Ints, Bools]:
    """Return the cluster of each class, easiest first, and which rows were spent on sorting the classes.

    Only the classes marked in `shares` get one, and only if there are several.
    """
    clusters, spent = np.full(len(shares), ALONE), np.zeros(len(label), np.bool_)
    members = np.flatnonzero(shares)
    if len(members) < 2:
        return clusters, spent
    rows = np.isin(label, members)
    count = min(int(rows.sum() * (1 - _SORTING_SHARE) * alpha / _STEADY), MOST_CLUSTERS, len(members) // 2)
    if count < 2 or rows.sum() * _SORTING_SHARE < len(members):
        clusters[members] = 0
        return clusters, spent

    spent = rows & (np.random.default_rng(seed).random(len(label)) < _SORTING_SHARE)
    classes, scores = label[spent].astype(np.int64), score[spent]
    # High scores decide on a threshold, so ranks are squared. One more row, an average one, steadies each mean.
    height = (np.searchsorted(np.sort(scores), scores) / len(scores)) ** 2
    weight = np.bincount(classes, minlength=len(shares)) + 1
    hardness = (np.bincount(classes, height, len(shares)) + height.mean()) / weight
    order = members[np.argsort(hardness[members], kind="stable")]
    middle = (np.cumsum(weight[order]) - weight[order] / 2) / weight[order].sum()
    clusters[order] = np.unique((middle * count).astype(np.int64), return_inverse=True)[1]
    return clusters, spent
