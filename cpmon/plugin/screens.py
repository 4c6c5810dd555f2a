"""What a policy may put before its methods, to keep rows with broken inputs away from them."""

from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

from cpmon.engine.block import Block
from cpmon.engine.jit import Bools, Floats
from cpmon.engine.state import Stateful

if TYPE_CHECKING:
    from cpmon.plugin.kinds import Setup


class Screened(NamedTuple):
    """The events that a screen holds back, and the fit and the threshold of each. A label's fit is that issued."""

    mask: Bools
    fit: Floats
    threshold: Floats


class Screen(Stateful):
    """Holds back some predictions and their labels, and makes their sets itself. Their regime is `adversarial`.

    No score, detector or method sees those events. The guard does.
    """

    name: ClassVar[str]
    """What the results give as the method of those rows."""
    why: ClassVar[str] = ""
    alarm: dict[str, Any] | None = None
    """While it holds rows back: an explanation, as a detector gives."""

    def __init__(self, setup: "Setup") -> None:
        self.setup = setup

    def calibrate(self, block: Block, per_class: bool, legacy: dict[str, Any] | None) -> None:
        """Take the calibration rows, and the `legacy` of the screen of the calibration or version before."""

    def legacy(self) -> dict[str, Any]:
        """Return the state that a successor should start from."""
        return {}

    def run(self, block: Block) -> tuple[int, Screened | None]:
        """Take events, and stop after one that raises or ends the alarm. Returns how many, and those held back."""
        raise NotImplementedError
