"""The serving side of `rscp`: a model's outputs on noised inputs. It imports NumPy alone."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from cpmon import InputError

PREDICTION, PROBABILITY, SIGMA, DRAWS = "noised_prediction", "noised_p_", "noised_sigma", "noised_draws"


def noised_columns(classes: Sequence[object]) -> list[str]:
    """Return the names of the noised outputs: one for each class, or else that of a regression."""
    return [f"{PROBABILITY}{name}" for name in classes] or [PREDICTION]


def noised_outputs(
    model: Callable[[NDArray[Any]], ArrayLike],
    inputs: ArrayLike,
    *,
    sigma: float,
    classes: Sequence[object] = (),
    draws: int = 1,
    batch_size: int = 1024,
    rng: np.random.Generator | None = None,
) -> dict[str, NDArray[np.float64]]:
    """Call the model on inputs with Gaussian noise, and return the columns to log beside its outputs.

    `inputs` has one entry per row, of any shape. `model` takes up to `batch_size` of them, and returns a
    number for each, or a probability for each of `classes`. For a binary model that gives one probability,
    name only its class. The outputs of several `draws` are averaged, which is for the variant `smoothed`. A
    row with an input that is not finite gets NaN, and is not shown to the model.

    The noise is seeded from the operating system at every call, when the inputs are already fixed. `rng` is
    for experiments: whoever can predict it is not bound by the certificate.

    >>> columns = noised_outputs(lambda x: x.sum(axis=1), [[1, 2], [3, 4]], sigma=1e-6)
    >>> columns["noised_prediction"].round(3).tolist()
    [3.0, 7.0]
    """
    if not (0 < sigma < math.inf and draws >= 1 and batch_size >= 1):
        raise InputError(
            f"give sigma above 0, and draws and batch_size of at least 1, not {sigma}, {draws}, {batch_size}"
        )
    clean = np.asarray(inputs)
    if clean.ndim == 0 or clean.dtype.kind not in "biuf":
        raise InputError("noise can only be added to numbers; give inputs as an array with one entry per row")
    names = noised_columns(classes)
    rng = rng or np.random.default_rng()
    usable = np.isfinite(clean).all(axis=tuple(range(1, clean.ndim)))
    rows, totals = np.flatnonzero(usable), np.zeros((len(clean), len(names)))
    for start in range(0, len(rows) * draws, batch_size):
        batch = rows[np.arange(start, min(start + batch_size, len(rows) * draws)) // draws]
        noised = clean[batch] + rng.normal(0, sigma, (len(batch), *clean.shape[1:]))
        outputs = np.asarray(model(noised.astype(clean.dtype) if clean.dtype.kind == "f" else noised), float)
        if (outputs := outputs[:, None] if outputs.ndim == 1 else outputs).shape != (len(batch), len(names)):
            wanted = (
                f"a probability for each of {', '.join(map(str, classes))}" if len(classes) else "a number"
            )
            raise InputError(
                f"the model returned shape {outputs.shape} for {len(batch)} rows; each row needs {wanted}"
            )
        np.add.at(totals, batch, outputs)
    totals[~usable] = np.nan
    settings = {SIGMA: np.full(len(clean), float(sigma)), DRAWS: np.full(len(clean), float(draws))}
    return dict(zip(names, totals.T / draws, strict=True)) | settings
