"""A short, seeded run of what `fuzz.py` runs at length."""

import random

import pytest

from logs import fuzz


@pytest.mark.slow
@pytest.mark.parametrize("name", fuzz.TARGETS)
def test_damaged_input_gives_rows_or_an_input_error(name):
    rng, target = random.Random(0), fuzz.TARGETS[name]
    seeds = fuzz.seeds(target)
    for _ in range(150):
        data, other = rng.choice(seeds), rng.choice(seeds)
        cut, start = rng.randrange(2, len(data)), rng.randrange(len(other))
        target(data[:cut] + other[start : start + rng.randrange(9)] + data[cut + rng.randrange(4) :])
