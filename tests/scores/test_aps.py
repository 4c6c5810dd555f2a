import itertools

import numpy as np
import pytest

import cpmon
from cpmon.plugin import Block, Setup, uniform
from cpmon_scores.aps import APS, RAPS, SAPS
from traffic import arrivals, events_of, log, send

NAMES = ("aps", "raps", "saps")


def scores(plugin, probabilities, seed=0, **options):
    """Return the score of every class, and each row's uniform number."""
    outputs = np.array(probabilities, float)
    count, rows = len(outputs), np.arange(len(outputs))
    setup = Setup(0.1, seed, True, tuple(map(str, range(outputs.shape[1]))), (), np.zeros(0, bool))
    nothing = np.zeros((count, 0))
    block = Block(
        np.zeros(count, bool), rows, rows, np.full(count, np.nan), outputs, nothing, nothing, nothing
    )
    return plugin(setup, plugin.Options(**options)).score(block), np.array([uniform(seed, i) for i in rows])


def rows_of(probabilities, labels):
    return {f"p_{k}": column for k, column in enumerate(np.transpose(probabilities))} | {"label": labels}


def test_each_equals_its_definition():
    p = np.random.default_rng(0).dirichlet(np.ones(12), 50)
    higher = p[:, None, :] > p[:, :, None]
    above, rank, top = (higher * p[:, None, :]).sum(axis=2), higher.sum(axis=2) + 1, p.max(axis=1)[:, None]
    aps, u = scores(APS, p, seed=5)
    u = u[:, None]
    assert aps == pytest.approx(above + u * p)
    raps, _ = scores(RAPS, p, seed=5, penalty=0.3, free_ranks=2)
    assert raps == pytest.approx(above + u * p + 0.3 * np.maximum(rank - 2, 0))
    saps, _ = scores(SAPS, p, seed=5, rank_weight=0.2)
    assert saps == pytest.approx(np.where(rank == 1, u * top, top + (rank - 2 + u) * 0.2))


def test_tied_classes_count_as_one():
    p = [[0.2, 0.5, 0.2, 0.1]]
    (aps,), (u,) = scores(APS, p)
    assert aps == pytest.approx([0.5 + 0.4 * u, 0.5 * u, 0.5 + 0.4 * u, 0.9 + 0.1 * u])
    assert scores(RAPS, p, penalty=1, free_ranks=1)[0][0] - aps == pytest.approx([2, 0, 2, 3])
    saps = scores(SAPS, p, rank_weight=1)[0][0]
    assert saps == pytest.approx([0.5 + 2 * u, 0.5 * u, 0.5 + 2 * u, 2.5 + u])


@pytest.mark.parametrize("plugin", [APS, RAPS, SAPS])
def test_the_order_of_the_classes_changes_nothing(plugin):
    rng = np.random.default_rng(1)
    p, order = rng.multinomial(20, np.full(40, 1 / 40), 30) / 20, rng.permutation(40)
    assert (scores(plugin, p)[0][:, order] == scores(plugin, p[:, order])[0]).all()


def test_an_impossible_class_scores_one_whatever_the_others_add_up_to():
    fit, _ = scores(APS, [[0.4, 0.3, 0], [0.9, 0.8, 0], [1, -1e-9, 0], [0, 0, 0]])
    assert fit[:, 2].tolist() == [1] * 4
    assert fit.max() == 1


@pytest.mark.parametrize("score", NAMES)
def test_a_certain_prediction_never_gets_the_other_classes(score):
    rows = rows_of([[1, 0, 0]] * 3000, [0] * 3000)
    result = cpmon.replay(rows, warmup=1000, method="split", score=score)
    assert {tuple(each) for each in result.rows["set"].to_list()} == {(), ("0",)}
    assert result.summary["coverage"] == pytest.approx(0.9, abs=0.03)


@pytest.mark.parametrize("score", NAMES)
def test_a_binary_model_with_one_probability_is_covered(score):
    rng = np.random.default_rng(2)
    p = rng.random(10_000)
    rows = {"p_yes": p, "label": np.where(rng.random(len(p)) < p, "yes", "no")}
    summary = cpmon.replay(rows, warmup=5000, method="split", score=score).summary
    assert summary["coverage"] == pytest.approx(0.9, abs=0.015)
    assert 1 < summary["mean_size"] < 1.6


def test_true_probabilities_cover_easy_hard_and_tied_rows_alike():
    rng = np.random.default_rng(3)
    kinds = np.array([[0.97, 0.02, 0.01, 0], [0.4, 0.3, 0.2, 0.1], [0.25] * 4, [0.5, 0.5, 0, 0]])
    kind = rng.integers(0, 4, 40_000)
    rows = rows_of(kinds[kind], rng.multinomial(1, kinds[kind]).argmax(axis=1))
    covered = cpmon.replay(rows, warmup=20_000, method="split", score="aps").rows["covered"].to_numpy()
    assert [covered[kind[20_000:] == k].mean() for k in range(4)] == pytest.approx([0.9] * 4, abs=0.015)


@pytest.mark.parametrize("score", NAMES)
def test_the_randomness_follows_the_seed_and_not_the_cuts(score):
    rows = log("classification", 300)
    events = events_of(rows[100:], arrivals(200, "random"))

    def run(seed, sizes):
        monitor = cpmon.Monitor(method="aci", score=score, seed=seed)
        monitor.calibrate(rows[:100])
        return send(monitor, events, sizes)

    assert run(1, None) == run(1, itertools.cycle([50, 3]))
    assert run(1, None) != run(2, None)
