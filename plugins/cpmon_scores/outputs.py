"""The base of the scores that need the model's outputs and nothing else."""

from cpmon.plugin import Block, Floats, Ints, Score, hookimpl


class OutputScore(Score):
    """A score that can be taken on any outputs: the logged ones, or the noised ones of `noised`."""

    pure = True

    def fit(self, outputs: Floats, row: Ints) -> Floats:
        """Return the fit of these outputs. A score that draws a random number seeds it by `row`."""
        raise NotImplementedError

    @hookimpl
    def score(self, block: Block) -> Floats:
        return self.fit(block.outputs, block.row)
