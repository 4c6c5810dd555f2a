"""The estimate of coverage before labels come, and its incident."""

import numpy as np
import polars as pl
import pytest
from scipy.special import expit

import cpmon
from cpmon.plugin import Observer, hookimpl
from cpmon.report import incidents
from traffic import without_examples

START, STEP = 1_700_006_400.0, 300.0


def rows(count, first=0, shift=0.0, harmless=0.0, noise=1.0, classify=False):
    """Errors grow with `x_hard`, which `shift` moves. `harmless` moves another input, and `noise` the outcomes."""
    rng = np.random.default_rng([first % 2**32, count])
    hard, other, signal = rng.normal(size=(3, count))
    hard, id = hard + shift, first + np.arange(count)
    columns = {"id": id, "timestamp": START + STEP * id, "x_hard": hard, "x_other": other + harmless}
    if classify:
        yes = (signal > 0) ^ (rng.random(count) < noise * 0.4 * expit(3 * hard - 2))
        return pl.DataFrame(columns | {"p_yes": expit(3 * signal), "label": np.where(yes, "yes", "no")})
    error = noise * np.exp(0.5 * hard) * rng.normal(size=count)
    return pl.DataFrame(columns | {"prediction": signal, "label": signal + error})


def calibrated(classify=False, **settings):
    monitor = cpmon.Monitor(**{"method": "split"} | settings)
    monitor.calibrate(rows(3000, -3000, classify=classify))
    return monitor


def status(monitor):
    summary = monitor.status()
    assert not [note for note in summary["notes"] if "observer" in note]
    return summary


def estimates(summary):
    return [each for each in summary["incidents"] if each["kind"] == "estimate"]


def covered(answers, frame):
    if "set" in answers.columns:
        return np.mean(
            [y in found for y, found in zip(frame["label"], answers["set"].to_list(), strict=True)]
        )
    return ((answers["lower"] <= frame["label"]) & (frame["label"] <= answers["upper"])).mean()


@pytest.mark.parametrize("classify", [False, True])
def test_harder_inputs_are_estimated_and_dated_without_labels(classify):
    monitor, harder = calibrated(classify), rows(1500, 1000, shift=1, classify=classify)
    monitor.predict(rows(1000, classify=classify).drop("label"))
    before = status(monitor)
    assert before["estimate"]["coverage"] == pytest.approx(0.9, abs=0.015)
    assert not before["incidents"]

    truth = covered(monitor.predict(harder.drop("label")), harder)
    summary = status(monitor)
    estimate, [incident] = summary["estimate"], summary["incidents"]
    assert estimate["low"] < truth < estimate["high"] < 0.86
    assert estimate["coverage"] == pytest.approx(truth, abs=0.04)
    assert estimate["rows"] == 1000
    assert (summary["verdict"], incident["kind"], incident["closed"]) == ("at_risk", "estimate", None)
    assert abs(incident["since_row"] - 1000) < 60
    assert "cannot see a change in the outcomes alone" in incident["what"]
    assert "on the latest predictions" in incidents.verified(summary)["Estimate"]
    gauges = {each["name"]: each["value"] for each in summary["gauges"]}
    assert [gauges[f"estimate_{key}"] for key in ("coverage", "low", "high")] == [*estimate.values()][:3]


@pytest.mark.parametrize("change", [{"harmless": 2}, {"shift": -1}, {"noise": 3}])
def test_other_changes_open_nothing(change):
    monitor = calibrated()
    monitor.record(rows(2000, **change).drop("label"))
    summary = status(monitor)
    assert not estimates(summary)
    assert summary["estimate"]["coverage"] > 0.87


def test_labels_bring_a_change_in_the_outcomes_into_the_estimate_but_not_its_incident():
    monitor = calibrated()
    monitor.record(rows(5000, noise=2))
    summary = status(monitor)
    assert summary["estimate"]["coverage"] == pytest.approx(
        summary["methods"]["baseline"]["coverage"], abs=0.03
    )
    assert [each["kind"] for each in summary["incidents"]] == ["coverage"]


