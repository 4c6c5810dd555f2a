"""Nested values mean the same to `Monitor`, `predict_one`, the service and a replay."""

import io

import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal

import cpmon
from cpmon.config import Config
from cpmon.errors import InputError
from cpmon.inputs.rows import read_rows
from cpmon.inputs.tables import to_frame
from cpmon.logs.files import Reader
from cpmon.service.registry import Registry
from cpmon.service.settings import Settings
from serving import send

CALIBRATION, LIVE = 300, 30
CLASSES = ("cat", "dog", "fox")


def features(rng, place):
    """The noise follows the first feature, so the sets show whether it was read."""
    spread, prediction = rng.uniform(0.1, 5), rng.normal()
    vector = None if place == CALIBRATION + 3 else [spread, rng.normal()]
    return {"prediction": [prediction], "x_at": vector, "label": prediction + spread * rng.normal()}


def named_feature(rng, place):
    row = features(rng, place)
    return {"at": row.pop("x_at"), "x_kind": [CLASSES[place % 3]], **row}


def paths(rng, place):
    price = rng.normal()
    return {"result": {"price": price}, "band": [price - 1, price + 1], "label": price + rng.normal()}


def served_bounds(rng, place):
    row = paths(rng, place)
    return {"prediction": row.pop("result")["price"], "Model version": "v1", **row}


def listed(rng, place):
    chances = rng.dirichlet([1, 1, 1])
    score = None if place == CALIBRATION + 3 else chances.tolist()
    return {"score": score, "scored_by": "a", "label": int(rng.choice(3, p=chances))}


def keyed(rng, place):
    row = listed(rng, place)
    return {
        "score": row["score"] and dict(zip(CLASSES, row["score"], strict=True)),
        "label": CLASSES[row["label"]],
    }


BAND = {"lower": "band.0", "upper": "band.1"}
CASES = [
    (features, {"score": "learned"}),
    (named_feature, {"score": "learned", "features": "at,x_kind"}),
    (paths, {"prediction": "result.price", **BAND}),
    (served_bounds, BAND),
    (listed, {"probabilities": "score"}),
    (keyed, {"probabilities": "score"}),
]


def log_of(make):
    rng = np.random.default_rng(0)
    return [{"id": str(place), **make(rng, place)} for place in range(CALIBRATION + LIVE)]


@pytest.mark.slow
@pytest.mark.parametrize(("make", "settings"), CASES)
def test_every_interface_gives_the_same_sets(make, settings, tmp_path):
    log, settings = log_of(make), settings | {"method": "aci"}
    first, live = log[:CALIBRATION], log[CALIBRATION:]
    replayed = cpmon.replay(live, calibration=first, **settings)
    shown = ["set"] if "probabilities" in settings else ["lower", "upper"]
    expected = replayed.rows.select(shown).rows()
    assert len(set(map(str, expected))) > 2

    whole, single = cpmon.Monitor(**settings), cpmon.Monitor(**settings)
    whole.calibrate(pl.DataFrame(first))
    single.calibrate(first)
    assert whole.predict(pl.DataFrame(live)).select(shown).rows() == expected
    assert [tuple(getattr(one, name) for name in shown) for one in map(single.predict_one, live)] == expected
    assert single.status() == whole.status()

    with Registry(tmp_path, Settings(defaults=settings)) as registry:
        send(registry, "calibrate", first)
        calls = [*([row] for row in live[:10]), live[10:]]
        answers = [row for call in calls for row in send(registry, "predict", call)["rows"]]
    assert [tuple(row[name] for name in shown) for row in answers] == expected


@pytest.mark.parametrize(("make", "settings"), CASES)
def test_rows_become_the_frame_of_a_replay_and_then_stay(make, settings):
    log, config = log_of(make), Config(**settings)
    flat = read_rows(log, config)
    assert not any(dtype.is_nested() for dtype in flat.dtypes)
    assert_frame_equal(flat, next(Reader(config).predictions(log)))
    assert read_rows(flat, config) is flat


def test_json_inside_json_is_spread_at_once():
    flat = read_rows([{"x_a": {"b": "[1, 2]"}}], Config())
    assert flat.to_dicts() == [{"x_a.b.0": 1, "x_a.b.1": 2}]


def test_a_matrix_gives_a_feature_for_each_column():
    assert read_rows({"x_at": np.eye(2)}, Config()).to_dict(as_series=False) == {
        "x_at.0": [1, 0],
        "x_at.1": [0, 1],
    }


def test_a_monitor_that_took_a_list_as_one_feature_goes_on_so(monkeypatch):
    log = [row | {"prediction": row["prediction"][0], "Model version": "v1"} for row in log_of(features)]
    with monkeypatch.context() as patch:
        patch.setattr("cpmon.runtime.read_rows", lambda rows, *_: to_frame(rows))
        old, saved = cpmon.Monitor(score="learned", method="aci"), io.BytesIO()
        old.calibrate(log[:CALIBRATION])
        old.save(saved)
        expected = old.predict(log[CALIBRATION:])
    whole, single = (cpmon.Monitor.load(io.BytesIO(saved.getvalue())) for _ in range(2))
    assert_frame_equal(whole.predict(log[CALIBRATION:]), expected)
    assert [single.predict_one(row).upper for row in log[CALIBRATION:]] == expected["upper"].to_list()


def test_a_list_in_place_of_a_number_costs_only_its_row():
    monitor = cpmon.Monitor(method="split")
    monitor.calibrate({"prediction": [0] * 19, "label": range(1, 20)})
    assert monitor.predict([{"prediction": [1, 2]}, {"prediction": [3]}])["upper"].to_list() == [None, 21]
    assert monitor.predict_one({"prediction": [1, 2]}).upper is None


def test_one_long_list_among_many_rows_is_refused():
    with pytest.raises(InputError, match="'x_at'; send fewer"):
        read_rows({"x_at": [[0] * 4000] + [None] * 3000}, Config())


def test_labels_join_by_a_nested_id():
    monitor = cpmon.Monitor(id="request.id", label="outcome.minutes", lower="band.0", upper="band.1")
    monitor.record([{"request": {"id": name}, "band": [0, 2]} for name in "abc"])
    monitor.observe([{"request": {"id": "a"}, "outcome": {"minutes": 1}}])
    monitor.observe_one("b", 3)
    status = monitor.status()
    assert (status["labelled"], status["coverage"], status["pending"]) == (2, 0.5, 1)


@pytest.mark.parametrize(("make", "settings"), CASES)
def test_an_empty_frame_gets_an_empty_answer(make, settings):
    log, monitor = pl.DataFrame(log_of(make)), cpmon.Monitor(method="split", **settings)
    monitor.calibrate(log)
    assert_frame_equal(monitor.predict(log.clear()), monitor.predict(log[-1:]).clear())
