"""What the plugin page promises to methods and detectors."""

import io
import itertools

import numpy as np
import polars as pl
import pytest

import cpmon
from cpmon.plugin import (
    Block,
    Choice,
    Detector,
    Method,
    OnlineMethod,
    Policy,
    Regime,
    Score,
    Weights,
    Window,
    hookimpl,
)
from cpmon.testing import example_rows
from cpmon_methods.aci import ACI

HOOKS = ("weight", "level_update", "threshold_correction")
REGIMES = tuple(Regime.__members__)


def calibrated(rows, **settings):
    monitor = cpmon.Monitor(**settings)
    monitor.calibrate(rows)
    return monitor


def reloaded(monitor, *plugins):
    monitor.save(file := io.BytesIO())
    file.seek(0)
    return cpmon.Monitor.load(file, plugins=plugins)


def spying(note):
    """Return a method that changes nothing, and calls `note` with each hook's name and arguments."""

    class Spy(Method):
        name = "spy"

        @classmethod
        def uses_features(cls, options):
            return True

        def calibrate(self, block, score):
            note("calibrate", block=block, score=score)

        @hookimpl
        def weight(self, block, score, window):
            note("weight", block=block, score=score, window=window)
            return Weights(np.ones(len(block)))

        @hookimpl
        def level_update(self, block, p_value, score, window):
            note("level_update", block=block, p_value=p_value, score=score, window=window)
            return self.setup.alpha

        @hookimpl
        def threshold_correction(self, block, threshold, score, fit, window):
            note(
                "threshold_correction", block=block, threshold=threshold, score=score, fit=fit, window=window
            )
            return threshold

    return Spy


# The window


@pytest.mark.parametrize("capacity", [None, 20, 70], ids=["frozen", "full", "filling"])
@pytest.mark.parametrize("task", ["regression", "classification"])
def test_every_hook_sees_the_window_as_it_was_before_the_block(task, capacity):
    log, seen = example_rows(task, 600).drop("x_kind"), {hook: [] for hook in HOOKS}

    def note(hook, block, window=None, **_):
        if window:
            rows = window.scores.copy(), window.labels.copy(), window.features.copy()
            seen[hook].append((block.row[block.is_label].tolist(), window.size, window.slides, *rows))

    spy = spying(note)
    monitor = calibrated(log[:40], method="spy", options={"window": capacity}, plugins=[spy])
    for start, stop in itertools.pairwise([40, 41, 43, 50, 150, 151, 500, 600]):
        monitor.predict(log[start:stop].drop("label"))
        monitor.observe(log[start:stop].select("id", "label").reverse())
        monitor = reloaded(monitor, spy) if start == 50 else monitor

    features = log.select("x_a", "x_b").to_numpy().astype(np.float32)
    if task == "regression":
        labels = log["label"].to_numpy()
        scores = abs(labels - log["prediction"].to_numpy())
    else:
        labels = np.searchsorted(["a", "b", "c"], log["label"].to_list())
        scores = 1 - log.select("p_a", "p_b", "p_c").to_numpy()[np.arange(len(log)), labels]
    for hook in HOOKS:
        arrived = list(range(40))
        for rows, size, slides, *found in seen[hook]:
            held = arrived[-capacity:] if capacity else arrived[:40]
            assert (size, slides) == (len(held), capacity is not None)
            for values, expected in zip(found, (scores, labels, features), strict=True):
                np.testing.assert_allclose(values, expected[held], atol=1e-12)
            arrived += [40 + row for row in rows]
        assert sorted(arrived) == list(range(600))


def test_a_method_can_spare_the_window_its_features():
    widths = set()

    def note(hook, block, window=None, **_):
        widths.update([(block.features.shape[1], window.features.shape[1])] if window else [])

    spy = spying(note)
    spy.uses_window_features = classmethod(lambda cls, options: False)
    cpmon.replay(example_rows("regression", 100), warmup=50, method="spy", plugins=[spy])
    assert widths == {(3, 0)}


# Read-only arrays