@pytest.mark.parametrize("end", ["the inputs return", "labels show that it holds", "a new calibration"])
def test_the_incident_closes(end):
    monitor = calibrated()
    monitor.record(rows(1000, shift=1).drop("label"))
    assert [each["closed"] for each in estimates(status(monitor))] == [None]
    if end == "the inputs return":
        monitor.record(rows(400, 1000).drop("label"))
    elif end == "a new calibration":
        monitor.calibrate(rows(2000, -9000, shift=1))
        monitor.record(rows(400, 1000, shift=1).drop("label"))
    else:
        monitor.record(rows(4000, 1000, shift=1, noise=0.6))
    [incident] = estimates(status(monitor))
    assert incident["closed"]


def test_an_open_coverage_incident_is_enough():
    monitor = calibrated()
    monitor.record(rows(1000, noise=2))
    monitor.record(rows(1000, 1000, shift=1, noise=2))
    assert [each["kind"] for each in status(monitor)["incidents"]] == ["coverage"]


class Broken(Observer):
    name = "broken"

    @hookimpl
    def restart(self, part, calibration):
        if not self.setup.incidents.listed:
            self.setup.incidents.open("data", "An input is broken.", topic="data")


def test_a_data_incident_explains_it_and_leaves_the_range_open():
    monitor = calibrated(observers=["broken"], plugins=[Broken])
    monitor.record(rows(1000, shift=1).drop("label"))
    summary = status(monitor)
    assert not estimates(summary)
    assert (summary["estimate"]["low"], summary["estimate"]["high"]) == (0, 1)


@pytest.mark.slow
@pytest.mark.parametrize("method", ["split", "auto"])
@pytest.mark.parametrize("timed", [False, True])
@pytest.mark.parametrize(
    "fault",
    [
        {"x_main": 0.0},
        {"x_main": pl.when(pl.col("id") % 2 == 0).then("x_main")},
        {"x_minor": pl.col("x_minor") + 50},
        {"x_other": 0.0},
    ],
)
def test_the_cost_of_a_broken_input_is_estimated_before_its_labels(fault, timed, method):
    def modelled(frame):
        return frame.with_columns(
            prediction=4 * pl.col("x_main").fill_null(0) + pl.col("x_minor").clip(-1, 1)
        )

    rng = np.random.default_rng(0)
    log = modelled(rows(7000).with_columns(x_main=rng.normal(size=7000), x_minor=rng.normal(size=7000)))
    log = log.with_columns(label=pl.col("prediction") + rng.normal(size=7000)).drop(
        ["timestamp"] * (not timed)
    )
    monitor, broken = cpmon.Monitor(method=method), modelled(log[5000:].with_columns(**fault))
    monitor.calibrate(log[:2000])
    monitor.predict(log[2000:5000])
    truth = covered(monitor.predict(broken.drop("label"))[1000:], broken[1000:])
    summary = status(monitor)
    assert [each["kind"] for each in summary["incidents"] if each["kind"] != "blind"] == ["data"]
    assert summary["estimate"]["coverage"] == pytest.approx(truth, abs=0.05)


def test_sets_that_widen_by_themselves_are_credited():
    monitor, harder = calibrated(method="weighted"), rows(2000, shift=0.8)
    truth = covered(monitor.predict(harder.drop("label"))[1000:], harder[1000:])
    summary = status(monitor)
    assert summary["estimate"]["coverage"] == pytest.approx(truth, abs=0.04)
    assert all(each["closed"] for each in estimates(summary))


def test_learned_sets_without_labels_are_taken_at_their_aim():
    monitor = calibrated(method="auto")
    monitor.predict(rows(300).drop("label"))
    estimate = status(monitor)["estimate"]
    assert estimate["low"] < 0.8
    assert estimate["coverage"] == 0.9


