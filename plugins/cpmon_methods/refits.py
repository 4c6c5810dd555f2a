"""When an estimate is renewed: at a fixed count of predictions, so that it is as prompt without labels."""

from cpmon.plugin import Block, Bools, Ints, kernel

EVERY = 128


def due(block: Block) -> bool:
    """Whether the block starts with a prediction before which to refit."""
    return bool(block.row[0] % EVERY == 0 and not block.is_label[0])


def span(block: Block) -> int:
    """Return how many events come before the next such prediction."""
    return _span(block.is_label, block.row)


@kernel
def _span(is_label: Bools, row: Ints) -> int:
    for i in range(1, len(row)):
        if row[i] % EVERY == 0 and not is_label[i]:
            return i
    return len(row)
