"""A part's whole life in a bounded number of buckets, for charts. Buckets double in length as rows come."""

import numpy as np

from cpmon.engine.jit import Array, scan
from cpmon.engine.sets import METHODS

BUCKETS = 256
FIRST_SHIFT = 2
"""A bucket holds 2 ** shift predictions."""

BUCKET = np.dtype(
    [
        *((name, "f8", len(METHODS)) for name in ("issued", "infinite", "size", "labels", "misses")),
        ("time", "f8"),  # of the bucket's first prediction
        ("others", "i8"),  # how many predictions other versions had made before it
        ("example", "f8", 3),  # lower, upper and label of the first prediction whose label came
        ("examples", "i8"),
    ]
)


@scan
def halve(buckets: Array, blank: Array) -> None:
    """Merge each two buckets into one, and fill the second half with `blank[0]`."""
    for place in range(BUCKETS // 2):
        buckets[place] = buckets[2 * place]
        merged, second = buckets[place], buckets[2 * place + 1]
        for method in range(len(METHODS)):
            merged["issued"][method] += second["issued"][method]
            merged["infinite"][method] += second["infinite"][method]
            merged["size"][method] += second["size"][method]
            merged["labels"][method] += second["labels"][method]
            merged["misses"][method] += second["misses"][method]
        if not merged["examples"]:
            merged["examples"] = second["examples"]
            for j in range(3):
                merged["example"][j] = second["example"][j]
    for place in range(BUCKETS // 2, BUCKETS):
        buckets[place] = blank[0]
