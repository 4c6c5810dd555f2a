"""The policy that lets the method made for the regime issue the set."""

from cpmon.plugin import Choice, Guarantee, Options, Policy, Schema

WINDOW = 1000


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
    guarantee = Guarantee(
        "Any T consecutive labels hold at most alpha T + 2 D + 25 misses.",
        "None on the data. At most D predictions await their label, and each label is one of the classes.",
    )

    @classmethod
    def choices(cls, options: AutoOptions, alpha: float, schema: Schema) -> list[Choice]:
        sliding = {"window": WINDOW}
        return [
            Choice(options.stationary, sliding, "the calibration data fit the traffic"),
            Choice(options.covariate_shift, sliding, "reweighting the scores makes up for moved inputs"),
            Choice(options.adversarial, sliding, "it allows for a share of rows that are far out"),
            Choice(options.drift, sliding, "it follows the misses as they come"),
        ]
