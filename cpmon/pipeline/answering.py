"""An answerer at work: it gives each prediction its likeliest class, or defers it."""

import numpy as np

from cpmon.engine.block import Block
from cpmon.engine.jit import Bools, Floats
from cpmon.engine.state import Stateful
from cpmon.errors import blame, guarded
from cpmon.pipeline.issuing import Answers
from cpmon.plugin.answerers import DEFERRED, Answerer
from cpmon.plugin.hosting import Pacer, build, floats
from cpmon.plugin.kinds import Setup
from cpmon.plugin.recipe import PluginSpec


def all_deferred(block: Block) -> Answers:
    return Answers(block.tags["record"][~block.is_label], DEFERRED)


class Answering(Stateful):
    state = {"plugin": "plugin", "pacer": "pacer"}

    def __init__(self, spec: PluginSpec[Answerer], setup: Setup) -> None:
        self.plugin = build(spec, setup)
        self.pacer = Pacer([self.plugin])
        self._broken = setup.column("broken", dtype=np.bool_)

    def calibrate(self, block: Block) -> None:
        guarded(self.plugin.name, self.plugin.calibrate, block)
        self.export()  # state that cannot be kept is refused now

    def run(self, block: Block, since: int, broken: Bools) -> Answers:
        """Learn from the labels that teach, of the predictions from row `since` on.

        `broken` says for each prediction whether it has a broken input.
        """
        self._broken.values[block.slot[~block.is_label]] = broken
        teaches = block.tags["teaches"] & (block.row >= since)
        if not len(block := block if teaches.all() else block.take(teaches)):
            return all_deferred(block)
        try:
            given = self.pacer.run(self._answers, block)
        except Exception as error:
            blame(self.plugin.name, "answers", error)
        made, chosen = ~block.is_label, np.where(given > 0, block.outputs.argmax(axis=1), DEFERRED)
        return Answers(block.tags["record"][made], chosen[made])

    def _answers(self, block: Block) -> Floats:
        return floats(self.plugin.answers(block, self._broken.values[block.slot]), (len(block),))
