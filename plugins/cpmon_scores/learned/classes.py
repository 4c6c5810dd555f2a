"""The scan that recalibrates a classifier's probabilities.

The network gives each class an offset to its log-probability, and the row a temperature. A stack blends that
with the model's own opinion, the newest label, and how much more often than expected each class came of late.
"""

from typing import NamedTuple

import numpy as np

from cpmon.plugin import Array, Floats, dot, reduction, scan
from cpmon_scores.learned.inputs import encode, learn
from cpmon_scores.learned.network import AVERAGED, STEPS, TRAINED, average, backward, forward, recall
from cpmon_scores.learned.pace import PACE, labelled, predicted
from cpmon_scores.learned.records import Events, Learners
from cpmon_scores.learned.rough import exp, from_short, log, to_short
from cpmon_scores.learned.stack import SIGNALS, WEIGHT, add_loss, age_group, count_label, settle, trusted
from cpmon_shared.kernels import Packed

RATES = (0.25, 0.03, 0.006)
"""How fast each of the running class frequencies forgets."""
SEEN, EXPECTED = range(2)
PRIORS = ([1.0, 0.5, 0.0, 0.0, 0.3],)

_MODEL, _NETWORK, _SURPRISE, _NEWEST = 0, 1, 2, 2 + len(RATES)
"""The signals of a class. There is a surprise for each rate."""
_GROUP, _NEWEST_CLASS, _HEED, _HEAD = range(4)
"""What a pending row keeps, in 16 bits each. Then come the network's opinions and the surprises."""

RECENT = np.dtype([*PACE, ("label", "i8")])

_FLOOR = 1e-3
"""Added to each probability, over the number of classes: a model's certainty is not taken at its word."""
_TEMPER = 0.2


def new_frequencies(classes: int) -> Floats:
    return np.tile(np.array(RATES)[:, None], (2, 1, classes))


def kept_width(classes: int) -> int:
    return _HEAD + (_NEWEST - _NETWORK) * classes


class Scratch(NamedTuple):
    """Room for what is worked out for one row."""

    codes: Array
    out: Array
    """The network's outputs."""
    signals: Floats
    """Each signal of each class."""
    chance: Floats
    """The probability of each class."""
    spare: Floats
    """Two rows of a stack."""


def new_scratch(inputs: int, classes: int) -> Scratch:
    return Scratch(
        codes=np.zeros(inputs, np.uint8),
        out=np.zeros(classes + 1, np.float32),
        signals=np.zeros((_NEWEST + 1, classes)),
        chance=np.zeros(classes),
        spare=np.zeros((2, SIGNALS)),
    )


@scan
def run(
    packed_learners: Packed,
    trust: Packed,
    packed_scratch: Packed,
    kept: Array,
    packed_events: Packed,
    fit: Floats,
) -> None:
    """Write the fit of each prediction, and learn from each label. `trust` holds the stacks."""
    learners, scratch, events = Learners(*packed_learners), Scratch(*packed_scratch), Events(*packed_events)
    stacks, classes = trust[0], events.outputs.shape[1]
    recent, memory, targets, frequencies = (
        learners.recent[0],
        learners.memory,
        learners.targets,
        learners.tables,
    )
    codes, out, signals, chance = scratch.codes, scratch.out, scratch.signals, scratch.chance
    for i in range(len(fit)):
        if events.label[i] < 0:
            continue
        own = kept[events.slot[i]]
        if events.is_label[i]:
            labelled(recent, events.row[i])
            learn(
                learners.codebook, events.features[i], events.outputs[i, 0], recent["labels"], recent["speed"]
            )
        encode(learners.codebook, events.features[i], events.outputs[i, 0], codes)
        for k in range(classes):
            signals[_MODEL, k] = log(max(events.outputs[i, k], 0.0) + _FLOOR / classes)

        if not events.is_label[i]:
            age, heed = predicted(recent, events.row[i])
            own[_GROUP], own[_NEWEST_CLASS], own[_HEED] = age_group(age), recent["label"], to_short(heed)
            forward(learners.weights[AVERAGED], codes, out)
            _keep(own, signals[_MODEL], out, frequencies, heed)
            top = _chances(stacks[trusted(stacks, own[_GROUP]), 0], own, signals, chance)
            for k in range(classes):
                fit[i, k] = 1 - chance[k]
            # The likeliest class is in every set, so it scores 0 and the threshold need not pay for it.
            fit[i, top] = 0.0
            continue

        recent["label"] = truth = int(events.label[i])
        place = recall(recent["labels"], 0, len(memory))
        for j in range(len(codes)):
            memory[place, j] = codes[j]
        for k in range(classes):
            targets[place, k] = signals[_MODEL, k]
        targets[place, classes] = truth
        count_label(stacks, own[_GROUP])
        stack = stacks[own[_GROUP], 0]
        _chances(stack, own, signals, chance)
        _judge(stack, signals, chance, truth, recent["speed"], scratch.spare)
        settle(stack, 5.0 * (1 + own[_GROUP]), recent["speed"], -np.inf, np.inf)
        _count(frequencies, signals, chance, truth)
        for step in range(STEPS):
            place = recall(recent["labels"], step, len(memory))
            hidden = forward(learners.weights[TRAINED], memory[place], out)
            _pull(targets[place], out, chance)
            backward(learners.weights[TRAINED], memory[place], hidden, out)
        average(learners.weights, len(codes), len(out), recent["labels"], recent["speed"])


