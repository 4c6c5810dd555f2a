from html.parser import HTMLParser

import polars as pl
import pytest

import cpmon
from traffic import log


class Page(HTMLParser):
    """A page's elements with their attributes, and its text."""

    def __init__(self, html):
        super().__init__()
        self.elements, self._words = [], []
        self.feed(html)
        self.text = " ".join("".join(self._words).split())

    def handle_starttag(self, tag, attributes):
        self.elements.append((tag, dict(attributes)))
        self._words.append(" ")

    def handle_data(self, data):
        self._words.append(data)

    def values(self, attribute, tag=None):
        return [each[attribute] for name, each in self.elements if attribute in each and tag in (None, name)]


@pytest.fixture(scope="session")
def parse():
    return Page


@pytest.fixture(scope="session")
def odd_name():
    return '<img src=x onerror="alert(1)"><b>$\\x{$&amp;{{7*7}}'


@pytest.fixture(scope="session")
def odd_replay(odd_name):
    """A classifier whose every name is markup: its own, a class's, a feature's, a group's, a segment's."""
    frame = log("classification", 2500, change=1500).rename({"p_a": f"p_{odd_name}", "x_a": f"x_{odd_name}"})
    frame = frame.with_columns(
        pl.col("label").replace("a", odd_name),
        pl.lit(1).alias(f"unused {odd_name}"),
        **{key: pl.lit(f"{key} {odd_name}") for key in ("site", "shop", "model_version")},
    )
    return cpmon.replay(frame, warmup=800, name=odd_name, by="site", segment="shop")