@pytest.mark.parametrize("per", ["pool", "segment", "class"])
@pytest.mark.parametrize("period", [None, 7])
@pytest.mark.parametrize("method", ["spy", "picker"])
def test_every_array_that_a_hook_gets_is_read_only(method, period, per):
    called, writable = set(), set()

    def note(hook, **arguments):
        called.add(hook)
        for name, given in arguments.items():
            arrays = {"": given}
            if isinstance(given, Block):
                arrays = given.arrays()._asdict()
            elif isinstance(given, Window):
                arrays = {each: getattr(given, each) for each in ("scores", "labels", "features")}
            writable.update((hook, name, key) for key, array in arrays.items() if array.flags.writeable)

    class Kept(Score):
        name = "kept"

        def calibrate(self, block):
            note("score's calibrate", block=block)
            return super().calibrate(block)

        @hookimpl
        def score(self, block):
            note("score", block=block)
            return 1 - block.outputs

    class Alternates(Detector):
        name = "alternates"

        def calibrate(self, block, score):
            note("detector's calibrate", block=block, score=score)

        def detect(self, block, score):
            note("detect", block=block, score=score)
            return block.row // 40 % 2, []

    class Picker(Policy):
        name = "picker"

        @classmethod
        def choices(cls, options, alpha, schema):
            return [Choice("spy", {"window": 50}), Choice("spy", idles=True)]

        def select(self, block, regime):
            note("select", block=block, regime=regime)
            return regime

    plugins = [spying(note), Kept, Alternates, Picker]
    for plugin in plugins:
        plugin.period = period
    # Rows that share a timestamp are sampled under a policy, which makes further arrays.
    log = example_rows("classification", 1500).with_columns(timestamp=pl.int_range(pl.len()) // 30)
    settings = {"score": "kept", "detect": True, "detector": ["evidence", "alternates"], "segment": "x_kind"}
    monitor = calibrated(log[:900], method=method, calibrate_per=per, plugins=plugins, **settings)
    monitor.predict(log[900:1200])
    monitor = reloaded(monitor, *plugins)
    for row in log[1200:1300].to_dicts():
        monitor.predict_one(row | {"label": None, "x_kind": "west"})
        monitor.observe_one(row["id"], row["label"])
    monitor.predict(log[1300:])

    others = {"calibrate", "score", "score's calibrate", "detect", "detector's calibrate"}
    assert called == {*HOOKS, *others, *["select"] * (method == "picker")}
    assert writable == set()


def test_writing_to_an_argument_is_the_plugins_error():
    class Writes(Method):
        name = "writes"

        @hookimpl
        def threshold_correction(self, threshold):
            threshold += 1
            return threshold

    with pytest.raises(cpmon.PluginError, match=r"'writes'.*read-only"):
        cpmon.replay(example_rows("regression", 100), warmup=50, method="writes", plugins=[Writes])


# A threshold for each class

OFFSETS = np.array([-0.05, 0.0, 0.08])


class Tilted(Method):
    """Moves each class's threshold from the window's quantile."""

    name, tasks, class_thresholds = "tilted", ("classification",), True

    @hookimpl
    def threshold_correction(self, threshold):
        return threshold[:, None] + OFFSETS


def quantile(rows):
    """The conformal quantile of `lac` at alpha 0.1."""
    scores = sorted(1 - row[f"p_{row['label']}"] for row in rows.to_dicts())
    return scores[-((len(scores) + 1) // 10)]


@pytest.mark.parametrize("per", ["pool", "segment", "class"])
@pytest.mark.parametrize("method", ["tilted", "auto"])
def test_each_class_is_held_to_its_own_threshold(method, per):
    log = example_rows("classification", 900)
    known, live = log[:600], log[600:].drop("label")
    options = dict.fromkeys(REGIMES, "tilted") if method == "auto" else {}
    settings = {"score": "lac", "segment": "x_kind", "calibrate_per": per, "plugins": [Tilted]}
    monitor = calibrated(known, method=method, options=options, **settings)
    rows = monitor.predict(live[:200]).to_dicts() + [
        monitor.predict_one(r)._asdict() for r in live[200:].to_dicts()
    ]

    quantiles = {
        (kind, name): quantile(known.filter(**{"segment": {"x_kind": kind}, "class": {"label": name}}[per]))
        if per != "pool"
        else quantile(known)
        for kind in set(live["x_kind"])
        for name in "abc"
    }
    moved = 0
    for row, result in zip(live.to_dicts(), rows, strict=True):
        gaps = np.array([quantiles[row["x_kind"], name] - (1 - row[f"p_{name}"]) for name in "abc"])
        expected = [name for name, gap in zip("abc", gaps + OFFSETS, strict=True) if gap >= 0]
        assert result["method"] == "tilted"
        assert result["set"] == expected or (method == "auto" and not expected and len(result["set"]) == 1)
        moved += ((gaps >= 0) != (gaps + OFFSETS >= 0)).any()
        if per != "class" and expected:
            assert result["threshold"] == pytest.approx(quantiles[row["x_kind"], "c"] + OFFSETS.max())
    assert moved > 20


def test_an_infinite_threshold_lets_its_class_in_and_the_highest_finite_one_is_shown():
    class Fixed(Tilted):
        @hookimpl
        def threshold_correction(self, block):
            return np.tile([np.inf, 0.5, -np.inf], (len(block), 1))

    log = example_rows("classification", 300)
    rows = cpmon.replay(log, warmup=100, method="tilted", plugins=[Fixed]).rows
    assert rows["set"].to_list() == [["a", "b"] if p >= 0.5 else ["a"] for p in log["p_b"][100:]]
    assert set(rows["threshold"]) == {0.5}


def test_the_guard_judges_the_sets_that_class_thresholds_gave():
    """A method that never lets one class in would miss a third of the labels, and does so when it is pinned."""

    class Blind(Tilted):
        @hookimpl
        def threshold_correction(self, block):
            return np.tile([1.0, 1.0, -1.0], (len(block), 1))

    log, settings = example_rows("classification", 3500), {"warmup": 500, "score": "lac", "plugins": [Blind]}
    assert cpmon.replay(log, method="tilted", **settings).summary["coverage"] < 0.75
    assert cpmon.replay(log, options=dict.fromkeys(REGIMES, "tilted"), **settings).summary["coverage"] > 0.885


# Several detectors


def announcing(name, regime, first, last):
    """Return a detector that names a regime from its first to its last prediction."""

    def detect(self, block, score):
        regimes, changes = np.zeros(len(block), int), []
        for i, row in enumerate(block.row):
            if not block.is_label[i] and row in (first, last + 1):
                self.now = int(regime) if row == first else 0
                changes.append(
                    (i, {"evidence": f"{name} {'begins' if self.now else 'ends'}", "features": []})
                )
            regimes[i] = self.now
        return regimes, changes

    return type(name, (Detector,), {"name": name, "state": ("now",), "now": 0, "detect": detect})


DETECTORS = [announcing("long", Regime.drift, 10, 39), announcing("short", Regime.adversarial, 20, 29)]


@pytest.mark.parametrize("step", [1, 25, 50])
@pytest.mark.parametrize("method", ["split", "auto"])
@pytest.mark.parametrize(
    ("order", "changes"),
    [
        ("long,short", [(10, "drift", "long begins"), (40, "stationary", "long ends")]),
        (
            "short,long",
            [
                (10, "drift", "long begins"),
                (20, "adversarial", "short begins"),
                (30, "drift", "long begins"),
                (40, "stationary", "long ends"),
            ],
        ),
    ],
)
def test_the_first_detector_that_is_not_stationary_names_and_explains(order, changes, method, step):
    log, rows = example_rows("regression", 250), []
    monitor = calibrated(log[:200], method=method, detect=True, detector=order, plugins=DETECTORS)
    for some in log[200:].iter_slices(step):
        rows += monitor.predict(some).to_dicts()
        monitor = reloaded(monitor, *DETECTORS) if len(rows) == 25 else monitor

    listed = monitor.status()["regime_changes"]
    assert [(each["row"], each["regime"], each["evidence"]) for each in listed] == changes
    expected = [["stationary", *(regime for at, regime, _ in changes if at <= row)][-1] for row in range(50)]
    assert [row["regime"] for row in rows] == expected
    assert [each["method"] for each in listed] == [rows[each["row"]]["method"] for each in listed]
    assert rows[15]["method"] == ("dtaci" if method == "auto" else "split")


# Methods under a policy


class Smooths(Method):
    """Issues a running mean of the window's quantiles. One NaN among them would spoil all that follow."""

    name, state, mean = "smooths", ("mean",), 0.0

    def follow(self, threshold, at):
        result = np.zeros(len(threshold))
        for i in np.flatnonzero(at):
            result[i] = self.mean = 0.99 * self.mean + 0.01 * float(threshold[i])
        return result


class WithBlock(Smooths):
    @hookimpl
    def threshold_correction(self, block, threshold):
        return self.follow(threshold, ~block.is_label)


class WithoutBlock(Smooths):
    @hookimpl
    def threshold_correction(self, threshold, score):
        return self.follow(threshold, np.isnan(score))


class ByEvent(OnlineMethod):
    name, state, mean = "smooths", ("mean",), 0.0

    def predict(self, event):
        self.mean = 0.99 * self.mean + 0.01 * event.threshold
        return self.mean


@pytest.mark.slow
@pytest.mark.parametrize("step", [1, 100])
def test_a_correction_with_state_gets_every_threshold_under_auto(step):
    log, late = example_rows("regression", 600), announcing("late", Regime.adversarial, 250, 299)

    def thresholds(plugin, **settings):
        monitor = calibrated(log[:300], score="absolute", plugins=[plugin, late], **settings)
        rows = pl.concat(map(monitor.predict, log[300:].iter_slices(step)))
        return rows.filter(method="smooths")["threshold"].to_list()

    pinned = thresholds(WithBlock, method="smooths", options={"window": 1000})[250:]
    assert len(pinned) == 50
    for plugin in (WithBlock, WithoutBlock, ByEvent):
        assert (
            thresholds(plugin, detector="late", options={"adversarial": "smooths", "within": False}) == pinned
        )


# Subclasses of built-in methods


class Padded(ACI):
    """Adds a hook and some state to those that it inherits."""

    name, state, labels = "padded", (*ACI.state, "labels"), 0

    @hookimpl
    def threshold_correction(self, block, threshold):
        counts = self.labels + np.cumsum(block.is_label)
        self.labels = int(counts[-1])
        return threshold + counts / 1000


def test_a_subclass_keeps_the_hooks_options_and_state_that_it_inherits():
    log, settings = example_rows("regression", 700, change=400), {"options": {"gamma": 0.02}}
    plain = calibrated(log[:200], method="aci", **settings).predict(log[200:])["threshold"]
    monitor = calibrated(log[:200], method="padded", plugins=[Padded], **settings)
    rows = pl.concat([monitor.predict(log[200:450]), reloaded(monitor, Padded).predict(log[450:])])
    assert rows["threshold"].to_list() == (plain + np.arange(500) / 1000).to_list()
    assert set(rows["method"]) == {"padded"}


def test_a_subclass_that_overrides_a_hook_marks_it_again():
    class Unmarked(ACI):
        name = "halved"

        def level_update(self, block, p_value):
            return super().level_update(block, p_value) / 2

    class Marked(Unmarked):
        @hookimpl
        def level_update(self, block, p_value):
            return super().level_update(block, p_value)

    log = example_rows("regression", 600).with_columns(label=pl.when(pl.int_range(600) < 500).then("label"))

    def thresholds(**settings):
        return cpmon.replay(log, warmup=500, **settings).rows["threshold"].to_list()

    assert thresholds(method="halved", plugins=[Marked]) == thresholds(method="aci", alpha=0.05)
    with pytest.raises(cpmon.PluginError, match="level_update without @hookimpl"):
        thresholds(method="halved", plugins=[Unmarked])


def test_a_subclass_that_raises_leaves_the_monitor_as_it_was():
    class Fails(Padded):
        @hookimpl
        def threshold_correction(self, block, threshold):
            result = super().threshold_correction(block, threshold)
            if (block.label == 1e6).any():
                raise RuntimeError("too large")
            return result

    log = example_rows("regression", 400)
    hurt, spared = (calibrated(log[:200], method="padded", plugins=[Fails]) for _ in range(2))
    with pytest.raises(cpmon.PluginError, match="'padded'"):
        hurt.predict(log[200:300].with_columns(label=1e6))
    assert hurt.predict(log[200:]).equals(spared.predict(log[200:]))
