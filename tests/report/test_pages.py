import re
from urllib.parse import urlencode

import matplotlib
import numpy as np
import polars as pl
import pytest

import cpmon
from cpmon import report
from cpmon.monitor import runtime_of
from cpmon.plugin import Regime
from cpmon.report import pages
from cpmon.watch import explanation
from serving import in_thread
from traffic import log


@pytest.fixture(scope="module")
def drifted():
    frame = log("regression", 3000, change=2000).with_columns(
        timestamp=1.7e9 + 3600 * pl.int_range(3000),
        prediction=pl.when(pl.int_range(3000) != 1500).then("prediction"),
    )
    result = cpmon.replay(frame, warmup=1000, segment="x_kind", name="eta")
    return result, report.html(result)


def test_it_opens_with_the_verdict_and_goes_on_to_the_evidence(drifted, parse):
    result, html = drifted
    text, findings = parse(html).text, explanation.findings(result.summary)
    in_order = [
        explanation.headline(result.summary),
        findings["Likely cause"],
        findings["What to do"],
        "stationary split",
        "drift dtaci",
        "baseline (served): failing",
        "noise band",
        "mean width",
        "label inside",
        "The features that moved",
        "x_a",
        "The worst segments",
        "north",
        "bad_prediction 1",
        "best case",
    ]
    assert re.search(".*".join(map(re.escape, in_order)), text), [
        each for each in in_order if each not in text
    ]
    assert text.count("Logs alone cannot tell") == 1


def test_it_refers_to_nothing_but_itself(drifted, parse):
    html = drifted[1]
    page = parse(html)
    ids = page.values("id")
    targets = {*page.values("href"), *page.values("xlink:href"), *re.findall(r"url\((.*?)\)", html)}
    assert len(ids) == len(set(ids))
    assert {"data:,"} < targets <= {"data:,", *(f"#{each}" for each in ids)}
    assert not page.values("src")
    assert "<script" not in html


def test_it_is_the_same_under_any_style_of_the_users_and_leaves_that_alone(drifted, tmp_path):
    with matplotlib.rc_context({"text.usetex": True, "axes.facecolor": "black"}):
        report.write(drifted[0], tmp_path / "report.html")
        assert matplotlib.rcParams["text.usetex"]
    assert (tmp_path / "report.html").read_text("utf-8") == drifted[1]


def test_users_text_stays_text(odd_replay, odd_name, parse):
    page = parse(report.html(odd_replay))
    for before in "failing", "site", "shop", "version model_version", "unused":
        assert f"{before} {odd_name}" in page.text
    assert f"x_{odd_name}" in page.text
    assert "img" not in {tag for tag, _ in page.elements}
    assert not page.values("onerror")


def test_control_characters_are_spelt_out():
    assert r"a\u202eb" in report.html(cpmon.Monitor("a\u202eb"))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("rows", "words"),
    [
        ({}, "No predictions have come yet"),
        ({"prediction": [float("nan")]}, "bad_prediction"),
        ({"prediction": [1]}, "Too few labels"),
        ({"prediction": [0] * 99, "label": [0] * 99}, "infinite sets"),
        ({"prediction": [0] * 99, "label": [1.7e308, -1.7e308, 0] * 33}, "label inside"),
        ({"lower": [1] * 99, "upper": [0] * 99, "label": [5] * 99}, "logged (served): failing"),
        ({"set": [["a"]] * 99, "label": ["a"] * 99}, "mean number of classes"),
    ],
)
@pytest.mark.filterwarnings("error")
def test_a_monitor_with_few_or_odd_rows_has_a_page(rows, words, parse):
    monitor = cpmon.Monitor()
    monitor.record(rows)
    assert words in parse(report.html(monitor)).text


