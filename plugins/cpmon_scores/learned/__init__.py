"""The learned score."""

from collections.abc import Callable

import numpy as np

from cpmon.plugin import Array, Block, Floats, Options, Score, Setup, hookimpl
from cpmon_scores.learned import classes, inputs, intervals, network, recent, stack

_REHEARSED = 1000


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
    reliable = True
    state = ("learners", "trust")

    def __init__(self, setup: Setup, options: Options) -> None:
        super().__init__(setup, options)
        self.learners = self._new_learners()
        count = len(setup.categorical) + 1
        if setup.classify:
            self.trust = [stack.new_stacks(*classes.PRIORS)]
            self._scratch = classes.new_scratch(count, len(setup.classes))
            self._kept = setup.column("signals", classes.kept_width(len(setup.classes)), np.int16)
        else:
            self.trust = [stack.new_stacks(*intervals.PRIORS), intervals.new_by_age()]
            self._scratch = intervals.new_scratch(count)
            self._kept = setup.column("signals", dtype=intervals.KEPT)
            self.ceiling = intervals.CEILING / setup.alpha

    @classmethod
    def uses_features(cls, options: Options) -> bool:
        return True

    @hookimpl
    def score(self, block: Block) -> Floats:
        return self._scan(self.learners, self._kept.values, block)

    def calibrate(self, block: Block) -> Floats:
        """Predict each row before learning from it. Then rehearse late labels, to learn what to trust."""
        inputs.survey(self.learners[0], block.take(slice(_REHEARSED)))
        codebook, last = self.learners[0].copy(), block.take(slice(-_REHEARSED, None))
        fit = self._rehearse(self.learners, block, 0)
        for delay in stack.AGES[:0:-1]:
            self._rehearse([codebook.copy(), *self._new_learners()[1:]], last, delay)
        return fit

    def _rehearse(self, learners: list[Array], block: Block, delay: int) -> Floats:
        """Play labelled rows to new learners, each label after `delay` more rows, and return the fits."""
        learners[4]["labelled_row"] = block.row[0] - 1
        kept = np.zeros((delay + 1, *self._kept.values.shape[1:]), self._kept.values.dtype)
        fits = []
        for first in range(0, len(block), _REHEARSED):
            issued = np.arange(first, min(first + _REHEARSED, len(block)))
            rows = np.column_stack([issued, issued - delay]).ravel()
            happens = rows >= 0
            events = block.take(rows[happens])
            events.is_label, events.slot = np.flatnonzero(happens) % 2 == 1, rows[happens] % len(kept)
            events.label[~events.is_label] = np.nan
            fits.append(self._scan(learners, kept, events)[~events.is_label])
        return np.concatenate(fits)

    def _scan(self, learners: list[Array], kept: Array, block: Block) -> Floats:
        run: Callable[..., None] = classes.run if self.setup.classify else intervals.run
        events = block.is_label, block.slot, block.row, block.label, block.outputs, block.features
        fit = np.zeros((len(block), len(self.setup.classes) or 3))
        run(*learners, *self.trust, *self._scratch, kept, *events, fit)
        return fit

    def _new_learners(self) -> list[Array]:
        """Return a scan's first arrays: codebook, weights, memory, targets, and two of the recent past."""
        setup, count = self.setup, len(self.setup.categorical) + 1
        outputs = len(setup.classes) + 1 if setup.classify else intervals.OUTPUTS
        memory = network.new_memory(count, 4 * outputs)
        shared = [
            inputs.new_codebook(setup.categorical, network.bin_count(count)),
            network.new_weights(count, outputs, setup.seed),
            memory,
        ]
        if setup.classify:
            targets = np.zeros((len(memory), outputs), np.float32)
            return [*shared, targets, np.zeros(1, classes.RECENT), classes.new_frequencies(outputs - 1)]
        return [*shared, np.zeros(len(memory)), np.zeros(1, recent.RECENT), recent.new_tables(count)]
