"""Attacks a digit classifier by projected gradient descent, and compares `split` with `rscp`.

Run `python examples/digits_attack.py`. It needs scikit-learn, which ships the 1,797 images (Alpaydin and
Kaynak, Optical Recognition of Handwritten Digits, UCI Machine Learning Repository).
"""

import warnings

import numpy as np
from sklearn.datasets import load_digits
from sklearn.exceptions import ConvergenceWarning
from sklearn.neural_network import MLPClassifier

import cpmon
from cpmon_methods.smoothing import noised_outputs

DELTA, SIGMA = 0.2, 0.4  # The attacker's Euclidean budget and the noise, for pixels from 0 to 1.
TRAINING, SPLITS = 800, 20
DIGITS = range(10)
METHODS = {
    "split": ("split", {}, 1),
    "rscp": ("rscp", {"delta": DELTA, "sigma": SIGMA}, 1),
    "rscp, smoothed": ("rscp", {"delta": DELTA, "sigma": SIGMA, "variant": "smoothed"}, 256),
}
"""Each method's name, its options, and how many noised copies of an image it takes."""


def train(images, labels, rng):
    """Fit a network with one hidden layer on noised copies of the images."""
    copies = np.tile(images, (40, 1))
    network = MLPClassifier((64,), learning_rate_init=0.003, max_iter=15, random_state=0)
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        return network.fit(copies + rng.normal(0, SIGMA, copies.shape), np.tile(labels, 40))


def gradient(network, images, labels):
    """Return the gradient of 1 - p(label), the score, with respect to the pixels."""
    (first, second), chances = network.coefs_, network.predict_proba(images)
    truth = np.eye(len(DIGITS))[labels]
    at_logits = (chances - truth) * (chances * truth).sum(axis=1, keepdims=True)
    return (at_logits @ second.T * (images @ first + network.intercepts_[0] > 0)) @ first.T


def attack(network, images, labels, rng, sigma=0.0, steps=20):
    """Raise each image's score within the budget. With `sigma`, raise its mean under that noise."""

    def length(vectors):
        return np.linalg.norm(vectors, axis=1, keepdims=True) + 1e-300

    moved = images
    for _ in range(steps):
        noises = rng.normal(0, sigma, (16 if sigma else 1, *images.shape))
        ascent = sum(gradient(network, moved + noise, labels) for noise in noises)
        change = moved + 2.5 * DELTA / steps * ascent / length(ascent) - images
        moved = np.clip(images + change * np.minimum(DELTA / length(change), 1), 0, 1)
    return moved


def serve(network, images, labels, draws, rng):
    """Return the rows that the serving side would log. In production, leave `rng` out."""
    plain = {f"p_{digit}": column for digit, column in enumerate(network.predict_proba(images).T)}
    noised = noised_outputs(network.predict_proba, images, sigma=SIGMA, classes=DIGITS, draws=draws, rng=rng)
    return plain | noised | {"label": labels}


def experiment(methods=METHODS, seed=0):
    """Return each method's coverage and set size, on clean and on attacked images, as means over splits."""
    rng = np.random.default_rng(seed)
    images, labels = load_digits(return_X_y=True)
    training, held_out = np.split(rng.permutation(len(labels)), [TRAINING])
    network = train(images[training] / 16, labels[training], rng)
    images, labels = images[held_out] / 16, labels[held_out]
    # The attacker knows each defence, and aims at what it scores.
    attacked = {
        "split": attack(network, images, labels, rng),
        "rscp": attack(network, images, labels, rng, SIGMA),
    }

    results = {}
    for title, (method, options, draws) in methods.items():
        figures = {"clean": [], "attacked": []}
        for _ in range(SPLITS):
            first, second = np.array_split(rng.permutation(len(labels)), 2)
            calibration = serve(network, images[first], labels[first], draws, rng)
            for traffic, inputs in (("clean", images), ("attacked", attacked[method])):
                log = serve(network, inputs[second], labels[second], draws, rng)
                summary = cpmon.replay(log, calibration=calibration, method=method, options=options).summary
                figures[traffic].append((summary["coverage"], summary["mean_size"]))
        results[title] = {traffic: np.mean(each, axis=0) for traffic, each in figures.items()}
    return results


if __name__ == "__main__":
    print(f"{'':16}{'traffic':10}coverage  classes a set")
    for title, result in experiment().items():
        for traffic, (coverage, size) in result.items():
            print(f"{title:16}{traffic:10}{coverage:8.3f}{size:15.2f}")
