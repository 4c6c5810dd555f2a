"""A method that works one event at a time, without arrays."""

from cpmon.plugin import Event, Guarantee, OnlineMethod


class Cautious(OnlineMethod):
    """Raises the threshold after each miss, and lowers it a little after each hit."""

    name = "cautious"
    state = ("offset",)
    guarantee = Guarantee("In the long run the miss rate is at most alpha.", "Scores and delays are bounded.")
    offset = 0.0

    def predict(self, event: Event) -> float:
        return event.threshold + self.offset

    def update(self, event: Event) -> None:
        self.offset += 0.05 * (bool(event.missed) - self.setup.alpha)
