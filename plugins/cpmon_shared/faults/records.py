"""What is kept of each input, and of each kind of fault that it may have."""

import numpy as np

NULL, SENTINEL, STUCK, UNKNOWN, RESHAPED, FAR, TINY, PILED = KINDS = tuple(range(8))
"""The kinds of fault. Where an input shows several, the first describes it best."""

PROVEN = 30
"""An input must have changed this often before it can be called stuck."""
TICK = 256
"""Every so many rows, ranges and usual shares move back towards the reference, and rare new categories become known."""
WORDS = 128
"""Known categories are bits in so many words. Where there are too many for them, all values come to look known."""
STRETCH, CUTS = 64, 9
"""So many rows at a time are compared with the reference, at so many of its quantiles."""
CUT, SHARE, MASS, LEAN = range(4)
"""An input's shape: those quantiles, and the shares of the reference that lie up to each, and at it.
`LEAN` is how much more of the recent stretches lies up to each."""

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
        ("excused", "?"),  # whether the traffic has moved during its present run, which may explain that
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
        ("common", "f8"),  # the commonest value of the reference, its share, and that of the next
        ("common_share", "f4"),
        ("runner_up", "f4"),
        ("spread", "f4"),  # the reference's standard deviation
        ("log_size", "f4"),  # and the mean and the deviation of the logarithms of its magnitudes
        ("log_spread", "f4"),
        ("swing", "f4"),  # the furthest that a sound stretch's mean logarithm has been from that mean
        ("step", "f4"),  # and the furthest among the latest unlike stretches
        ("distance", "f4"),  # how far the last stretch is from the reference
        ("bar", "f4"),  # while it is reshaped: the distance below which it has been repaired
        ("pile", "f4"),  # a rare value that was common in the last stretch
        ("gone", "f4"),  # while it has new categories: one that no longer comes
        ("partner", "i4"),  # the input that it has been swapped with, or -1
        ("steady", "i4"),  # how many stretches have been like the reference
        ("unlike", "i2"),  # how many of the latest have not
        ("moves", "i2"),  # and how often that has lasted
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

CLOCK = np.dtype(
    [
        ("rows", "i8"),  # how many have been inspected
        ("time", "f8"),  # the last of them
        ("position", "i8"),
        ("middle", "f8"),  # and the one in the middle of the latest stretch
        ("middle_position", "i8"),
        ("grouped", "?"),
    ],
    align=True,
)