@pytest.mark.parametrize("outputs", [True, False])
def test_logged_sets_are_estimated_once_they_have_labels(outputs):
    def logged(frame):
        frame = frame.with_columns(lower=pl.col("prediction") - 2, upper=pl.col("prediction") + 2)
        return frame if outputs else frame.drop("prediction")

    monitor, harder = cpmon.Monitor(method="split"), logged(rows(1000, 3000, shift=1))
    monitor.record(logged(rows(50)))
    assert status(monitor)["estimate"] is None
    monitor.record(logged(rows(2950, 50)))
    monitor.record(harder.drop("label"))
    summary = status(monitor)
    assert summary["estimate"]["coverage"] == pytest.approx(covered(harder, harder), abs=0.04)
    assert "the sets that the model serves" in estimates(summary)[0]["what"]


@pytest.mark.slow
def test_cuts_and_a_restart_change_nothing(tmp_path):
    log = pl.concat([rows(1500), rows(1000, 1500, shift=1).with_columns(label=None)])
    whole, cut = calibrated(), calibrated()
    whole.record(log)
    for piece in log.iter_slices(333):
        cut.record(piece)
        cut.save(tmp_path / "state")
        cut = cpmon.Monitor.load(tmp_path / "state")
    one, other = without_examples(status(whole)), without_examples(status(cut))
    assert (one["estimate"], estimates(one)) == (other["estimate"], estimates(other))
    assert len(estimates(one)) == 1


@pytest.mark.slow
def test_groups_and_versions_share_one_estimate():
    def keyed(frame):
        shop, scale = pl.col("id") % 5, 1 + pl.col("id") % 5
        label = pl.col("prediction") + scale * (pl.col("label") - pl.col("prediction"))
        return frame.with_columns(shop=shop, label=label)

    monitor = cpmon.Monitor(method="split", by="shop")
    monitor.calibrate(keyed(rows(5000, -5000)))
    monitor.record(keyed(rows(1000)).drop("label").with_columns(model_version=pl.lit("a")))
    assert not status(monitor)["incidents"]
    monitor.record(keyed(rows(1000, 1000, shift=1)).drop("label").with_columns(model_version=pl.lit("b")))
    assert len(estimates(status(monitor))) == 1


def test_one_group_that_falls_short_is_named():
    monitor = cpmon.Monitor(method="split", by="shop")
    monitor.calibrate(rows(4000, -4000).with_columns(shop=pl.col("id") % 4))
    easy, hard = (rows(2000, shift=shift).with_columns(shop=pl.col("id") % 4) for shift in (0, 1.2))
    monitor.record(
        pl.concat([easy.filter(pl.col("shop") != 2), hard.filter(shop=2)]).sort("id").drop("label")
    )
    summary = status(monitor)
    assert [each["where"] for each in summary["incidents"]] == [[{"column": "shop", "values": ["2"]}]]
    assert [part["group"] for part in summary["parts"] if part["verdict"] == "at_risk"] == ["2"]
    monitor.record(rows(2000, 2000).with_columns(shop=pl.col("id") % 4).drop("label"))
    assert estimates(status(monitor))[0]["closed"]


def test_the_calibration_still_speaks_once_pinned_sets_are_served():
    monitor = calibrated()
    monitor.record(rows(200).drop("label"))
    status(monitor)
    monitor.predict(rows(800, 200, shift=1).drop("label"))
    assert "the sets of split" in estimates(status(monitor))[0]["what"]


