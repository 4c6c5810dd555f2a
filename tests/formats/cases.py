"""The simulated lives of monitors that `make.py` saves: what happens before the save, and what after."""

import numpy as np

from formats.steps import START

MINUTE, HOUR, DAY = 60, 3600, 86_400
_LATER = ("label", "label_timestamp")


def without(rows, *names):
    return [{name: value for name, value in row.items() if name not in names} for row in rows]


def changed(rows, **columns):
    return [row | columns for row in rows]


class World:
    """Makes labelled rows with ids that count up. Numbers are rounded, to keep the fixtures small."""

    def __init__(self, classes=0, pace=None, groups=(), segments=0, logged=False, rare=False):
        self.random, self.count = np.random.default_rng(0), 0
        self.classes, self.pace, self.groups, self.segments = classes, pace, groups, segments
        self.logged, self.rare = logged, rare

    def rows(self, count, spread=1.0, **columns):
        """With groups, each id has a row in every group, and all of them the same label."""
        return [row | columns for _ in range(count) for row in self._rows_of_one_id(spread)]

    def _rows_of_one_id(self, spread):
        random, self.count = self.random, self.count + 1
        row = {"id": f"r{self.count}", "x_a": round(random.normal(), 2)}
        row |= self._of_classes(spread) if self.classes else self._of_numbers(row["x_a"], spread)
        if self.pace:
            row["timestamp"] = START + self.pace * self.count
        if self.segments:
            row["city"] = f"city{min(random.geometric(0.4), self.segments)}"
        return [
            row | {"site": group, "prediction": round(row["prediction"] + place * random.normal(), 2)}
            for place, group in enumerate(self.groups)
        ] or [row]

    def _of_numbers(self, x, spread):
        centre = round(30 + 3 * x, 2)
        row = {"prediction": centre, "label": round(centre + 4 * spread * self.random.normal(), 2)}
        return row | ({"lower": round(centre - 7, 2), "upper": round(centre + 7, 2)} if self.logged else {})

    def _of_classes(self, spread):
        random = self.random
        if self.rare:
            fraud = random.random() < 0.04
            odds = np.exp(2 * (random.normal() + 2 * fraud) - 5)
            return {"p_fraud": round(float(odds / (1 + odds)), 4), "label": "fraud" if fraud else "honest"}
        shares = random.dirichlet(np.full(self.classes, 0.15))
        truth = shares ** (1 / spread)
        row = {f"p_c{k}": round(float(share), 3) for k, share in enumerate(shares)}
        served = {"set": [f"c{k}" for k in np.flatnonzero(shares > 0.07)]} if self.logged else {}
        return row | served | {"label": f"c{random.choice(self.classes, p=truth / truth.sum())}"}


class Life:
    """The steps of a live monitor. `shows` checks that the summary at the save has what the case is for."""

    def __init__(self, world, shows, hide=(), **settings):
        self.world, self.shows, self.settings, self._hidden = world, shows, settings, hide
        self.before, self.after = [], []
        self.steps = self.before
        self._predicted, self._labelled, self._answered = [], [], []

    def _add(self, call, rows, what=None, **more):
        if rows:
            self.steps.append(
                {"call": call, "what": what or call, "rows": without(rows, *self._hidden)} | more
            )

    def calibrate(self, rows, what=None):
        self._add("calibrate", rows, what)
        return self

    def predict(self, rows, call="predict", what=None):
        self._add(call, without(rows, *_LATER), what)
        self._predicted += rows
        self._answered += rows if call != "record" else []
        return self

    def observe(self, rows, call="observe", keep=(), what=None):
        names = ("id", *_LATER, *keep)
        labels = [tuple((name, row[name]) for name in names if name in row) for row in rows]
        labels = [dict(label) for label in dict.fromkeys(labels)]
        self._add(call, labels, what)
        self._labelled += labels
        return self

    def flow(self, rows, lag=20, size=50, **how):
        """Predict rows in batches, each followed by the labels of all but the last `lag`."""
        for first in range(0, len(rows), size):
            last = min(first + size, len(rows))
            self.predict(rows[first:last]).observe(rows[max(first - lag, 0) : max(last - lag, 0)], **how)
        return self

    def snapshot(self):
        """Mark where a service is stopped in good order, so that only later steps are in its journal."""
        self.steps.append({"call": "snapshot"})
        return self

    def save(self):
        self.steps = self.after
        return self

    def pending(self):
        done = {(label["id"], label.get("site")) for label in self._labelled}
        return [
            row for row in self._predicted if not {(row["id"], row.get("site")), (row["id"], None)} & done
        ]

    def go_on(self, spread=1.0, again=60, **columns):
        """Add the continuation that every case has. `again` of the latest predictions come a second time."""
        world, pending, labelled = self.save().world, self.pending(), self._labelled[-10:]
        repeats = without(self._answered[-again:], *_LATER)
        self._add("predict", repeats, "repeated predictions", repeat=True)
        self._add("observe", labelled, "repeated labels")
        self.observe(pending[1::2], what="labels of half the pending rows")
        new = world.rows(30, spread, **columns)
        self.predict(new[:-2], what="new predictions").predict(new[-2:], "predict_one", "new single rows")
        self.observe(pending[::2] + new[:15], what="the other labels")
        self._add("predict_one", repeats[-2:], "repeated single rows", repeat=True)
        latest = changed(new[10:20] + world.rows(15, spread, **columns), model_version="next")
        self.predict(latest, what="a new version").observe(latest[:-5], what="the new version's labels")
        return self.predict(world.rows(15, spread, **columns), what="the last predictions")


