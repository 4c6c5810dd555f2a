"""Sorts numbers, categories and nulls into 16 bins a column, cut at the ranks of a reference sample.

Whatever is computed from bins is blind to units and to how far out a value lies.
A column's edges are 16 floats, padded with infinity. For a category they are its commonest codes, and the
last entry counts them; all other codes share the remaining bins.
"""

from functools import lru_cache

import numpy as np
from scipy.special import ndtr, ndtri

from cpmon.plugin import Array, Bools, Floats, Setup, inline, kernel, read_only

BINS = 16
NULL = BINS - 1
EVEN = ndtr(np.array([-2.8, -2.3, -1.85, -1.4, -1.0, -0.6, -0.2, 0.2, 0.6, 1.0, 1.4, 1.85, 2.3, 2.8]))
"""The ranks to cut at. They are evenly spaced for a normal variable, which keeps detail in the tails."""
MOST_ROWS = 8192
SMOOTH = 3


def inputs_of(setup: Setup) -> tuple[tuple[str, ...], Bools]:
    """Return the names of the columns of `inputs`, and which of them are categories."""
    return (setup.features, setup.categorical) if setup.features else outputs_of(setup)


def outputs_of(setup: Setup) -> tuple[tuple[str, ...], Bools]:
    """As `inputs_of`, for the columns that stand for the model's output."""
    if setup.classify:
        return ("the top probability", "the top class"), np.array([False, True])
    return ("the prediction",), np.array([False])


def inputs(features: Array, outputs: Floats) -> Array:
    """Return the features, or the model's output where there are none."""
    if features.shape[1]:
        return features
    if outputs.shape[1] > 1:
        outputs = np.column_stack([outputs.max(axis=1), outputs.argmax(axis=1)])
    return read_only(outputs.clip(-1e38, 1e38).astype(np.float32))


def sample(rows: int) -> Array:
    """Return the indices of a reference: all rows, or runs of consecutive ones spread over them."""
    if rows <= MOST_ROWS:
        return np.arange(rows)
    run = MOST_ROWS // 16
    return (np.linspace(0, rows - run, 16).astype(np.int64)[:, None] + np.arange(run)).ravel()


def number_edges(values: Array, ranks: Floats = EVEN) -> Floats:
    """Cut as near to each rank as ties allow. A constant gets a bin of its own, between two empty ones."""
    edges, ordered = np.full(BINS, np.inf), np.sort(values[~np.isnan(values)]).astype(np.float64)
    if len(ordered):
        wanted = ranks * len(ordered)
        at = ordered[wanted.astype(np.int64)]
        below, through = np.searchsorted(ordered, at, "left"), np.searchsorted(ordered, at, "right")
        cuts = np.unique(np.where(wanted - below < through - wanted, np.nextafter(at, -np.inf), at))
        edges[: len(cuts)] = cuts
    return edges


def category_edges(codes: Array) -> Floats:
    """Give up to ten common categories a bin each, the commonest first."""
    levels, count = np.unique(codes[~np.isnan(codes)], return_counts=True)
    common = np.argsort(-count, kind="stable")[:10]
    common = common[count[common] >= max(0.02 * len(codes), 3)]
    edges = np.full(BINS, np.inf)
    edges[: len(common)], edges[NULL] = levels[common], len(common)
    return edges


def edges_of(columns: Array, categorical: Bools) -> Floats:
    """Return the edges of each column, with shape (columns, BINS)."""
    pairs = zip(columns.T, categorical, strict=True)
    return np.reshape([category_edges(x) if coded else number_edges(x) for x, coded in pairs], (-1, BINS))


@inline
def bin_of(edges: Floats, column: int, value: float) -> int:
    if np.isnan(value):
        return NULL
    found = 0
    if edges[column, NULL] == np.inf:
        for k in range(BINS):
            found += value > edges[column, k]
        return found
    common = int(edges[column, NULL])
    while found < common and edges[column, found] != value:
        found += 1
    return found if found < common else common + int(value) % (NULL - common)


@kernel
def binned(edges: Floats, columns: Array) -> Array:
    """Return the bin of each value."""
    bins = np.empty(columns.shape, np.uint8)
    for i in range(len(columns)):
        for j in range(columns.shape[1]):
            bins[i, j] = bin_of(edges, j, columns[i, j])
    return bins


def totals(bins: Array, weights: Floats | None = None) -> Floats:
    """Return the weight in each bin of each column. Without weights, rows count 1."""
    return np.reshape([np.bincount(each, weights, BINS) for each in bins.T], (-1, BINS)).astype(np.float64)


def shares(edges: Floats, counts: Floats) -> Floats:
    """Return each bin's estimated probability: every bin that a value can reach gets one more row."""
    reached = np.where(edges[:, NULL] < np.inf, BINS, (edges < np.inf).sum(axis=1) + 1)
    padded = counts + ((np.arange(BINS) < reached[:, None]) | (np.arange(BINS) == NULL))
    return np.asarray(padded / padded.sum(axis=1, keepdims=True))


def normal_scores(share: Floats) -> Floats:
    """Return the mean that each bin would have if its column were standard normal. A null scores 0."""
    part = share[:, :NULL] / share[:, :NULL].sum(axis=1, keepdims=True)
    density = np.exp(-(ndtri(np.minimum(part.cumsum(axis=1), 1)) ** 2) / 2) / np.sqrt(2 * np.pi)
    means = -np.diff(density, prepend=0.0) / np.where(part > 0, part, np.inf)
    return np.pad(means, ((0, 0), (0, 1)))


def terms(normal: Floats) -> Floats:
    """Return what an additive model may use of each column, with shape (columns, SMOOTH + BINS, BINS).

    These are a slope, a slope that levels off, a bend, and each single bin.
    """
    single = np.broadcast_to(np.eye(BINS), (len(normal), BINS, BINS))
    return np.concatenate([np.stack([normal, ndtr(normal), normal**2], axis=1), single], axis=1)


@lru_cache(maxsize=16)
def hurdles(columns: int) -> Floats:
    """Return the squared t statistic that each of `terms` must reach to stand out from so many columns."""
    return np.asarray(2 * np.log(max(columns, 1)) + 4 + np.r_[0.0, 0.0, 2.0, np.full(BINS, 5.0)])
