"""The inputs that the detector and `auto`'s density ratio watch: every feature, and after them the model's output."""

import numpy as np

from cpmon.plugin import Array, Block, Bools, Floats, Setup, kernel, read_only
from cpmon_shared import bins


def described(setup: Setup) -> tuple[tuple[str, ...], Bools]:
    """Return their names, and which of them are categories."""
    names, categorical = bins.outputs_of(setup)
    return (*setup.features, *names), np.concatenate([setup.categorical, categorical])


def values(block: Block) -> Array:
    return read_only(_joined(block.features, block.outputs))


@kernel
def _joined(features: Array, outputs: Floats) -> Array:
    count, classify = features.shape[1], outputs.shape[1] > 1
    joined = np.empty((len(features), count + 1 + classify), np.float32)
    for i in range(len(features)):
        for j in range(count):
            joined[i, j] = features[i, j]
        top = 0
        for k in range(outputs.shape[1]):
            top = k if outputs[i, k] > outputs[i, top] else top
        joined[i, count] = min(max(outputs[i, top], -1e38), 1e38)
        if classify:
            joined[i, count + 1] = top
    return joined
