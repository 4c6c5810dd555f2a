"""What an observer is shown, what its incidents do to the verdict, and what happens when it fails."""

import io
import json
import os
import re
import time
from datetime import UTC, datetime

import numpy as np
import polars as pl
import pytest

import cpmon
from cpmon import report
from cpmon.cli import terminal
from cpmon.plugin import BASELINE, OWN, SERVED_ALREADY, Assessment, Observer, Standing, hookimpl
from cpmon.report import pages
from cpmon.testing import example_rows
from serving import CALIBRATION, Process, install_plugins
from worlds import START

VERDICTS = {
    "coverage": "failing",
    "slice": "failing",
    "answers": "failing",
    "degraded": "at_risk",
    "data": "at_risk",
    "estimate": "at_risk",
    "blind": "unknown",
}
WHAT, ADVICE = "The input x_age has been stuck.", "Restart the feature store."


def healthy(first, count=100, **columns):
    """Rows a second apart, of which `split` on CALIBRATION misses every tenth."""
    rows = np.arange(first, first + count)
    frame = pl.DataFrame({"id": rows, "timestamp": START + rows, "label": 99.0 * (rows % 10 == 9)})
    return frame.with_columns(prediction=0.0, **{name: pl.lit(value) for name, value in columns.items()})


def watched(plugin, calibration=CALIBRATION, **settings):
    monitor = cpmon.Monitor(**{"method": "split", "observers": [plugin.name], "plugins": [plugin]} | settings)
    monitor.calibrate(calibration)
    return monitor


def reloaded(monitor, plugin):
    monitor.save(file := io.BytesIO())
    file.seek(0)
    return cpmon.Monitor.load(file, plugins=[plugin])


def iso(row):
    return datetime.fromtimestamp(START + row, UTC).isoformat()


@pytest.fixture
def spy():
    """An observer that lists the arguments of each of its hooks."""

    class Spy(Observer):
        name = "spy"
        batches, rejected, restarts, forgotten, assessed = [], [], [], [], []

        @hookimpl
        def observe(self, issued):
            self.batches.append(issued)

        @hookimpl
        def set_aside(self, rows):
            self.rejected.append(rows)

        @hookimpl
        def restart(self, part, calibration):
            self.restarts.append((part, calibration))

        @hookimpl
        def forget(self, part):
            self.forgotten.append(part)

        @hookimpl
        def assess(self, part):
            self.assessed.append(part)

        @classmethod
        def saw(cls, field):
            return np.concatenate([getattr(each, field) for each in cls.batches]).tolist()

    return Spy


# The hooks


def test_each_field_of_issued(spy):
    monitor = watched(spy, options={"window": 19})
    logged = {"lower": -1, "upper": 2}
    monitor.predict([{"id": "a", "prediction": 1, "timestamp": START, **logged}])
    monitor.observe([{"id": "a", "label": 31}])
    # The window now ends in 18, 19 and 30, so the own threshold is 19, and the baseline's stays 18.
    monitor.predict([{"id": "b", "prediction": 0, "timestamp": START + 5, "label_probability": 0.25}])
    monitor.observe([{"id": "b", "label": 18.5}])
    monitor.status()

    blocks = [each.block for each in spy.batches]
    assert np.concatenate([each.is_label for each in blocks]).tolist() == [False, True, False, True]
    assert np.concatenate([each.row for each in blocks]).tolist() == [0, 0, 1, 1]
    np.testing.assert_equal(np.concatenate([each.label for each in blocks]), [np.nan, 31, np.nan, 18.5])
    assert spy.saw("part") == [0] * 4
    assert spy.batches[0].names(0) == (None, None)
    assert spy.saw("position") == [0, 1, 1, 2]
    assert spy.saw("time") == [START, START, START + 5, START + 5]
    assert np.isnan([each.clock for each in spy.batches]).all()
    assert spy.saw("weight") == [0, 1, 0, 4]
    assert spy.saw("sets") == [[-17, 19], [-17, 19], [-19, 19], [-19, 19]]
    assert (OWN, BASELINE, SERVED_ALREADY) == (0, 1, 2)
    np.testing.assert_equal(spy.saw("size"), [[36, 36, 3]] * 2 + [[38, 36, np.nan]] * 2)
    assert spy.saw("missed") == [[0, 0, 0], [1, 1, 1], [0, 0, 0], [0, 1, 0]]
    assert spy.saw("evidence") == [[0, 0, 0], [1, 1, 1], [0, 0, 0], [1, 1, 0]]


