"""The records that both scans of the learned score take."""

from typing import NamedTuple

from cpmon.plugin import Array, Bools, Floats, Ints


class Events(NamedTuple):
    """The arrays of a block that a scan reads. A rehearsal makes its own."""

    is_label: Bools
    slot: Ints
    row: Ints
    label: Floats
    outputs: Floats
    features: Array


class Learners(NamedTuple):
    """All that learns about the model's errors. Saved state holds the arrays in this order."""

    codebook: Floats
    """How each input is turned into a byte."""
    weights: Array
    """The network."""
    memory: Array
    """The codes of the latest labelled rows, which the network goes back to."""
    targets: Array
    """What the network should make of each of those rows."""
    recent: Array
    """One item, with the pace of learning and what the newest labels showed."""
    tables: Array
    """Running means: of the residual by each input's value, or of how often each class came."""
