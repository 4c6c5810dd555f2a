"""The methods as their papers state them: one row at a time, in plain Python, with no code of cpmon."""

import math

import numpy as np


def quantile(scores, level):
    """The rank rule."""
    k = math.ceil((len(scores) + 1) * (1 - level) - 1e-9)
    return math.inf if k > len(scores) else -math.inf if k <= 0 else sorted(scores)[k - 1]


def weighted_quantile(scores, weights, test_weight, level):
    """The weighted rule."""
    total, reached = sum(weights) + test_weight, 0.0
    if level >= 1:
        return -math.inf
    if level > 0 and 0 < total < math.inf:
        for score, weight in sorted(zip(scores, weights, strict=True)):
            reached += weight
            if reached >= (1 - level) * total * (1 - 1e-12):
                return score
    return math.inf


class View:
    """A window as one prediction saw it."""

    def __init__(self, scores, weights, test_weight):
        self.scores, self.weights, self.test_weight = scores, weights, test_weight
        self.unweighted = test_weight == 1 and set(weights) == {1}

    def threshold(self, level):
        if self.unweighted:
            return quantile(self.scores, level)
        return weighted_quantile(self.scores, self.weights, self.test_weight, level)

    def p_value(self, score):
        above = sum(weight for other, weight in zip(self.scores, self.weights, strict=True) if other >= score)
        return (above + self.test_weight) / (sum(self.weights) + self.test_weight)


class FixedLevel:
    def __init__(self, alpha):
        self.alpha = alpha

    def issue(self):
        """Return the level, and what to keep for the label."""
        return self.alpha, None

    def learn(self, kept, p_value, miss):
        pass


class ACI:
    def __init__(self, alpha, gamma=0.005):
        self.alpha, self.gamma, self.level = alpha, gamma, alpha

    def issue(self):
        return self.level, None

    def learn(self, kept, p_value, miss):
        self.level += self.gamma * (self.alpha - miss)


class DtACI:
    def __init__(self, alpha, gammas=tuple(0.001 * 2**i for i in range(8)), horizon=500):
        self.alpha, self.gammas, experts = alpha, np.array(gammas), len(gammas)
        self.levels, self.probabilities = np.full(experts, alpha), np.full(experts, 1 / experts)
        self.eta = math.sqrt(3 * (math.log(2 * experts * horizon) + 1) / horizon) / (alpha * (1 - alpha))
        self.sigma = 1 / (2 * horizon)

    def issue(self):
        return float(self.probabilities @ self.levels), self.levels

    def learn(self, kept, p_value, miss):
        margins = p_value - kept
        shares = self.probabilities * np.exp(-self.eta * (self.alpha * margins - np.minimum(margins, 0)))
        self.probabilities = (1 - self.sigma) * shares / shares.sum() + self.sigma / len(shares)
        # A level that equals the p-value misses, whatever rounding has done to either.
        self.levels = self.levels + self.gammas * (self.alpha - (margins <= 1e-13))


def thresholds(rule, scores, calibration, events, window=None, ratios=None, decay=1.0, forgotten=math.inf):
    """Return the threshold of each prediction.

    The first `calibration` scores calibrate. An event is whether it is a label, and a row after those.
    A prediction's window is gone after `forgotten` other labels; then today's p-value stands in.
    """
    ratios = [1.0] * len(scores) if ratios is None else list(ratios)
    members = list(range(calibration))[-(window or calibration) :]
    issued, result, labels = {}, [], 0

    def view(row):
        weights = [ratios[each] * decay ** (len(members) - age) for age, each in enumerate(members)]
        return View([scores[each] for each in members], weights, ratios[row])

    for is_label, row in events:
        row += calibration
        if not is_label:
            seen, (level, kept) = view(row), rule.issue()
            result.append(seen.threshold(level))
            issued[row] = seen, level, kept, result[-1], labels
            continue
        seen, level, kept, threshold, then = issued.pop(row)
        miss, p_value = scores[row] > threshold, seen.p_value(scores[row])
        if labels - then >= forgotten:
            today = view(row).p_value(scores[row])
            p_value = min(today, level) if miss else max(today, level + 1e-12)
        rule.learn(kept, p_value, miss)
        labels += 1
        if window:
            members = [*members, row][-window:]
    return result
