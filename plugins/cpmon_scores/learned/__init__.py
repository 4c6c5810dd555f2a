"""The learned score."""

from collections.abc import Sequence

import numpy as np

from cpmon.plugin import Array, Block, Floats, Ints, Options, Score, Setup, grown, hookimpl, read_only
from cpmon_scores.learned import classes, inputs, intervals, network, recent, stack
from cpmon_scores.learned.records import Events, Learners
from cpmon_shared.kernels import Packed

_REHEARSED = 1000
_MEMORY = Learners._fields.index("memory")


class Learned(Score):
    """Recentres and rescales intervals, and recalibrates probabilities, from the labels received so far.

    A small network learns what the features and the model's output say about its errors. A stack of signals
    corrects that by the latest labels, trusting each only as far as it has proved useful at the present
    label delay. A fit depends on earlier labels alone. The score changes as it learns, so scores are not
    exchangeable: use it with a sliding window, behind the guard of `auto` or with an adaptive method.

    >>> import cpmon
    >>> x = np.random.default_rng(0).normal(size=2000)
    >>> log = {"x_0": x, "prediction": np.zeros(2000), "label": 3 * x + np.sin(1000 * x)}
    >>> plain, learned = (
    ...     cpmon.replay(log, warmup=1000, method="aci", score=score).summary["mean_size"]
    ...     for score in ("absolute", "learned")
    ... )
    >>> learned < plain / 3
    True
    """

    name = "learned"
    state = ("learners", "trust")

    def __init__(self, setup: Setup, options: Options) -> None:
        super().__init__(setup, options)
        count = len(setup.categorical) + 1
        self._outputs = len(setup.classes) + 1 if setup.classify else intervals.OUTPUTS
        self._memory_size = network.memory_size(count, self._outputs)
        self.learners = list(self._new_learners(0))
        if setup.classify:
            self.trust = [stack.new_stacks(*classes.PRIORS)]
            self._scratch: Packed = tuple(classes.new_scratch(count, len(setup.classes)))
            self._kept = setup.column("signals", classes.kept_width(len(setup.classes)), np.int16)
        else:
            self.trust = [stack.new_stacks(*intervals.PRIORS), intervals.new_by_age()]
            self._scratch = tuple(intervals.new_scratch(count))
            self._kept = setup.column("signals", dtype=intervals.KEPT)
            self.ceiling = intervals.CEILING / setup.alpha

    @classmethod
    def uses_features(cls, options: Options) -> bool:
        return True

    @hookimpl
    def score(self, block: Block) -> Floats:
        if len(self.learners[_MEMORY]) < self._memory_size:
            self._make_room(len(block))
        events = block.is_label, block.slot, block.row, block.label, block.outputs, block.features
        return self._scan(self.learners, self._kept.values, events)

    def calibrate(self, block: Block) -> Floats:
        """Predict each row before learning from it. Then rehearse late labels, to learn what to trust."""
        self._make_room(len(block))
        learners = Learners(*self.learners)
        inputs.survey(learners.codebook, block.take(slice(_REHEARSED)))
        codebook, last = learners.codebook.copy(), block.take(slice(-_REHEARSED, None))
        fit = self._rehearse(learners, block, 0)
        for delay in stack.AGES[:0:-1]:
            self._rehearse(self._new_learners(len(last))._replace(codebook=codebook.copy()), last, delay)
        return fit

    def _make_room(self, labels: int) -> None:
        """The memory grows with the labels, since a monitor may have thousands of small groups."""
        learners = Learners(*self.learners)
        if (rows := learners.recent["labels"].item() + labels) > len(learners.memory):
            memory, targets = (
                grown(each, rows)[: self._memory_size] for each in (learners.memory, learners.targets)
            )
            self.learners = list(learners._replace(memory=memory, targets=targets))

    def _rehearse(self, learners: Learners, block: Block, delay: int) -> Floats:
        """Play labelled rows to new learners, each label after `delay` more rows, and return the fits."""
        learners.recent["labelled_row"] = block.row[0] - 1
        kept = np.zeros((delay + 1, *self._kept.values.shape[1:]), self._kept.values.dtype)
        fits = []
        for first in range(0, len(block), _REHEARSED):
            events = _delayed(block, np.arange(first, min(first + _REHEARSED, len(block))), delay)
            fits.append(self._scan(learners, kept, tuple(map(read_only, events)))[~events.is_label])
        return np.concatenate(fits)

    def _scan(self, learners: Sequence[Array], kept: Array, events: Packed) -> Floats:
        run = classes.run if self.setup.classify else intervals.run
        fit = np.zeros((len(events[0]), len(self.setup.classes) or 3))
        run(tuple(learners), tuple(self.trust), self._scratch, kept, events, fit)
        return fit

    def _new_learners(self, rows: int) -> Learners:
        """Return learners that can remember so many rows."""
        setup, count = self.setup, len(self.setup.categorical) + 1
        outputs = self._outputs
        codebook = inputs.new_codebook(setup.categorical, network.bin_count(count))
        weights = network.new_weights(count, outputs, setup.seed)
        memory = np.zeros((min(rows, self._memory_size), count), np.uint8)
        targets: Array
        if setup.classify:
            targets = np.zeros((len(memory), outputs), np.float32)
            latest, tables = np.zeros(1, classes.RECENT), classes.new_frequencies(len(setup.classes))
        else:
            targets = np.zeros(len(memory))
            latest, tables = np.zeros(1, recent.RECENT), recent.new_tables(count)
        return Learners(codebook, weights, memory, targets, latest, tables)


def _delayed(block: Block, issued: Ints, delay: int) -> Events:
    """Return the predictions of the rows `issued`, each followed by the label of the row `delay` before it."""
    rows = np.column_stack([issued, issued - delay]).ravel()
    happens = rows >= 0
    rows, is_label = rows[happens], np.flatnonzero(happens) % 2 == 1
    return Events(
        is_label=is_label,
        slot=rows % (delay + 1),
        row=block.row[rows],
        label=np.where(is_label, block.label[rows], np.nan),
        outputs=block.outputs[rows],
        features=block.features[rows],
    )
