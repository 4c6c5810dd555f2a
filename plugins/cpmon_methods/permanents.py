"""Sums over all the ways in which known policies could have drawn a set of points.

Such a sum is a matrix permanent. The programme walks the points, and its state says how many of them each
policy has drawn so far. With one draw per policy the states are the subsets of the policies; several draws by
one policy share a counter. All is in logarithms, since large counts overflow.
"""

import math

import numpy as np

from cpmon.plugin import Floats, Ints, inline, kernel

_NEGLIGIBLE = -50.0
"""A term whose logarithm lies this far below the largest one's cannot change a sum."""


def cost(counts: Ints) -> int:
    """Return the cells, points times states, of the table that `log_shares` fills. Each takes 8 bytes."""
    return int(counts.sum()) * math.prod(count + 1 for count in sorted(counts.tolist())[:-1])


def log_shares(log_density: Floats, counts: Ints) -> Floats:
    """Return log A, where A[i, g] is the sum without point i and one draw of policy g, over the whole sum.

    `log_density` has shape (points, policies), and policy g drew `counts[g]` of the points, at least one.
    If a policy q draws a further point x, then x has weight q(x), and point i has weight
    q(x_i) * sum over g of A[i, g] * p_g(x). If the policies cannot have drawn the points, A is 0.

    >>> np.exp(log_shares(np.log([[1.0, 2.0], [1.0, 3.0]]), np.array([1, 1]))).round(9).tolist()
    [[0.6, 0.2], [0.4, 0.2]]
    """
    # The policy with the most draws needs no counter: it drew what the others did not.
    order = np.argsort(-counts, kind="stable")
    radices = counts[order[1:]] + 1
    strides = np.concatenate([[0], np.cumprod(radices) // radices])
    states = np.arange(radices.prod())[:, None]
    possible = np.hstack([states >= 0, states // strides[1:] % radices > 0])
    # For each state, the policies that can have drawn the latest point, laid end to end.
    ends, drawers = np.cumsum(possible.sum(axis=1)), np.nonzero(possible)[1].copy()
    minors, whole = _minors(np.ascontiguousarray(log_density[:, order]), strides, ends, drawers)
    return minors[:, np.argsort(order)] - (whole if whole > -np.inf else np.inf)


@inline
def _extend(before: Floats, after: Floats, point: Floats, strides: Ints, ends: Ints, drawers: Ints) -> None:
    """Add one point to the sums of every state."""
    start = 0
    for state, end in enumerate(ends):
        top, total = -np.inf, 0.0
        for k in range(start, end):
            top = max(top, point[drawers[k]] + before[state - strides[drawers[k]]])
        for k in range(start, end):
            total += _exp(point[drawers[k]] + before[state - strides[drawers[k]]] - top)
        after[state], start = top + np.log(total), end


@inline
def _exp(gap: float) -> float:
    """The gap between two impossible terms is NaN, and counts as nothing too."""
    return 1.0 if gap == 0 else math.exp(gap) if gap > _NEGLIGIBLE else 0.0


@kernel
def _minors(log_density: Floats, strides: Ints, ends: Ints, drawers: Ints) -> tuple[Floats, float]:
    points, last = len(log_density), len(ends) - 1
    # later[i, state] sums over the points from i on.
    later = np.full((points + 1, len(ends)), -np.inf)
    later[points, 0] = 0.0
    for i in range(points - 1, -1, -1):
        _extend(later[i + 1], later[i], log_density[i], strides, ends, drawers)

    earlier, spare = later[points].copy(), np.empty(len(ends))
    top, total = np.full(log_density.shape, -np.inf), np.zeros(log_density.shape)
    for i in range(points):
        # Point i and those before it reach `state`, and the later ones make up the rest.
        start = 0
        for state, end in enumerate(ends):
            for k in range(start, end):
                g = drawers[k]
                term = earlier[state - strides[g]] + later[i + 1, last - state]
                if term > top[i, g]:
                    top[i, g], total[i, g] = term, total[i, g] * _exp(top[i, g] - term) + 1
                else:
                    total[i, g] += _exp(term - top[i, g])
            start = end
        _extend(earlier, spare, log_density[i], strides, ends, drawers)
        earlier, spare = spare, earlier
    return top + np.log(total), later[0, last]
