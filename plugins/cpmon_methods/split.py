"""Split conformal prediction."""

from cpmon.plugin import Guarantee, Method


class Split(Method):
    """The threshold is the ceil((n + 1)(1 - alpha))-th smallest of n calibration scores.

    It overrides no hook. With fewer than 1 / alpha - 1 scores the set is everything.

    >>> import cpmon
    >>> monitor = cpmon.Monitor(method="split")
    >>> _ = monitor.calibrate({"prediction": [0] * 19, "label": range(1, 20)})
    >>> one = monitor.predict_one({"prediction": 100})
    >>> one.lower, one.upper
    (82.0, 118.0)

    Reference: Papadopoulos, Proedrou, Vovk and Gammerman (2002), Inductive Confidence Machines for Regression.
    """

    name = "split"
    guarantee = Guarantee(
        "Coverage is at least 1 - alpha, on average over calibration sets.",
        "Calibration and live rows are exchangeable.",
    )
