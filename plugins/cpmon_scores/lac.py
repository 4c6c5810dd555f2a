"""The least ambiguous set-valued classifier."""

from cpmon.plugin import Block, Floats, Score, hookimpl


class LAC(Score):
    """1 - p, which gives the smallest sets on average if the probabilities are right.

    Reference: Sadinle, Lei and Wasserman (2019), Least Ambiguous Set-Valued Classifiers.
    """

    name = "lac"
    reliable = True
    tasks = ("classification",)
    pure = True

    @hookimpl
    def score(self, block: Block) -> Floats:
        return 1.0 - block.outputs