def versions(summary):
    return {part["model_version"] for part in summary["parts"]}


def pinned(method, classes=0, **settings):
    """Pending rows, labels that wait, and rows that were set aside, through frames and single events."""
    world = World(classes)
    life = Life(
        world, lambda s: s["pending"] and s["waiting_labels"] and s["rejected"], method=method, **settings
    )
    life.calibrate(world.rows(120)).flow(world.rows(150, 1.4)).snapshot().flow(world.rows(60, 1.4))
    life.predict(ones := world.rows(4), "predict_one").observe(ones[:2], "observe_one")
    life.observe(changed(ones[:1], label="c99" if classes else 99.0))
    life.predict(world.rows(6), "record").observe(early := world.rows(3))
    return life.save().predict(early[:2], what="predictions whose labels wait").go_on(1.4)


def shadow_and_canary(method, **settings):
    world = World()
    life = Life(world, lambda s: versions(s) == {"live", "shadow", "canary"}, method=method, **settings)
    life.calibrate(world.rows(120)).flow(world.rows(60, model_version="live")).snapshot()
    rows = []
    for place, row in enumerate(world.rows(100, model_version="live")):
        shadow = row | {"model_version": "shadow", "prediction": round(row["prediction"] + 2, 2)}
        rows += [row | {"model_version": "canary"}] if place % 4 == 3 else [row, shadow]
    life.flow(rows, lag=30).predict(behind := world.rows(6, model_version="live")).observe(behind[:3])
    life.save().predict(changed(behind, model_version="shadow"), what="a shadow that comes after the labels")
    return life.go_on(model_version="live")


def dropped_versions():
    world = World(pace=HOUR)
    life = Life(
        world,
        lambda s: versions(s) == {"v2", "v3", "v4"} and any(part["retired"] for part in s["parts"]),
        method="aci",
        max_versions=3,
    )
    life.calibrate(world.rows(100))
    for version, count in ("v1", 40), ("v2", 40), ("v3", 1000), ("v4", 70):
        life.flow(world.rows(count, model_version=version), lag=8, size=250)
    life.go_on(model_version="v4")
    return life.predict(world.rows(5, model_version="surplus"), what="a version for which there is no room")


def groups(method, **settings):
    """One batch holds several groups and versions, in an order that is not that of the parts."""
    world = World(groups=("north", "south", "west"))
    life = Life(world, lambda s: len(s["parts"]) >= 6 and s["pending"], by="site", method=method, **settings)
    life.calibrate(world.rows(60)).flow(world.rows(20, model_version="v1"), lag=9, keep=["site"]).snapshot()
    rows = world.rows(40, model_version="v1")
    rows += [row | {"model_version": "v2", "prediction": row["prediction"] + 1} for row in rows[30:]]
    rows = [rows[place] for place in world.random.permutation(len(rows))]
    life.predict(rows[:100]).observe(rows[:20], keep=["site"]).predict(rows[100:140], "record")
    life.predict(rows[140:143], "predict_one").predict(rows[143:145], "record").predict(rows[145:])
    life.predict(rows[90:95] + world.rows(4, model_version="v2"))
    life.observe([row for row in rows if row["id"][-1] in "147"])
    early = world.rows(4, model_version="v1")
    life.observe(early[:6]).observe(early[6::3], keep=["site"])
    life.save().predict(early, what="predictions whose labels wait")
    life.predict(changed(early[::3], site="east"), what="a new group")
    return life.go_on(again=140, model_version="v1")


