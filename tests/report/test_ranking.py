"""Every list is worst first: in the summary, the terminal, the pages and the metrics."""

import re
from types import SimpleNamespace

import numpy as np
import polars as pl
import pytest

import cpmon
from cpmon import report
from cpmon.cli import terminal
from cpmon.watch import explanation, metrics
from panel import ONSET, Panel
from scripted import replayed

STORE = r"\bs\d+"


def ranks(summary, name, label):
    """Return the values of a label in a metric of ranks, the worst first."""
    [family] = [each for each in metrics.families([summary]) if each.name == f"cpmon_{name}_rank"]
    return [each.labels[label] for each in sorted(family.samples, key=lambda each: each.value)]


def stores(summary):
    names = list(summary["segments"]) or [part["group"] for part in explanation.ranked(summary)]
    return [name.partition("/")[0] for name in names]


@pytest.mark.slow
@pytest.mark.parametrize("setting", ["segment", "by"])
def test_a_store_whose_demand_triples_is_first_in_every_list(setting, capsys, parse):
    panel = Panel(10)
    monitor = panel.monitor(ONSET, **{setting: "store"})
    assert panel.broken not in stores(monitor.status())[:3]
    for night in range(ONSET, ONSET + 3):
        panel.run(monitor, night)
    summary = monitor.status()
    terminal.show(SimpleNamespace(summary=summary, monitor=monitor), as_json=False)
    printed, page = capsys.readouterr().out, parse(report.html(monitor)).text
    if setting == "segment":
        lists = [printed.split("worst segments")[1], page.split("The worst segments")[1]]
        lists += [*ranks(summary, "segment", "segment")[:1], explanation.headline(summary)]
        assert summary["verdict"] == "failing"
        figures = summary["segments"][panel.broken]["baseline"]
        assert figures["recent_coverage"] < 0.3 < 0.7 < figures["coverage"]
    else:
        lists = [printed.split("lately, for")[1], page.split("worst first")[1], explanation.headline(summary)]
        lists += ranks(summary, "part", "group")[:1]
        figures = explanation.ranked(summary)[0]
    assert {re.search(STORE, each)[0] for each in [*lists, stores(summary)[0]]} == {panel.broken}
    assert figures["rise"]["since"] == "2023-12-08T00:00:00+00:00"
    assert figures["rise"]["labelled"] == 3 * 150


@pytest.mark.slow
@pytest.mark.parametrize(
    ("shape", "settings", "top"),
    [((3000, 20), {"segment": "series", "max_segments": 10_000}, 50), ((100, 5), {"by": "series"}, 10)],
    ids=["segment", "by"],
)
def test_its_series_fill_the_top_of_the_list_although_top_sellers_miss_more(shape, settings, top):
    panel = Panel(10, *shape)
    found = stores(panel.monitor(ONSET + 3, **settings).status())
    assert found[:top].count(panel.broken) >= 0.7 * top


def test_a_few_unlucky_labels_rank_below_many_that_fall_short():
    shops = {"unlucky": [99], "short": [99, 1, 1, 1] * 25, "fine": [1] * 100}
    monitor = cpmon.Monitor(method="split", segment="shop")
    monitor.calibrate({"shop": ["idle"] * 19, "prediction": [0] * 19, "label": range(19)})
    for shop, labels in shops.items():
        monitor.record({"shop": [shop] * len(labels), "prediction": [0] * len(labels), "label": labels})
    assert list(monitor.status()["segments"]) == ["short", "unlucky", "fine", "idle"]


@pytest.mark.parametrize("setting", ["segment", "by"])
def test_what_an_open_incident_names_comes_first_and_is_in_the_verdict(setting):
    script = [
        {"kind": "slice", "where": [{"column": "shop", "values": [shop]}], "closed": shop == "1"}
        for shop in "01"
    ]
    plain, named = (replayed(*each, **{setting: "shop"}).summary for each in ([], script))
    assert (stores(plain), stores(named)) == (["1", "0"], ["0", "1"])
    assert explanation.headline(named).startswith("Something broke. Where: shop is 0.")


@pytest.mark.parametrize("where", [None, "shop", [3], [{"values": ["0"]}], [{"column": "shop", "values": 0}]])
def test_a_plugins_odd_where_costs_no_summary(where):
    summary = replayed({"kind": "slice", "where": where}, segment="shop").summary
    assert [each["baseline"]["named_by"] for each in summary["segments"].values()] == [[], []]


def test_the_verdict_names_each_place_once():
    first = {"kind": "slice", "what": "Shop 7 misses.", "where": [{"column": "shop", "values": ["7"]}]}
    second = {"kind": "slice", "where": [{"column": "km", "above": 3}]}
    words = explanation.headline(replayed(first, second).summary)
    assert words == "Shop 7 misses. 1 more incident is open, where km is above 3."


@pytest.mark.slow
def test_a_class_that_was_always_weak_is_a_note():
    rng = np.random.default_rng(0)
    label = rng.choice([*"abc"], 6000, p=[0.46, 0.46, 0.08])
    sure = np.where(label == "c", rng.uniform(0.1, 0.5, 6000), rng.uniform(0.4, 1, 6000))
    log = pl.DataFrame(
        {f"p_{k}": np.where(label == k, sure, (1 - sure) / 2) for k in "abc"} | {"label": label}
    )
    summary = cpmon.replay(log, warmup=2000, method="split").summary
    figures = summary["classes"]["c"]["baseline"]
    assert (summary["verdict"], summary["incidents"], summary["weak_classes"]) == ("ok", [], ["c"])
    assert (next(iter(summary["classes"])), figures["rise"]) == ("c", None)
    assert figures["recent_coverage"] == pytest.approx(figures["coverage"], abs=0.1)
    assert explanation.findings(summary) == {"What to do": "Nothing."}
    assert [note for note in summary["notes"] if "the class c (" in note]
