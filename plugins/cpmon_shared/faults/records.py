"""What is kept of each input, and of each kind of fault that it may have."""

import numpy as np

NULL, SENTINEL, STUCK, UNKNOWN, FAR, TINY, PILED = KINDS = tuple(range(7))
"""The kinds of fault. Where an input shows several, the first describes it best."""

PROVEN = 30
"""An input must have changed this often before it can be called stuck."""
TICK = 256
"""Every so many rows, ranges and usual shares move back towards the reference, and rare new categories become known."""
WORDS = 128
"""Known categories are bits in so many words. Where there are too many for them, all values come to look known."""

COLUMN = np.dtype(
    [
        ("low", "f8"),  # the range of its sound values, which follows trends
        ("high", "f8"),
        ("small", "f8"),  # a magnitude far below those of its sound values
        ("last", "f8"),
        ("mark", "f8"),  # a recent value, which should not come again soon if nearly all differ
        ("changes", "i8"),  # how often a live value differed from the one before
        ("run", "i4"),  # how many rows have had the last value
        ("busy", "?"),  # whether any account holds evidence
        ("distinct", "?"),  # whether nearly all reference values differ
        ("scaled", "?"),  # whether it has a unit, as categories and probabilities have not
        ("first", "i4"),  # its place among the features, and how many they are: 0 for the model's output
        ("width", "i4"),
        ("bits", "i4"),  # its place among the categorical inputs, or -1
        ("reference_changes", "i4"),
        ("longest", "i4"),  # its longest sound run, which had the value `rest`
        ("second", "i4"),  # the longest of any other value
        ("null_run", "i4"),
        ("longest_null", "i4"),
        ("rest", "f8"),
        ("reference_low", "f8"),
        ("reference_high", "f8"),
        ("core_low", "f8"),  # nine reference values in ten lie between these
        ("core_high", "f8"),
        ("in_core", "f8"),  # while its scale is off: the share of its other values that lie there
    ],
    align=True,
)

ACCOUNT = np.dtype(
    [
        ("time", "f8"),  # the time and the position of the first odd value
        ("position", "i8"),
        ("began", "i8"),  # and how many rows had been inspected before it
        ("value", "f8"),  # the latest odd value
        ("least", "f4"),  # the range of the odd values
        ("most", "f4"),
        ("score", "f4"),  # odd values beyond the tolerated share; once it is open, sound values instead
        ("odd", "f4"),
        ("seen", "f4"),
        ("usual", "f4"),  # the share of odd values in sound traffic
        ("reference", "f4"),  # and in the reference
        ("quiet", "i4"),  # rows since it was found to be repaired
        ("repaired", "f8"),  # and the time of that
        ("ended", "i8"),  # how many rows had been inspected when it last ended
        ("spells", "i2"),  # how often it has been open
        ("open", "?"),
    ],
    align=True,
)

CLOCK = np.dtype([("rows", "i8"), ("time", "f8"), ("position", "i8"), ("grouped", "?")], align=True)
"""How many rows have been inspected, and the last of them."""
