"""An observer, whose figure is exported as the gauge cpmon_streak_longest."""

from cpmon.plugin import OWN, Issued, Observer, hookimpl


class Streak(Observer):
    """Counts the labels in a row that the monitor's sets have missed."""

    name = "streak"
    state = ("current", "longest")
    gauges = {"longest": "The most labels in a row that were missed."}
    current = longest = 0

    @hookimpl
    def observe(self, issued: Issued) -> None:
        for missed in issued.missed[issued.weight > 0, OWN]:
            self.current = self.current + 1 if missed else 0
            self.longest = max(self.longest, self.current)

    def report(self) -> dict[str, int]:
        return {"longest": self.longest}