@scan
def _keep(own: Array, logits: Floats, out: Array, frequencies: Floats, heed: float) -> None:
    part, sharpen = own[_HEAD:], _TEMPER * out[-1]
    for k in range(len(logits)):
        part[k] = to_short(out[k] + sharpen * logits[k])
    for j in range(len(RATES)):
        part = own[_HEAD + (1 + j) * len(logits) :]
        for k in range(len(logits)):
            part[k] = to_short(heed * log(frequencies[SEEN, j, k] / frequencies[EXPECTED, j, k]))


@scan
def _chances(stack: Floats, own: Array, signals: Floats, chance: Floats) -> int:
    """Fill `signals` from what was kept and `chance` from their blend, and return the likeliest class."""
    for j in range(_NETWORK, _NEWEST):
        part = own[_HEAD + (j - _NETWORK) * len(chance) :]
        for k in range(len(chance)):
            signals[j, k] = from_short(part[k])
    newest, heed = np.uint16(own[_NEWEST_CLASS]), from_short(own[_HEED])
    for k in range(len(chance)):
        signals[_NEWEST, k], chance[k] = heed * (k == newest), 0.0
    for j in range(len(signals)):
        weight = stack[WEIGHT, j]
        for k in range(len(chance)):
            chance[k] += weight * signals[j, k]
    return _softmax(chance)


@reduction
def _normalise(values: Floats) -> None:
    total = 0.0
    for k in range(len(values)):
        total += values[k]
    total = 1 / total
    for k in range(len(values)):
        values[k] *= total


@scan
def _softmax(values: Floats) -> int:
    """Turn logits into probabilities, and return the place of the largest."""
    top, most = 0, values[0]
    for k in range(len(values)):
        if values[k] > most:
            top, most = k, values[k]
    for k in range(len(values)):
        values[k] = exp(max(values[k] - most, -50.0))
    _normalise(values)
    return top


@scan
def _judge(stack: Floats, signals: Floats, chance: Floats, truth: int, share: float, spare: Floats) -> None:
    """Add a `share` of a label's log loss to a stack."""
    mean, gap = spare[0], spare[1]
    for j in range(len(signals)):
        mean[j] = dot(chance, signals[j])
    # A label that was thought all but impossible may be noise, and counts for less.
    belief = chance[truth] / (chance[truth] + 0.03 / len(chance))
    for k in range(len(chance)):
        if k == truth or chance[k] > 0.01:
            for j in range(len(signals)):
                gap[j] = signals[j, k] - mean[j]
            pull = belief * (k == truth)
            add_loss(stack, gap, share * pull, share * (chance[k] + pull**2))


@scan
def _count(frequencies: Floats, signals: Floats, chance: Floats, truth: int) -> None:
    """Follow how often each class came, and how often the network expected it."""
    for k in range(len(chance)):
        chance[k] = signals[_MODEL, k] + signals[_NETWORK, k]
    _softmax(chance)
    for j in range(len(RATES)):
        rate = RATES[j]
        for k in range(len(chance)):
            # Each frequency holds one made-up label of every class, so that a rare one is no great surprise.
            frequencies[SEEN, j, k] += rate * ((k == truth) + rate - frequencies[SEEN, j, k])
            frequencies[EXPECTED, j, k] += rate * (chance[k] + rate - frequencies[EXPECTED, j, k])


@scan
def _pull(target: Array, out: Array, chance: Floats) -> None:
    """Replace the network's outputs by how hard the log loss pulls on each."""
    truth, sharpness = int(target[-1]), 1 + _TEMPER * out[-1]
    for k in range(len(chance)):
        chance[k] = sharpness * target[k] + out[k]
    _softmax(chance)
    for k in range(len(chance)):
        out[k] = 2 * ((k == truth) - chance[k])
    out[-1] = 2 * _TEMPER * (target[truth] - dot(chance, target))
