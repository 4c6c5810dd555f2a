"""The scan that recalibrates a classifier's probabilities.

The network gives each class an offset to its log-probability, and the row a temperature. A stack blends that
with the model's own opinion, the newest label, and how much more often than expected each class came of late.
"""

import numpy as np

from cpmon.plugin import Array, Bools, Floats, Ints, kernel
from cpmon_scores.learned.inputs import encode
from cpmon_scores.learned.network import AVERAGED, HIDDEN, STEPS, TRAINED, average, backward, forward, recall
from cpmon_scores.learned.stack import SIGNALS, add_loss, age_group, blend, count_label, settle, trusted

RATES = (0.25, 0.03, 0.006)
"""How fast each of the running class frequencies forgets."""
SEEN, EXPECTED = range(2)
PRIORS = ([1.0, 0.5, 0.0, 0.0, 0.3],)

# What is kept of a pending row: two numbers, then for each class the network's opinion and its surprises.
_GROUP, _NEWEST, KEPT = range(3)
KEPT_PER_CLASS = 1 + len(RATES)

RECENT = np.dtype([("labels", "i8"), ("row", "i8"), ("label", "i8")])

_FLOOR = 1e-3
"""Added to each probability, over the number of classes: a model's certainty is not taken at its word."""
_TEMPER = 0.2


def new_frequencies(classes: int) -> Floats:
    return np.tile(np.array(RATES)[:, None], (2, 1, classes))


@kernel
def scan(
    codebook: Floats,
    weights: Array,
    memory: Array,
    targets: Array,
    recents: Array,
    frequencies: Floats,
    stacks: Floats,
    kept: Array,
    is_label: Bools,
    slot: Ints,
    row: Ints,
    label: Floats,
    outputs: Floats,
    features: Array,
) -> Floats:
    recent, classes = recents[0], outputs.shape[1]
    fit, codes = np.zeros(outputs.shape), np.empty(len(codebook), np.uint8)
    signals, chance = np.zeros((classes + 1, SIGNALS)), np.empty(classes)
    scratch = np.empty(2 * HIDDEN + classes + 1, np.float32)
    hidden, blame, out = scratch[:HIDDEN], scratch[HIDDEN : 2 * HIDDEN], scratch[2 * HIDDEN :]
    for i in range(len(slot)):
        if label[i] < 0:
            continue
        own = kept[slot[i]]
        recent["labels"] += is_label[i]
        encode(codebook, features, outputs, i, recent["labels"] * is_label[i], codes)
        for k in range(classes):
            signals[k, 0] = np.log(max(outputs[i, k], 0.0) + _FLOOR / classes)

        if not is_label[i]:
            forward(weights, AVERAGED, codes, hidden, out)
            own[_GROUP], own[_NEWEST] = age_group(row[i] - recent["row"] - 1), recent["label"]
            for k in range(classes):
                at = KEPT + k * KEPT_PER_CLASS
                own[at] = out[k] + _TEMPER * out[classes] * signals[k, 0]
                for j in range(len(RATES)):
                    own[at + 1 + j] = np.log(
                        np.float32(frequencies[SEEN, j, k] / frequencies[EXPECTED, j, k])
                    )
        group = int(own[_GROUP])
        stack = stacks[group if is_label[i] else trusted(stacks, group), 0]
        for k in range(classes):
            for j in range(KEPT_PER_CLASS):
                signals[k, 1 + j] = own[KEPT + k * KEPT_PER_CLASS + j]
            signals[k, 1 + KEPT_PER_CLASS] = k == own[_NEWEST]
            chance[k] = blend(stack, signals[k])
        top = _softmax(chance)
        if not is_label[i]:
            # The likeliest class is in every set, so it scores 0 and the threshold need not pay for it.
            for k in range(classes):
                fit[i, k] = 0.0 if k == top else 1 - chance[k]
            continue

        recent["row"] = row[i]
        recent["label"] = truth = int(label[i])
        place = recall(recent["labels"], 0, len(memory))
        for j in range(len(codes)):
            memory[place, j] = codes[j]
        for k in range(classes):
            targets[place, k] = signals[k, 0]
        targets[place, classes] = truth
        count_label(stacks, group)
        _judge(stack, group, signals, chance, truth)
        _count(frequencies, targets[place], own, chance, truth)
        for step in range(STEPS):
            place = recall(recent["labels"], step, len(memory))
            past = memory[place]
            length = forward(weights, TRAINED, past, hidden, out)
            _pull(targets[place], out, chance)
            backward(weights, past, hidden, length, out, blame)
        average(weights, len(codes), len(out), recent["labels"])
    return fit


@kernel
def _softmax(values: Floats) -> int:
    """Turn logits into probabilities, and return the place of the largest."""
    top, total = 0, 0.0
    for k in range(len(values)):
        top = k if values[k] > values[top] else top
    most = values[top]
    for k in range(len(values)):
        values[k] = np.exp(max(values[k] - most, -50.0))
        total += values[k]
    for k in range(len(values)):
        values[k] *= 1 / total
    return top


@kernel
def _judge(stack: Floats, group: int, signals: Floats, chance: Floats, truth: int) -> None:
    """Train a stack by the log loss. The last row of `signals` is room for their mean."""
    mean = signals[-1]
    for j in range(SIGNALS):
        mean[j] = 0.0
    for k in range(len(chance)):
        for j in range(SIGNALS):
            mean[j] += chance[k] * signals[k, j]
    # A label that was thought all but impossible may be noise, and counts for less.
    belief = chance[truth] / (chance[truth] + 0.03 / len(chance))
    for k in range(len(chance)):
        if k == truth or chance[k] > 0.01:
            for j in range(SIGNALS):
                signals[k, j] -= mean[j]
            pull = belief * (k == truth)
            add_loss(stack, signals[k], pull, chance[k] + pull**2)
    settle(stack, 5.0 * (1 + group), 1.0, -np.inf, np.inf)


@kernel
def _count(frequencies: Floats, logits: Array, own: Array, chance: Floats, truth: int) -> None:
    """Follow how often each class came, and how often the network expected it."""
    for k in range(len(chance)):
        chance[k] = logits[k] + own[KEPT + k * KEPT_PER_CLASS]
    _softmax(chance)
    for j in range(len(RATES)):
        rate = RATES[j]
        for k in range(len(chance)):
            # Each frequency holds one made-up label of every class, so that a rare one is no great surprise.
            frequencies[SEEN, j, k] += rate * ((k == truth) + rate - frequencies[SEEN, j, k])
            frequencies[EXPECTED, j, k] += rate * (chance[k] + rate - frequencies[EXPECTED, j, k])


@kernel
def _pull(target: Array, out: Array, chance: Floats) -> None:
    """Replace the network's outputs by how hard the log loss pulls on each."""
    classes, sharpen = len(chance), 0.0
    for k in range(classes):
        chance[k] = (1 + _TEMPER * out[classes]) * target[k] + out[k]
    _softmax(chance)
    for k in range(classes):
        out[k] = 2 * ((k == target[classes]) - chance[k])
        sharpen += _TEMPER * out[k] * target[k]
    out[classes] = sharpen
