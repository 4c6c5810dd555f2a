"""The Lévy–Prokhorov distance between two samples of scores, and the ball that costs the least width."""

import numpy as np

from cpmon.plugin import Floats, kernel, order_statistic, rank

TRIES = 20


@kernel
def distance(reference: Floats, recent: Floats, epsilon: float, upward: bool) -> float:
    """Return rho: the least share of mass that must move by more than epsilon. Both samples are sorted.

    With `upward`, a score may fall by any amount, which never costs coverage. A greedy walk is exact in both
    cases. Masses are whole numbers: each score of one sample holds as many units as the other has scores.
    """
    n, m = len(reference), len(recent)
    i = j = matched = 0
    supply, demand = m, n
    while i < n and j < m:
        if recent[j] > reference[i] + epsilon:
            supply = 0
        elif not upward and recent[j] + epsilon < reference[i]:
            demand = 0
        else:
            moved = min(supply, demand)
            supply, demand, matched = supply - moved, demand - moved, matched + moved
        if supply == 0:
            i, supply = i + 1, m
        if demand == 0:
            j, demand = j + 1, n
    return (n * m - matched) / (n * m)


@kernel
def tightest(reference: Floats, recent: Floats, alpha: float) -> tuple[float, float]:
    """Return the epsilon and rho whose ball holds the recent scores and gives the lowest threshold.

    Each rho on a grid below alpha is tried with the least epsilon that it needs, so the scores' unit plays no
    part. If no ball gives a finite threshold, both are 0.
    """
    n, m = len(reference), len(recent)
    lowest, best = np.inf, (0.0, 0.0)
    for step in range(TRIES):
        rho, epsilon = alpha * step / TRIES, 0.0
        # No recent score may lie more than epsilon above the reference score that ranks rho higher.
        for j in range(m):
            against = int((j / m + rho) * n + 1e-9)
            if against < n and recent[j] - reference[against] > epsilon:
                epsilon = recent[j] - reference[against]
        threshold = order_statistic(reference, n, rank(n, alpha - rho)) + epsilon
        if threshold < lowest:
            lowest, best = threshold, (epsilon, rho)
    return best[0], min(best[1], distance(reference, recent, best[0], True))