def test_a_set_of_classes_is_a_bit_for_each(spy):
    names = [f"c{k:02}" for k in range(40)]
    chances = np.random.default_rng(0).dirichlet(np.full(40, 0.3), 300)
    rows = pl.DataFrame(chances, [f"p_{name}" for name in names])
    monitor = watched(spy, rows[:200].with_columns(label=pl.lit("c35")))
    sets = monitor.predict(rows[200:])["set"].to_list()
    monitor.status()
    bits = [
        [name for k, name in enumerate(names) if int(row[k // 32]) >> k % 32 & 1] for row in spy.saw("sets")
    ]
    assert bits == sets
    assert [row[OWN] for row in spy.saw("size")] == list(map(len, sets))


def test_a_held_label_is_counted_as_it_comes_and_is_evidence_later(spy):
    monitor = watched(spy)
    monitor.predict(healthy(0, 2).drop("label"))
    monitor.observe([{"id": 1, "label": 0}, {"id": 0, "label": 0}])
    monitor.status()
    rows = np.concatenate([each.block.row for each in spy.batches]).tolist()
    events = list(zip(rows, spy.saw("weight"), (row[OWN] for row in spy.saw("evidence")), strict=True))[2:]
    assert [event for event in events if event[0] == 1] == [(1, 1, False), (1, 0, True)]
    assert [row for row, _, evidence in events if evidence] == [0, 1]


def test_parts_have_names_and_count_their_rows_apart(spy):
    monitor = watched(spy, [row | {"shop": None} for row in CALIBRATION], by="shop")
    keys = [("north", "v1"), ("south", "v1"), ("north", "v2"), ("north", "v1")]
    monitor.predict([{"prediction": 0, "shop": shop, "model_version": version} for shop, version in keys])
    monitor.status()
    assert [spy.batches[-1].names(part) for part in spy.saw("part")] == keys
    assert spy.saw("position") == [0, 0, 1, 2]
    assert np.concatenate([each.block.row for each in spy.batches]).tolist() == [0, 0, 0, 1]
    assert set(spy.assessed) == {None, *spy.saw("part")}


def test_events_come_without_a_summary_and_all_before_a_save(spy):
    monitor = watched(spy)
    for row in range(5000):
        monitor.predict_one({"id": row, "prediction": 0})
    assert len(spy.saw("part")) >= 5000 - 2048
    monitor.save(io.BytesIO())
    assert spy.saw("position") == list(range(5000))


def test_rows_that_are_set_aside(spy):
    monitor = watched(spy, max_pending=2)
    monitor.predict(healthy(0, 4).drop("label").with_columns(prediction=pl.Series([0.0, np.nan, 0, 0])))
    monitor.observe([{"id": 0, "label": 1, "label_timestamp": START + 60}])
    summary = monitor.status()
    found = [(list(each.reason), each.is_label.tolist(), each.time.tolist()) for each in spy.rejected]
    assert found == [
        ([*summary["rejected_reasons"]], [False], [START + 1]),
        (["too_late"], [True], [START + 60]),
    ]
    assert np.isnan(spy.rejected[0].clock)


def test_restarts_follow_the_calibrations(spy):
    monitor = watched(spy)
    monitor.status()
    assert [(part, each.since, each.rows) for part, each in spy.restarts] == [
        (0, 0, None)
    ] * 2  # new, given rows
    monitor.predict(healthy(0, 7))
    monitor.calibrate(CALIBRATION[:12])
    monitor.predict(healthy(7, 1))
    monitor.status()
    later = [(each.since, each.rows and each.rows.label.tolist()) for _, each in spy.restarts[2:]]
    assert later == [(0, list(range(1, 20))), (7, None), (7, list(range(1, 13)))]


def test_a_dropped_version_is_forgotten_and_its_number_goes_to_another(spy):
    monitor, numbers = watched(spy, max_versions=2), []
    for version in range(5):
        monitor.predict(healthy(1000 * version, 1000, model_version=f"v{version}"))
        monitor.save(io.BytesIO())
        numbers.append(spy.saw("part")[-1])
    assert spy.forgotten == numbers[:3]
    assert len(set(numbers)) < 5


@pytest.mark.parametrize(("every_alpha", "expected"), [(False, {0.1: 36}), (True, {0.1: 36, 0.5: 20})])
def test_further_alphas_are_watched_if_asked_for(every_alpha, expected):
    sizes = {}

    class Sizes(Observer):
        name = "sizes"

        @hookimpl
        def observe(self, issued):
            sizes[self.setup.alpha] = issued.size[0, OWN]

    Sizes.every_alpha = every_alpha
    monitor = watched(Sizes, alpha=[0.1, 0.5])
    monitor.predict(healthy(0))
    monitor.status()
    assert sizes == expected


def test_every_array_that_an_observer_gets_is_read_only(spy):
    monitor = watched(spy)
    monitor.predict([{"prediction": 0, "label": 1}, {"prediction": np.nan}])
    monitor.status()
    issued, rejected, calibration = spy.batches[0], spy.rejected[0], spy.restarts[-1][1]
    given = [*issued, *issued.block.arrays(), *rejected, *calibration.rows.arrays()]
    arrays = [each for each in given if isinstance(each, np.ndarray)]
    assert len(arrays) > 20
    assert [each for each in arrays if each.flags.writeable] == []


@pytest.mark.slow
@pytest.mark.parametrize("verdict", ["ok", "unknown", "failing"])
def test_the_worst_assessment_stands(verdict):
    class Judge(Observer):
        name = "judge"

        @hookimpl
        def assess(self):
            return Assessment([Standing(verdict, 0, 0, 0.1)] * 3, True)

    monitor = watched(Judge)
    monitor.predict(healthy(0))
    assert monitor.status()["verdict"] == verdict
    assert f">{verdict}<" in report.html(monitor).replace("> ", ">")
    monitor.predict(healthy(100, 300).with_columns(label=99.0))
    assert monitor.status()["verdict"] == "failing"


# Incidents


def scripted(kind, on_part=False):
    """An observer that opens an incident at row 100, revises it at 200 and closes it at 300, but not for `new`."""

    class Script(Observer):
        name, state, incident = "script", ("incident",), None

        @hookimpl
        def observe(self, issued):
            incidents = self.setup.incidents
            for i in np.flatnonzero(~issued.block.is_label):
                if issued.names(issued.part[i])[1] == "new":
                    continue
                if (row := issued.block.row[i]) == 100:
                    part = issued.part[i] if on_part else None
                    self.incident = incidents.open(
                        kind,
                        WHAT,
                        parts=None if part is None else [part],
                        advice=ADVICE,
                        since=issued.time[i],
                    )
                elif row == 200:
                    incidents.revise(self.incident, since_row=row - 150, where=[{"column": "x_age"}])
                elif row == 300:
                    incidents.close(self.incident)

    return Script


@pytest.mark.slow
@pytest.mark.parametrize("resumes", [False, True], ids=["running", "resumed"])
@pytest.mark.parametrize("kind", VERDICTS)
def test_an_incident_is_opened_revised_and_closed(kind, resumes):
    monitor, summaries = watched(plugin := scripted(kind)), []
    monitor.adjust(examples=False)
    for first in range(0, 400, 100):
        monitor.predict(healthy(first))
        monitor = reloaded(monitor, plugin) if resumes else monitor
        summaries.append(monitor.status())

    opened = {
        "id": 1,
        "kind": kind,
        "severity": "critical" if VERDICTS[kind] == "failing" else "warning",
        "since": iso(100),
        "since_row": None,
        "raised": iso(199),
        "closed": None,
        "where": [],
        "what": WHAT,
        "cause": "",
        "advice": ADVICE,
        "examples": [],
    }
    revised = opened | {"since_row": 50, "where": [{"column": "x_age"}]}
    assert [each["incidents"] for each in summaries] == [
        [],
        [opened],
        [revised],
        [revised | {"closed": iso(399)}],
    ]
    assert [each["verdict"] for each in summaries] == ["ok", VERDICTS[kind], VERDICTS[kind], "ok"]
    assert json.loads(json.dumps(summaries)) == summaries


def test_ids_go_on_after_a_load():
    monitor = watched(plugin := scripted("data"))
    monitor.predict(healthy(0, 150, model_version="v1"))
    monitor = reloaded(monitor, plugin)
    monitor.predict(healthy(150, 150, model_version="v2"))
    assert [each["id"] for each in monitor.status()["incidents"]] == [1, 2]


def two_versions(kind, on_part):
    """Return a monitor whose version `old` has opened an incident."""
    monitor = watched(plugin := scripted(kind, on_part), max_versions=2)
    monitor.predict(healthy(0, 150, model_version="old"))
    monitor.predict(healthy(150, model_version="new"))
    return reloaded(monitor, plugin)


@pytest.mark.parametrize("on_part", [True, False])
@pytest.mark.parametrize("kind", ["slice", "data", "blind"])
def test_an_incident_gives_its_verdict_to_its_parts_and_to_the_monitor(kind, on_part):
    summary, verdict = two_versions(kind, on_part).status(), VERDICTS[kind]
    verdicts = {part["model_version"]: part["verdict"] for part in summary["parts"]}
    assert [len(part["incidents"]) for part in summary["parts"]] == [1, not on_part]
    assert verdicts == {"old": verdict, "new": "ok" if on_part else verdict}
    assert summary["verdict"] == verdict


def test_an_incident_ends_with_its_version():
    monitor = two_versions("slice", on_part=True)
    assert monitor.status()["verdict"] == "failing"
    monitor.predict(healthy(250, 1000, model_version="new"))
    assert monitor.status()["verdict"] == "failing"
    monitor.predict(healthy(1250, model_version="newest"))
    summary = monitor.status()
    assert [part["model_version"] for part in summary["parts"]] == ["new", "newest"]
    assert summary["incidents"][0]["closed"]
    assert summary["verdict"] == "ok"


@pytest.mark.parametrize(("kind", "details"), [("mishap", {}), ("data", {"reason": "none"})])
def test_an_incident_of_the_wrong_shape_is_the_observers_failure(kind, details):
    class Sloppy(Observer):
        name = "sloppy"

        @hookimpl
        def observe(self):
            self.setup.incidents.open(kind, WHAT, **details)

    monitor = watched(Sloppy)
    monitor.predict(healthy(0))
    summary = monitor.status()
    assert summary["incidents"] == []
    assert any("'sloppy' failed" in note and next(iter(details), kind) in note for note in summary["notes"])


def words(html):
    return " ".join(re.sub(r"<(style|svg).*?</\1>|<[^>]*>", " ", html, flags=re.DOTALL).split())


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["coverage", "data", "blind"])
def test_the_terminal_and_the_pages_speak_of_an_open_incident(kind, capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "200")
    settings = {"method": "split", "observers": "script", "plugins": [scripted(kind)]}
    result = cpmon.replay(healthy(0, 150), calibration=CALIBRATION, **settings)
    terminal.show(result, as_json=False)
    shown, verdict = " ".join(capsys.readouterr().out.split()), VERDICTS[kind].replace("_", " ")
    page, overview = words(report.html(result)), words(pages.overview([result.summary]))

    assert shown.startswith(f"{verdict.upper()} model {WHAT} What to do {ADVICE}")
    assert f"{verdict} model {WHAT} What to do {ADVICE}" in page
    assert f"{verdict} model {WHAT}" in overview
    for text in (shown, page, overview):
        assert "at_risk" not in text.lower()
        assert "Coverage holds" not in text


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["slice", "data"])
def test_the_report_tells_the_part_with_the_incident_from_the_other(kind):
    page = words(report.html(two_versions(kind, on_part=True)))
    assert f"version old, target 90% {WHAT}" in page
    assert "version new, target 90% Coverage is near its target" in page


def test_a_closed_incident_leaves_the_headline():
    monitor = watched(scripted("data"))
    monitor.predict(healthy(0, 400))
    assert "ok model Coverage holds" in words(report.html(monitor))


# Failures


def fragile(hook):
    """An observer that gives the verdict `ok`, and raises in one hook while it is `broken`."""

    class Fragile(Observer):
        name, broken, events = "fragile", True, []

        def enter(self, name):
            if name == hook and self.broken:
                raise RuntimeError("out of luck")

        @hookimpl
        def observe(self, issued):
            self.enter("observe")
            self.events.extend(issued.position.tolist())

        @hookimpl
        def set_aside(self):
            self.enter("set_aside")

        @hookimpl
        def assess(self):
            self.enter("assess")
            return Assessment([Standing("ok", 0, 0, 0.1)] * 3, True)

    return Fragile


@pytest.mark.parametrize("hook", ["observe", "set_aside", "assess"])
def test_an_observer_that_raises_costs_no_answer_is_reported_and_is_not_ok(hook):
    monitor, plain = watched(plugin := fragile(hook)), watched(plugin, observers=[])
    # The bad row comes last, so another hook is called after the batch.
    rows = pl.concat([healthy(0, 3000), healthy(3000, 1).with_columns(prediction=np.nan)])
    assert monitor.predict(rows).equals(plain.predict(rows))

    expected = plain.status()
    assert expected["verdict"] == "ok"
    for summary in (monitor.status(), reloaded(monitor, plugin).status()):
        assert summary["verdict"] == "unknown"
        assert f"The observer 'fragile' failed in {hook}: RuntimeError('out of luck')" in summary["notes"]
        assert all(summary[key] == expected[key] for key in ("predictions", "coverage", "rejected"))

    plugin.broken = False
    monitor.predict(healthy(4000))
    assert monitor.status()["verdict"] == "ok"
    assert plugin.events[-1] == 3100


def test_the_alarms_go_on_beside_an_observer_that_raises():
    monitor = watched(fragile("observe"))
    monitor.predict(healthy(0, 300).with_columns(label=99.0))
    assert monitor.status()["verdict"] == "failing"


def test_a_report_that_raises_is_a_note():
    mute = type("Mute", (Observer,), {"name": "mute", "gauges": {"x": ""}, "report": lambda self: 1 / 0})
    monitor = watched(mute)
    monitor.predict(healthy(0))
    summary = monitor.status()
    assert any("'mute' failed to report" in note for note in summary["notes"])
    assert summary["predictions"] == 100
    assert not [gauge for gauge in summary["gauges"] if gauge["name"].startswith("mute")]


# Installed ones

INSTALLED = f"""
import numpy as np
from cpmon.plugin import Detector, Observer, hookimpl

class Worrier(Observer):
    name, state, clock = "worrier", ("clock",), None

    @hookimpl
    def observe(self, issued):
        if self.clock is None:
            self.setup.incidents.open("data", {WHAT!r}, advice={ADVICE!r})
        self.clock = issued.clock

    def report(self):
        return {{"clock": self.clock}}

class Paranoid(Detector):
    name = "paranoid"

    def detect(self, block, score):
        return np.full(len(block), 2), []
"""


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Return a function that installs an observer and a detector for the processes that start after it."""

    def install():
        install_plugins(tmp_path / "site", INSTALLED, "Worrier", "Paranoid")
        monkeypatch.setenv("PYTHONPATH", str(tmp_path / "site"), prepend=os.pathsep)

    return install


@pytest.mark.slow
def test_installed_plugins_run_only_when_the_command_line_names_them(install, command, tmp_path):
    example_rows("regression", 1500).write_parquet(log := tmp_path / "log.parquet")

    def summary(*flags):
        done = command("replay", log, "--method", "split", "--detect", "--warmup", 500, "--json", *flags)
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout)

    before = summary()
    assert (before["verdict"], before["regime"]) == ("ok", "stationary")
    install()
    assert summary() == before
    named = summary("--observers", "worrier", "--detector", "evidence,paranoid")
    assert (named["verdict"], named["regime"]) == ("at_risk", "adversarial")
    assert named["methods"] == before["methods"]


def test_an_observer_that_is_known_but_not_named_is_never_built(spy):
    spy.__init__ = lambda *_: pytest.fail("it was built")
    monitor = watched(spy, observers=[])
    monitor.predict(healthy(0))
    assert monitor.status()["verdict"] == "ok"


def test_a_name_of_another_kind_is_refused():
    with pytest.raises(cpmon.InputError, match="unknown observer 'split'; choose from alarms"):
        cpmon.Monitor(observers="split")


@pytest.mark.slow
def test_the_service_gives_its_clock_and_shows_an_incident_after_a_crash(install, tmp_path):
    install()
    with Process(tmp_path / "service", "[monitors.m]\nmethod = 'split'\nobservers = ['worrier']") as api:
        started = time.time()
        api.ok("calibrate", CALIBRATION)
        api.ok("predict", healthy(0).drop("timestamp").to_dicts())
        assert started <= api.summary()["details"]["worrier"]["clock"] <= time.time()
        api.kill()
        api.start()
        assert [each["what"] for each in api.summary()["incidents"]] == [WHAT]
        for path in ("/", "/?monitor=m"):
            assert f"at risk m {WHAT}" in words(api.get(path).raise_for_status().text)
