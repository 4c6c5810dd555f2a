"""The kind of plugin that decides, under `max_error`, which rows a classifier answers."""

from typing import ClassVar

from cpmon.engine.block import Block
from cpmon.engine.jit import Bools
from cpmon.plugin.kinds import Guarantee, Plugin, Task

DEFERRED = -1
"""Stands in the place of a class's index where a row got no answer."""


class Answerer(Plugin):
    """A plugin that says for each prediction whether its likeliest class is given as the answer.

    Its target is `setup.max_error`. It changes no set. Unlike a method, it also sees the labels that are none of the
    classes, as -1, since an answer to such a row is wrong.
    """

    tasks: ClassVar[tuple[Task, ...]] = ("classification",)
    guarantee: ClassVar[Guarantee] = Guarantee("None is stated.", "")

    def calibrate(self, block: Block) -> None:
        """Take the labelled calibration rows."""

    def answers(self, block: Block, broken: Bools) -> Bools:
        """Return for each event whether to answer it, and learn from the labels. The result at a label is ignored.

        `broken` marks the events of rows with a broken input, whose confidence need not mean what it did.
        """
        raise NotImplementedError