def test_of_many_groups_the_worst_are_drawn_and_the_rest_listed(parse, monkeypatch):
    monkeypatch.setattr(pages, "DRAWN", 2)
    monkeypatch.setitem(pages.LISTED, "parts", 4)
    group, monitor = np.arange(3000) % 6, cpmon.Monitor(by="site")
    label = np.random.default_rng(0).random(3000) + 0.1 * group
    monitor.record(pl.DataFrame({"site": group, "lower": 0.0, "upper": 0.9, "label": label}))
    page = parse(report.html(monitor))
    assert re.findall(r"(\d), target 90%", page.text) == [*"5432", *"54"]
    assert page.values("href", "a") == ["#part-0", "#part-1"]
    assert "the 4 worst of 6" in page.text


def test_the_status_page_lists_the_worst_first_and_opens_the_report_of_each(tmp_path, parse, odd_name):
    def rows(misses):
        return [{"lower": 0, "upper": 1, "label": 2 * (i % 10 < misses)} for i in range(300)]

    with in_thread(tmp_path, monitors={"empty": {}}) as api:
        for name, misses in {"a good one": 1, "bad": 5, odd_name: 9}.items():
            api.ok("record", rows(misses), name)
        answer = api.get("/")
        links = parse(answer.text).values("href", "a")
        assert links == [
            f"?{urlencode({'monitor': name})}" for name in (odd_name, "bad", "empty", "a good one")
        ]
        assert "default-src 'none'" in answer.headers["content-security-policy"]

        live = parse(api.get(f"/{links[1]}").text)
        assert parse(api.registry.look("bad", report.html)).text.partition("failing bad")[2] in live.text
        api.ok("record", rows(5), "bad")
        assert "predictions 600" in parse(api.get(f"/{links[1]}").text).text
        assert "No predictions have come yet" in api.get(f"/{links[2]}").text
        assert api.get("/?monitor=none").status_code == 404


@pytest.mark.slow
def test_a_live_page_opens_each_group(tmp_path, parse, odd_name):
    with in_thread(tmp_path, monitors={"m": {"by": "site"}}) as api:
        sites = {"north": 2, odd_name: 0}
        api.ok(
            "record", [{"site": site, "lower": 0, "upper": 1, "label": y} for site, y in sites.items()] * 99
        )
        *_, drawn, other = parse(api.get("/?monitor=m").text).values("href", "a")
        text = parse(api.get(f"/{other}").text).text
    assert drawn == "#part-0"
    assert "for group north. The sets that the model serves covered 0.0%" in text
    assert f"{odd_name}, target 90% Coverage holds" in text


@pytest.mark.slow
def test_ten_million_rows_with_every_list_full_stay_under_6_mb():
    rng, monitor = np.random.default_rng(0), cpmon.Monitor(method="split", by="site", segment="shop")
    row = np.arange(1_000_000)
    for _ in range(10):
        label = 1000 * rng.random(len(row)) + 5000 * (row // 8 % 1500 < 30)
        rows = {
            "site": row % 8,
            "shop": row % 99,
            "prediction": 0.0,
            "lower": 0,
            "upper": 900,
            "label": label,
        }
        monitor.record(pl.DataFrame(rows))
    alarms = runtime_of(monitor).flow.watch.levels[0].observers["alarms"]
    monitor.status()
    for part in runtime_of(monitor).flow.router.parts():
        # No log makes the alarms or the detector change their minds this often.
        for row in range(0, 1_250_000, 1250):
            episode = alarms.episodes.begin(alarms.timelines.own(part.number), 0, row)
            alarms.episodes.end(episode, row + 100)
        for row in np.sort(rng.integers(1_250_000, size=1000)).tolist():
            change = {"row": row, "regime": rng.choice([*Regime.__members__]).item(), "method": "split"}
            part.pipelines[0].changes.append(change | {"why": "so " * 20, "evidence": "moved " * 50})
    summary = monitor.status()
    assert summary["predictions"] == 10_000_000
    assert [len(part["alarms"]) for part in summary["parts"]] == [1000] * 8
    size = len(report.html(monitor).encode())
    print(f"{size:,} bytes")
    assert size < 6e6