def segments(**settings):
    world = World(segments=7)
    life = Life(world, lambda s: "(other)" in s["segments"], segment="city", max_segments=4, **settings)
    return life.calibrate(world.rows(150)).flow(world.rows(150)).snapshot().flow(world.rows(50)).go_on()


def rare_class():
    world = World(classes=2, rare=True)
    life = Life(world, lambda s: s["classes"]["fraud"]["auto"]["coverage"] > 0.5)
    return life.calibrate(world.rows(400)).flow(world.rows(250)).go_on()


def audit(classes, only):
    world = World(classes, logged=True)
    outputs = ["prediction", *(f"p_c{k}" for k in range(classes))]
    life = Life(
        world,
        lambda s: (s["own"] == "logged") == only and "logged" in s["methods"],
        outputs * only,
        method="aci",
    )
    if not only:
        life.calibrate(world.rows(100))
    life.predict(rows := world.rows(150), "record").observe(rows[:120]).snapshot()
    return life.flow(world.rows(40)).go_on()


def expired():
    world = World(pace=HOUR)
    life = Life(
        world, lambda s: s["expired"] and s["late_labels"], method="aci", max_age_days=2, max_pending=30
    )
    life.calibrate(world.rows(100)).predict(old := world.rows(80)).snapshot().flow(
        world.rows(70), lag=15, size=10
    )
    return life.observe(old[:5]).go_on()


def deliveries(world, count):
    """Rows whose label arrives when the delivery does, after as many minutes as it says."""
    return [
        row | {"label_timestamp": row["timestamp"] + round(row["label"] * MINUTE)}
        for row in world.rows(count, 2)
    ]


def held(method):
    world = World(pace=10)
    life = Life(world, lambda s: s["label_horizon_seconds"] and s["pending"] > 100, method=method)
    life.calibrate(deliveries(world, 200))
    due = []
    for batch in range(14):
        life.predict(rows := deliveries(world, 50))
        due, now = sorted(due + rows, key=lambda row: row["label_timestamp"]), rows[-1]["timestamp"]
        life.observe([row for row in due if row["label_timestamp"] <= now])
        due = [row for row in due if row["label_timestamp"] > now]
        if batch == 10:
            life.snapshot()
    return life.go_on(2)


def sampled(told):
    """High predictions all get a label, and others seldom. `told` is whether the rows say so."""
    world = World()
    life = Life(
        world, lambda s: s["labelled_only"] != told, () if told else ["label_probability"], method="aci"
    )
    life.calibrate(world.rows(100))
    for _ in range(8):
        rows = [row | {"label_probability": 1.0 if row["x_a"] > 0.7 else 0.125} for row in world.rows(60)]
        life.predict(rows).observe([row for row in rows if world.random.random() < row["label_probability"]])
    return life.go_on(label_probability=0.5)


def unused(early):
    world = World()
    life = Life(world, lambda s: s["task"] is None and s["waiting_labels"] == early, method="aci")
    calibration, rows = world.rows(100), world.rows(10)
    return life.observe(rows[:early]).save().calibrate(calibration).predict(rows).go_on()


def only_calibrated(method):
    world = World()
    life = Life(world, lambda s: s["calibration"] == 100 and not s["predictions"], method=method)
    life.calibrate(rows := world.rows(100)).save()
    life.calibrate(rows[80:], "calibration rows again").calibrate(world.rows(40, 2), "more calibration rows")
    return life.flow(world.rows(40)).go_on()


def warming_up(method):
    world = World()
    life = Life(world, lambda s: s["warming_up"] and s["labelled"], method=method, warmup=100)
    return life.flow(world.rows(60)).snapshot().flow(world.rows(50)).go_on()


def recalibrated(predicts):
    world = World()
    life = Life(world, lambda s: s["calibration"] == 80 and s["pending"] >= 30, method="aci")
    life.calibrate(world.rows(100)).flow(world.rows(100), lag=30).snapshot().calibrate(world.rows(80, 2))
    return life.flow(world.rows(40 * predicts, 2), lag=10).go_on(2)