@pytest.mark.parametrize("power", [0.6, 1, 2])
def test_a_classifier_that_grows_less_sure_is_believed_however_it_is_tempered(power):
    rng = np.random.default_rng(0)
    odds = np.exp(rng.normal(size=(4000, 10)) * np.repeat([3, 1.5], [3000, 1000])[:, None])
    chances = odds / odds.sum(axis=1, keepdims=True)
    label = [f"c{k}" for k in (chances.cumsum(axis=1) < rng.random((4000, 1))).sum(axis=1)]
    chances = chances**power / (chances**power).sum(axis=1, keepdims=True)
    log = pl.DataFrame({f"p_c{k}": chances[:, k] for k in range(10)} | {"label": label})
    monitor = cpmon.Monitor(method="split")
    monitor.calibrate(log[:3000])
    truth = covered(monitor.predict(log[3000:].drop("label")), log[3000:])
    summary = status(monitor)
    assert summary["estimate"]["low"] < truth < summary["estimate"]["high"] < 0.89
    assert summary["estimate"]["coverage"] == pytest.approx(truth, abs=0.025)


@pytest.mark.slow
@pytest.mark.parametrize("shuffled", [False, True])
def test_an_idle_feature_that_repeats_all_day_does_not_move_the_estimate(shuffled):
    def daily(frame):
        values = np.random.default_rng(0).normal(size=(3, 99))
        return frame.with_columns(**{f"x_day{k}": values[k, frame["id"].to_numpy() // 250] for k in range(3)})

    monitor, found = cpmon.Monitor(method="split"), []
    monitor.calibrate(daily(rows(3000, -3000)).sample(fraction=1, shuffle=shuffled, seed=0))
    for day in range(12):
        monitor.record(daily(rows(1000, 1000 * day).with_columns(id=250 * day)).drop("id", "label"))
        found.append(status(monitor)["estimate"]["coverage"])
    assert found[1:] == pytest.approx([0.9] * 11, abs=0.02)


@pytest.mark.slow
def test_one_bad_week_is_not_expected_again_with_its_month():
    rng, hour = np.random.default_rng(0), np.arange(10_000)
    error = rng.normal(size=len(hour)) * np.where((hour > 2300) & (hour < 2500), 9, 1)
    log = rows(len(hour)).with_columns(x_month=hour // 720 % 10, label=pl.col("prediction") + error)
    monitor = cpmon.Monitor(method="split")
    monitor.calibrate(log[:7200])
    monitor.record(log[7200:].drop("label"))
    assert not estimates(status(monitor))


@pytest.mark.slow
def test_a_wide_vector_does_not_crowd_out_the_other_features():
    def embedded(frame):
        vectors = np.random.default_rng(len(frame)).normal(size=(len(frame), 400))
        return pl.DataFrame({"x_a": vectors}).hstack(frame)

    monitor = cpmon.Monitor(method="split")
    monitor.calibrate(embedded(rows(3000, -3000)))
    monitor.record(embedded(rows(1000, shift=1)).drop("label"))
    assert status(monitor)["estimate"]["high"] < 0.87


@pytest.mark.slow
@pytest.mark.parametrize("moved", [[0], [1], [3], [0, 1, 2, 3]])
def test_a_grouped_replay_ends_as_a_live_monitor_does(moved):
    easy, hard = (rows(12_000, shift=shift).with_columns(shop=pl.col("id") % 4) for shift in (0, 1.2))
    late = pl.col("shop").is_in(moved) & (pl.col("id") >= 8000)
    log = pl.concat([easy.filter(~late), hard.filter(late)]).sort("id").drop("label")
    calibration = rows(4000, -4000).with_columns(shop=pl.col("id") % 4)
    monitor = cpmon.Monitor(method="split", by="shop")
    monitor.calibrate(calibration)
    monitor.predict(log)
    live = status(monitor)
    replayed = cpmon.replay(log, calibration=calibration, method="split", by="shop").summary
    assert replayed["estimate"]["coverage"] == pytest.approx(live["estimate"]["coverage"], abs=0.02)
    where = [{"column": "shop", "values": [str(moved[0])]}] * (len(moved) == 1)
    for summary in (live, replayed):
        assert [(each["where"], each["closed"]) for each in estimates(summary)] == [(where, None)]
