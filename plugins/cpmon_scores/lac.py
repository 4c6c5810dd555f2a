"""The least ambiguous set-valued classifier."""

from cpmon.plugin import Floats, Ints
from cpmon_scores.outputs import OutputScore


class LAC(OutputScore):
    """1 - p, which gives the smallest sets on average if the probabilities are right.

    Reference: Sadinle, Lei and Wasserman (2019), Least Ambiguous Set-Valued Classifiers.
    """

    name = "lac"
    tasks = ("classification",)

    def fit(self, outputs: Floats, row: Ints) -> Floats:
        return 1.0 - outputs