def alarmed():
    world = World()
    life = Life(world, lambda s: s["methods"]["baseline"]["alarm"] and s["regime_changes"])
    life.calibrate(world.rows(300)).flow(world.rows(150)).flow(world.rows(200, 3.5)).snapshot()
    return life.flow(world.rows(60, 3.5)).go_on(3.5)


def lives():
    """Return the cases of `Monitor.save`, by name."""
    return {
        **{method: pinned(method) for method in ("split", "aci", "dtaci", "weighted", "pid", "nexcp")},
        "auto": pinned("auto"),
        "third_party": pinned("nexcp+nudge", options={"step": 0.2}),
        "alphas": pinned("aci", alpha=[0.2, 0.05, 0.1]),
        "many_classes": pinned("aci", classes=12, score="aps"),
        "per_class": pinned("aci", classes=4, calibrate_per="class"),
        "auto_classes": pinned("auto", classes=4),
        "rare_class": rare_class(),
        "shadow_and_canary": shadow_and_canary("dtaci"),
        "auto_shadow_and_canary": shadow_and_canary("auto"),
        "third_party_versions": shadow_and_canary("nudge", alpha=[0.1, 0.3]),
        "dropped_versions": dropped_versions(),
        "groups": groups("aci", alpha=[0.2, 0.1]),
        "segments": segments(method="split"),
        "per_segment": segments(method="aci", calibrate_per="segment"),
        "logged_intervals": audit(0, only=False),
        "logged_sets": audit(5, only=False),
        "audit_of_intervals": audit(0, only=True),
        "audit_of_sets": audit(5, only=True),
        "expired": expired(),
        "held_labels": held("aci"),
        "auto_held_labels": held("auto"),
        "label_probability": sampled(told=True),
        "picked_labels": sampled(told=False),
        "no_rows": unused(early=0),
        "early_labels": unused(early=6),
        "only_calibrated": only_calibrated("aci"),
        "auto_only_calibrated": only_calibrated("auto"),
        "warming_up": warming_up("aci"),
        "auto_warming_up": warming_up("auto"),
        "recalibrated": recalibrated(predicts=True),
        "just_recalibrated": recalibrated(predicts=False),
        "auto_alarm": alarmed(),
    }


def served():
    """Return the monitors of a service's folder, by name."""
    names = (
        "pid alphas many_classes shadow_and_canary groups per_segment audit_of_sets expired held_labels "
        "early_labels only_calibrated warming_up recalibrated auto_alarm"
    )
    everything = lives()
    return {name: everything[name] for name in names.split()}


def tangled(seed, **settings):
    """Return settings and calls whose answers lie in an awkward order in a journal.

    Groups and versions appear in the middle of calls, some in a bad row or a label. Versions are refused and dropped,
    and come back. The rows have a nested column that the release did not look into.
    """
    world = World(groups=("north", "south", "west")[: 2 + seed % 2])
    random, calls = (
        np.random.default_rng(seed),
        [("calibrate", changed(world.rows(30), site=None, x_pair=[1.5, 2.5]))],
    )

    def rows(count, *versions):
        made = world.rows(count)
        for row in made:
            row |= {"model_version": versions[random.integers(len(versions))], "x_pair": [1.5, 2.5]}
            row |= {"prediction": None} if random.random() < 0.1 else {}
            row |= {"label": None} if random.random() < 0.3 else {}
        return [made[place] for place in random.permutation(len(made))]

    calls.append(("labels", [{"id": "early", "site": "south", "label": 30.0}]))
    calls.append(("predict", changed(rows(1, "b")[:1], prediction=None)))
    calls.append(("predict", again := rows(25, None, "a", "b")))
    calls.append(("calibrate", changed(world.rows(20), model_version="c", x_pair=[1.5, 2.5])))
    calls += [("predict", again[:9] + rows(25, "a", "b", "c", "surplus")), ("predict", rows(1, "a")[:1])]
    steady = changed(world.rows(1010)[:: len(world.groups)], model_version="c", x_pair=[1.5, 2.5])
    calls += [("record", steady), ("predict", rows(9, "c", "d")), ("predict", rows(20, "a", "b", "c", "d"))]
    return {"method": "aci", "by": "site", "alpha": [0.2, 0.4, 0.1], "max_versions": 3} | settings, calls


