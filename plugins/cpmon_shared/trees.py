"""Boosted regression trees, which tell from a row's inputs how likely its set is to miss.

They cut each input at its ranks, so units play no part, and a value beyond the known range counts as the outermost.
A tree is a row of nodes in which node k has the children 2k and 2k + 1. Node 1 is the root.
"""

import numpy as np

from cpmon.plugin import Array, Floats, Stateful, kernel, scan, uniform

TREES, DEPTH, CELLS = 16, 5, 32
LEAVES = 2**DEPTH
_RATE = 0.7
_FEWEST = 6
"""The fewest rows of a leaf. As many are added to its count, so that a small one says little."""
_SEARCHED = 4096
"""A tree's cuts are chosen on at most so many rows. Its leaves are fitted on all."""
_TRIED = 8
"""Each level of a tree may cut about this many of the inputs, or a quarter of them if that is more."""
_RANKED = 512
_COMPARED = 4
"""How many trees judge whether rows lie where there were few to learn from."""
_PERIODS = 16


class Trees(Stateful):
    state = ("columns", "cuts", "values", "counts", "sources", "runs")

    def __init__(self) -> None:
        self.columns, self.cuts = np.zeros((0, LEAVES), np.uint16), np.zeros((0, LEAVES), np.float32)
        """A row goes to a node's second child if its value in the column is above the cut. Null never is."""
        self.values, self.counts = np.zeros((0, LEAVES)), np.zeros((0, LEAVES))
        """What each leaf adds, and how many rows it was fitted on."""
        self.sources = np.zeros((0, LEAVES, _PERIODS), np.float32)
        """For the first trees: how much of a leaf's value comes from each period of the fitted rows."""
        self.runs = 0.0
        """From 0 to 1: how clearly the target's mean differs between those periods."""

    def fit(self, inputs: Array, target: Floats, hurdles: Floats | float = 0.0) -> None:
        """A cut must gain its column's hurdle, times the target's variance. The best cut of noise gains about 8."""
        ranked = inputs[:: -(-len(inputs) // _RANKED)].T
        ranked = np.sort(np.where(np.isnan(ranked), -np.inf, ranked))
        # The first edge sets the nulls apart, and the last is above all values.
        edges = np.ascontiguousarray(ranked[:, np.arange(CELLS) * ranked.shape[1] // (CELLS - 1) - 1])
        edges[:, 0], edges[:, -1] = -np.inf, np.inf
        fitted = _boost(edges, inputs, target - target.mean(), np.ones(len(edges)) * hurdles * target.var())
        self.columns, self.cuts, self.values, self.counts, self.sources = fitted
        rows = len(target) // _PERIODS
        between = target[: rows * _PERIODS].reshape(_PERIODS, rows).sum(axis=1).var(ddof=1) / max(rows, 1)
        self.runs = float(1 - 2 * target.var() / between) if between > 2 * target.var() else 0.0

    def predict(self, inputs: Array) -> Floats:
        """Return how far each row's target is expected to lie above the mean of the fitted ones."""
        return _predict(self.columns, self.cuts, self.values, inputs)

    def doubts(self, inputs: Array) -> tuple[float, float]:
        """Return two measures of how little the mean prediction for these rows rests on.

        The first is its variance if each fitted target had a variance of 1. The second is 0 if all periods of the
        fitted rows speak for it alike, and 1 if it comes from a single one. It counts as far as the target has `runs`.
        """
        strange, local = _doubts(self.columns[:_COMPARED], self.cuts, self.counts, self.sources, inputs)
        return strange, local * self.runs


@scan
def _leaf(columns: Array, cuts: Array, tree: int, inputs: Array, i: int) -> int:
    node = np.uint64(1)
    for _ in range(DEPTH):
        node += node + np.uint64(inputs[i, columns[tree, node]] > cuts[tree, node])
    return int(node - np.uint64(LEAVES))


@kernel
def _predict(columns: Array, cuts: Array, values: Floats, inputs: Array) -> Floats:
    total = np.zeros(len(inputs))
    for tree in range(len(columns)):
        for i in range(len(inputs)):
            total[i] += values[tree, _leaf(columns, cuts, tree, inputs, i)]
    return total


@kernel
def _doubts(
    columns: Array, cuts: Array, counts: Floats, sources: Array, inputs: Array
) -> tuple[float, float]:
    total, parts = 0.0, np.zeros(_PERIODS)
    for tree in range(len(columns)):
        shares, fitted = np.zeros(LEAVES), counts[tree].sum()
        for i in range(len(inputs)):
            shares[_leaf(columns, cuts, tree, inputs, i)] += 1 / len(inputs)
        for leaf in range(LEAVES):
            more = shares[leaf] - counts[tree, leaf] / fitted
            total += more**2 / (counts[tree, leaf] + 1)
            for period in range(_PERIODS):
                parts[period] += more * sources[tree, leaf, period]
    scatter = parts.var() * _PERIODS**2 / (_PERIODS - 1)
    return total / max(len(columns), 1), min(scatter / (parts.sum() ** 2 + 1e-12), 1.0)


@kernel
def _cells(edges: Array, inputs: Array) -> Array:
    """Return how many of its column's edges each value is above, with a row for each column."""
    cells = np.empty((len(edges), len(inputs)), np.uint8)
    for j in range(len(edges)):
        for i in range(len(inputs)):
            above = 0
            for k in range(CELLS):
                above += inputs[i, j] > edges[j, k]
            cells[j, i] = above
    return cells


@scan
def _best_cut(sums: Floats) -> tuple[float, int]:
    """Given the sum and the count of the targets in each cell, return the best cut's gain and last cell."""
    total = count = low = low_count = most = 0.0
    for k in range(CELLS):
        total, count = total + sums[k, 0], count + sums[k, 1]
    best, whole = CELLS - 1, total**2 / (count + _FEWEST)
    for k in range(CELLS - 1 if count >= 2 * _FEWEST else 0):
        low, low_count = low + sums[k, 0], low_count + sums[k, 1]
        gain = low**2 / (low_count + _FEWEST) + (total - low) ** 2 / (count - low_count + _FEWEST) - whole
        if gain > most and _FEWEST <= low_count <= count - _FEWEST:
            most, best = gain, k
    return most, best


@kernel
def _grow(
    edges: Array, cells: Array, left: Floats, least: Floats, tree: int, columns: Array, cuts: Array
) -> None:
    """Choose the cuts of one tree, a level at a time."""
    gains, last, sums = np.zeros(LEAVES), np.full(LEAVES, CELLS), np.empty((LEAVES, CELLS, 2))
    nodes, share = np.ones(len(left), np.uint8), max(_TRIED / len(edges), 0.25)
    for depth in range(DEPTH):
        for j in range(len(edges)):
            if uniform(tree * DEPTH + depth, j) > share:
                continue
            sums[1 << depth : 2 << depth] = 0.0
            for i in range(len(left)):
                sums[nodes[i], cells[j, i], 0] += left[i]
                sums[nodes[i], cells[j, i], 1] += 1
            for node in range(1 << depth, 2 << depth):
                gain, cell = _best_cut(sums[node])
                if gain > max(gains[node], least[j]):
                    gains[node], last[node] = gain, cell
                    columns[tree, node], cuts[tree, node] = j, edges[j, cell]
        for i in range(len(left)):
            nodes[i] = 2 * nodes[i] + (cells[columns[tree, nodes[i]], i] > last[nodes[i]])


@kernel
def _boost(
    edges: Array, inputs: Array, left: Floats, least: Floats
) -> tuple[Array, Array, Floats, Floats, Array]:
    """Fit each tree to what the earlier ones have `left`."""
    columns, cuts = np.zeros((TREES, LEAVES), np.uint16), np.full((TREES, LEAVES), np.inf, np.float32)
    values, counts = np.zeros((TREES, LEAVES)), np.zeros((TREES, LEAVES))
    sources = np.zeros((_COMPARED, LEAVES, _PERIODS), np.float32)
    cells, leaves, step = _cells(edges, inputs), np.empty(len(left), np.uint8), -(-len(left) // _SEARCHED)
    for tree in range(TREES):
        first = tree % step
        _grow(edges, cells[:, first::step].copy(), left[first::step].copy(), least, tree, columns, cuts)
        for i in range(len(left)):
            leaves[i] = _leaf(columns, cuts, tree, inputs, i)
            values[tree, leaves[i]] += left[i]
            counts[tree, leaves[i]] += 1
        for leaf in range(LEAVES):
            values[tree, leaf] *= _RATE / (counts[tree, leaf] + _FEWEST)
        for i in range(len(left)):
            if tree < _COMPARED:
                part = left[i] * _RATE / (counts[tree, leaves[i]] + _FEWEST)
                sources[tree, leaves[i], i * _PERIODS // len(left)] += part
            left[i] -= values[tree, leaves[i]]
    return columns, cuts, values, counts, sources
