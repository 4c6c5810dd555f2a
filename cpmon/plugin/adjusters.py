"""What a policy may put behind its methods, to move their thresholds before the guard sees them."""

from typing import TYPE_CHECKING, ClassVar

from cpmon.engine.block import Block
from cpmon.engine.jit import Floats
from cpmon.engine.state import Stateful

if TYPE_CHECKING:
    from cpmon.plugin.kinds import Setup


class Adjuster(Stateful):
    """Moves the threshold of whichever candidate was picked. The candidates never see that, and the guard does.

    It gets all labels of a large batch, where the candidates get a sample.
    """

    name: ClassVar[str]

    def __init__(self, setup: "Setup") -> None:
        self.setup = setup

    def calibrate(self, block: Block) -> None:
        """Take the calibration rows."""

    def run(self, block: Block, fit: Floats, threshold: Floats) -> Floats:
        """Return each event's threshold. The arguments are as those of the hook `threshold_correction`.

        A prediction that the screen holds back has the threshold NaN. Ignore it, and its label.
        """
        raise NotImplementedError