def journals():
    """Return the monitors of a service's folder that has no snapshots, by name."""
    return {
        "in_steps": tangled(0),
        "whole_calls": tangled(1, score="relative"),
        "features": tangled(2, detect=True),
    }


class Job:
    """The runs of a daily job. After the save it runs its last day again, two new ones, and earlier ones."""

    def __init__(self, days, shows, apart=False, calibration=None, **settings):
        self.shows, self.settings = shows, settings
        runs = [{"call": "replay", "what": f"day {day}", "rows": rows} for day, rows in enumerate(days)]
        if apart:
            for run, yesterday in zip(runs, [[], *days], strict=False):
                labels = [{name: row[name] for name in ("id", *_LATER) if name in row} for row in yesterday]
                run |= {"rows": without(run["rows"], *_LATER), "labels": labels}
        runs = [run | {"calibration": calibration} for run in runs]
        self.before, new = runs[:-2], runs[-2:]
        self.after = [self.before[-1] | {"what": "the last day again", "repeat": True}, *new]
        # A row without an id is known by the rows before it in its run, so only whole runs can come again.
        rows = days[0] if "id" not in days[0][0] else [row for run in self.before for row in run["rows"]]
        self.after.append(runs[0] | {"what": "earlier days again", "rows": rows, "repeat": True})


def jobs():
    """Return the cases of `replay(state=...)`, by name."""

    def days(world, size, *hidden, make=World.rows):
        return [without(make(world, size), *hidden) for _ in range(4)]

    def waits(summary):
        return summary["pending"] and summary["labelled"]

    def grouped():
        return World(pace=HOUR, groups=("north", "south", "west"))

    named = [changed(rows, model_version=f"v{day}") for day, rows in enumerate(days(grouped(), 40))]
    named[1] += changed(named[1][:30], model_version="v0")
    named[2] += changed(named[1][-30:-15], model_version="v2", timestamp=named[2][0]["timestamp"])
    bands = {"by": "site", "alpha": [0.2, 0.1]}
    return {
        "labels_not_due": Job(days(World(pace=10), 350, make=deliveries), waits, method="aci", warmup=100),
        "auto": Job(days(World(pace=HOUR), 200), waits, warmup=150, label_delay="30h"),
        "times_without_ids": Job(
            days(World(pace=HOUR), 90, "id"), waits, method="pid", warmup=60, label_delay="1d"
        ),
        "no_ids_nor_times": Job(days(World(4), 90, "id"), waits, method="nexcp", warmup=60, label_delay=25),
        "groups": Job(named, waits, method="aci", warmup=25, label_delay="10h", **bands),
        "groups_without_ids": Job(
            days(grouped(), 40, "id"), waits, method="dtaci", warmup=25, label_delay=7, **bands
        ),
        "labels_apart": Job(days(grouped(), 40), waits, True, grouped().rows(30), method="aci", by="site"),
        "warming_up": Job(days(World(), 60), lambda s: s["warming_up"], True, method="aci", warmup=100),
        "third_party": Job(days(World(), 80), waits, method="nudge", warmup=50, label_delay=20),
    }


def stream():
    """Return a stream's settings, and three micro-batches of two keys, of which the last comes after the save."""
    batches = [[], [], []]
    for model, spread in ("eta", 1.0), ("price", 2.0):
        world = World(pace=MINUTE)
        rows = world.rows(240, spread, model=model, model_version="v1")
        rows += [row | {"model_version": "v2", "prediction": row["prediction"] + 1} for row in rows[120::2]]
        rows += world.rows(20, spread, model=model, model_version="next")
        labels = [
            {
                "model": model,
                "id": row["id"],
                "label": row["label"],
                "timestamp": row["timestamp"] + 25.5 * MINUTE,
            }
            for row in rows[:240] + rows[-20:]
        ]
        for event in without(rows, "label") + labels:
            batches[min(int(event["timestamp"] - START) // (100 * MINUTE), 2)].append(event)
    batches[2] += [event for event in batches[1] if event["timestamp"] >= START + 190 * MINUTE]
    steps = [
        {"call": "stream", "what": f"batch {n}", "batch": n, "rows": rows} for n, rows in enumerate(batches)
    ]
    return {"method": "aci", "alpha": [0.1, 0.2], "warmup": 50}, steps
