"""Fixed-size keys for ids, and seeded random numbers, from one bit mixer.

Keys are stored with the state, so the values that this module returns must never change.
"""

import numpy as np

from cpmon.engine.jit import Array, Floats, Ints, kernel, scan

_GOLDEN = np.uint64(0x9E3779B97F4A7C15)
_TO_52_BITS = np.uint64(12)


@scan
def mix(bits: np.uint64) -> np.uint64:
    """Scramble 64 bits, one to one, with the constants of SplitMix64."""
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return bits ^ (bits >> np.uint64(31))


@scan
def key_of(text: bytes | Array, start: int, stop: int) -> tuple[float, float]:
    """Hash `text[start:stop]` to 104 bits, held exactly by two floats."""
    first = np.uint64(stop - start) * _GOLDEN
    second = ~first
    for offset in range(start, stop, 8):
        word = np.uint64(0)
        for position in range(offset, min(offset + 8, stop)):
            word = (word << np.uint64(8)) | np.uint64(text[position])
        first = mix(first ^ word)
        second = mix(second + word * _GOLDEN)
    return float(first >> _TO_52_BITS), float(second >> _TO_52_BITS)


@kernel
def keys_of(text: Array, lengths: Ints) -> Floats:
    """Hash the ids that are laid end to end in `text`. An empty id has no key, which NaN marks."""
    keys = np.empty((len(lengths), 2))
    start = 0
    for i, length in enumerate(lengths):
        keys[i, 0], keys[i, 1] = key_of(text, start, start + length) if length else (np.nan, np.nan)
        start += length
    return keys


@scan
def uniform(seed: int, row: int) -> float:
    """Return a number in (0, 1) that depends on the seed and the row alone, and so not on any cut."""
    bits = mix(mix(np.uint64(seed) + _GOLDEN) + np.uint64(row) * _GOLDEN)
    return (float(bits >> _TO_52_BITS) + 0.5) / 2.0**52


@kernel
def uniforms(seed: int, rows: Ints) -> Floats:
    """Return `uniform` of each row."""
    draws = np.empty(len(rows))
    for i, row in enumerate(rows):
        draws[i] = uniform(seed, row)
    return draws


@scan
def digest(value: float, field: int) -> np.uint64:
    """Hash one field; the sum over fields hashes a row. All NaN are alike, and so are 0 and -0."""
    bits = np.uint64(1) if np.isnan(value) else np.float64(value + 0.0).view(np.uint64)
    return mix(bits + np.uint64(field) * _GOLDEN)
