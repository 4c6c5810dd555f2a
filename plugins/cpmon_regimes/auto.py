"""The policy that lets the method made for the regime issue the set."""

from cpmon.plugin import Choice, Guarantee, Options, Policy, Schema

WINDOW = 1000
DRIFT = {"window": 4 * WINDOW, "gammas": (0.001, 0.002, 0.004), "patience": 20, "leeway": 3}
"""The learned score already follows the drift, so the level takes small steps. The window is long, or a burst of
misses would widen the sets a second time after the score had made up for it."""


class AutoOptions(Options):
    """The method for each regime."""

    stationary: str = "split"
    covariate_shift: str = "weighted"
    adversarial: str = "lp_robust"
    drift: str = "dtaci"


class Auto(Policy):
    """Picks a method for each regime. Installing a plugin never changes its table; an option does."""

    name = "auto"
    Options = AutoOptions
    score = "learned"
    guarantee = Guarantee(
        "Any T consecutive labels hold at most alpha T + 80 sqrt(alpha (1 - alpha)) + 4 D + 1 misses.",
        "Each label is one of the classes, and at most D others arrive between its prediction and itself.",
    )

    @classmethod
    def choices(cls, options: AutoOptions, alpha: float, schema: Schema) -> list[Choice]:
        sliding = {"window": WINDOW, "finite": True}
        cautious = sliding | {"cautious": True}
        return [
            Choice(options.stationary, sliding, "the calibration data fit the traffic"),
            Choice(options.covariate_shift, cautious, "reweighting the scores makes up for moved inputs"),
            Choice(options.adversarial, sliding, "it allows for a share of rows that are far out"),
            Choice(options.drift, DRIFT, "it follows the misses as they come"),
        ]
