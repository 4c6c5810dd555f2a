"""The charts, as inline SVG. Each is drawn twice, since text that is scaled down to a phone cannot be read.

Nothing is told by colour alone: methods have panels or dashes, regimes patterns, and misses marks.
"""

import io
import re
import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from markupsafe import Markup
from matplotlib import style, ticker
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from cpmon.engine.jit import Floats
from cpmon.report.series import Series
from cpmon.watch import explanation

WIDE, NARROW = 920, 350
"""Widths in pixels, which is the unit of all lengths here."""
INK, GREY, RED, BLUE, BAND = "#1c2430", "#5b6675", "#b3261e", "#1f5fa8", "#8894a5"
REGIMES = {
    "stationary": ("#eef1f4", ""),
    "covariate_shift": ("#9cc7ee", "//"),
    "adversarial": ("#d5aee8", "xx"),
    "drift": ("#f5c577", "\\\\"),
}
_LINES = {"baseline": (GREY, (0, (4, 2))), "logged": (INK, (0, (1, 1.5)))}
_LEFT, _RIGHT, _GAP, _LETTER, _CELL = 48, 10, 30, 6.6, 2
_HUGE = 1e300
"""Larger numbers are drawn as infinite, since an axis cannot span them."""
_STYLE = {
    "svg.fonttype": "none",
    "font.size": 12,
    "text.parse_math": False,
    "text.color": INK,
    "axes.edgecolor": "#c5ccd6",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.spines.left": False,
    "axes.facecolor": "none",
    "axes.titlesize": 13,
    "axes.titlelocation": "left",
    "axes.formatter.limits": (-3, 5),
    "axes.titley": 1.0,
    "axes.grid": True,
    "axes.grid.axis": "y",
    "axes.axisbelow": True,
    "grid.color": "#e3e7ec",
    "xtick.color": GREY,
    "xtick.labelsize": 11,
    "ytick.color": GREY,
    "ytick.labelsize": 11,
    "ytick.left": False,
    "hatch.linewidth": 0.6,
    "legend.frameon": False,
    "legend.fontsize": 11.5,
    "legend.columnspacing": 1.3,
    "legend.borderaxespad": 0,
    "legend.borderpad": 0,
}
_drawing = threading.Lock()
"""matplotlib's style is global."""


class Chart(NamedTuple):
    wide: Markup
    narrow: Markup


def draw(series: Series, key: str) -> dict[str, Chart]:
    """Return the charts that have something to show. `key` keeps their ids apart from others on a page."""
    painters: dict[str, Callable[[Series, int], Figure]] = {"size": _size}
    if any(series.rolling(method).labels for method in series.methods) or series.spells():
        painters["coverage"] = _coverage
    if series.examples().size:
        painters["intervals"] = _intervals

    def svg(name: str, width: int) -> Markup:
        with _drawing, style.context(["default", _STYLE, {"svg.hashsalt": f"{key} {name} {width}"}]):
            return _inline(painters[name](series, width))

    return {name: Chart(svg(name, WIDE), svg(name, NARROW)) for name in painters}


def _inline(figure: Figure) -> Markup:
    """Return a figure for a page: without the prologue, a fixed size, or the ids that every figure has."""
    file = io.StringIO()
    figure.savefig(file, format="svg", transparent=True)
    body = re.sub(r'<g id="[^"]*"', "<g", file.getvalue().partition("</metadata>")[2])
    return Markup(f'<svg viewBox="0 0 {figure.bbox.width:g} {figure.bbox.height:g}">{body}')


def _panels(series: Series, width: int, heights: list[int], legend: int) -> tuple[Figure, list[Axes]]:
    """Return panels that lie under each other over the same rows, with room for so many lines of legend."""
    between = " " if width == WIDE else "\n"
    below = 32 + 14 * len(between.join(series.when(0)).splitlines()) + 20 * legend
    top = total = sum(heights) + _GAP * len(heights) + below
    figure, panels = Figure((width / 72, total / 72), 72), []
    for height in heights:
        top -= _GAP + height
        axes = figure.add_axes((_LEFT / width, top / total, 1 - (_LEFT + _RIGHT) / width, height / total))
        axes.set(xlim=(series.edges[0], series.end), xticks=[])
        axes.yaxis.set_major_locator(ticker.MaxNLocator(5, steps=[1, 2, 5, 10]))
        axes.yaxis.set_offset_position("right")
        panels.append(axes)

    span = series.end - series.edges[0]
    rows = ticker.MaxNLocator(width // 100 + 1, integer=True, steps=[1, 2, 3, 5, 10])
    ticks = [
        row
        for row in rows.tick_values(series.edges[0], series.end)
        if 0 <= row - series.edges[0] <= 0.96 * span
    ]
    labels = [f"{row:,.0f}\n{between.join(series.when(row))}".strip() for row in ticks]
    panels[-1].set_xticks(ticks, [f"row {labels[0]}", *labels[1:]])
    return figure, panels


def _marker(rows: Floats) -> str:
    """A line of few points needs marks, or a single one would not show."""
    return "." if len(rows) < 9 else "none"


def _legend(figure: Figure, handles: list[Any], columns: int) -> None:
    figure.legend(
        handles=handles, ncols=columns, loc="lower left", bbox_to_anchor=(0.005, 3 / figure.bbox.height)
    )


def _spans(axes: Axes, spans: Sequence[tuple[int, int]], height: float, **look: Any) -> None:
    """Fill these rows up to a share of the panel, as one shape on a grid.

    The briefest span then shows, and a thousand of them do not swell the page.
    """
    (left, right), cells = axes.get_xlim(), int(axes.bbox.width / _CELL)
    filled = np.zeros(cells + 1, np.bool_)
    for start, stop in (np.reshape(spans, (-1, 2)) - left) * cells / (right - left):
        first = min(round(start), cells - 1)
        filled[first : max(min(round(stop), cells), first + 1)] = True
    rows = left + np.flatnonzero(np.diff(filled, prepend=False)) * (right - left) / cells
    outline = np.resize([0, height, height, 0], 2 * len(rows))
    axes.fill(rows.repeat(2), outline, transform=axes.get_xaxis_transform(), **look)


def _shade(axes: Axes, series: Series, strong: bool = False) -> list[Patch]:
    """Shade the regimes. Returns a key to them."""
    key, spells = [], series.spells()
    for regime, (colour, hatch) in REGIMES.items():
        spans = [(each.start, each.end) for each in spells if each.regime == regime]
        if spans and (strong or hatch):
            look: dict[str, Any] = {"facecolor": colour, "linewidth": 0}
            look |= {"hatch": hatch, "edgecolor": "white"} if strong else {"alpha": 0.22}
            _spans(axes, spans, 1, zorder=0, **look)
            key.append(Patch(label=regime.replace("_", " "), **look))
    return key


def _regimes(axes: Axes, series: Series, width: int) -> list[Patch]:
    """Draw the regimes as a ribbon, and name each and its method where there is room."""
    axes.set(ylim=(0, 1), yticks=[])
    axes.set_title("regime, and the method in use")
    pixels = (width - _LEFT - _RIGHT) / (series.end - series.edges[0])
    for spell in series.spells():
        lines = [spell.regime.replace("_", " "), explanation.printable(spell.method or "")]
        room = (spell.end - spell.start) * pixels / _LETTER
        if words := "\n".join(line for line in lines if 0 < len(line) < room):
            plate = {"facecolor": REGIMES[spell.regime][0], "linewidth": 0, "pad": 1}
            axes.text(
                (spell.start + spell.end) / 2, 0.5, words, size=11.5, ha="center", va="center", bbox=plate
            )
    return _shade(axes, series, strong=True)


def _coverage(series: Series, width: int) -> Figure:
    part, rows, ribbon = series.part, series.edges[1:], bool(series.spells())
    lines = {name: line for name in series.methods if (line := series.rolling(name)).labels}
    onsets = series.onsets()
    entries = (4 + bool(onsets)) * bool(lines) + len({spell.regime for spell in series.spells()})
    columns = (5 if entries > 8 else 8) if width == WIDE else 2
    heights = [36] * ribbon + [150 if name == part["served"] else 100 for name in lines]
    figure, panels = _panels(series, width, heights, -(-entries // columns))
    regimes = _regimes(panels[0], series, width) if ribbon else []
    key: list[Any] = []

    for axes, (name, line) in zip(panels[ribbon:], lines.items(), strict=True):
        _shade(axes, series)
        served = " (served)" * (name == part["served"])
        axes.set_title(
            f"{explanation.printable(name)}{served}: {part['methods'][name]['verdict']}", weight="bold"
        )
        # A method that holds fills only the middle of its panel, so that noise does not look like trouble.
        around = 1 - part["alpha"] + 3 * np.nanmedian(1 - part["alpha"] - line.low) * np.array([-1, 1])
        lowest, highest = np.nanquantile(
            np.hstack([line.coverage, around, series.tolerated(name)]).clip(0, 1), [0, 1]
        )
        axes.set_ylim(lowest - 0.14 * (highest - lowest), highest + 0.04 * (highest - lowest))
        axes.yaxis.set_major_formatter(lambda value, _: f"{100 * value:g}%" if 0 <= value <= 1 else "")
        known = np.isfinite(line.coverage)
        band = axes.fill_between(rows[known], line.low[known], line.high[known], color=BAND, alpha=0.3, lw=0)
        band.set_label("noise band")
        goal = axes.axhline(
            1 - part["alpha"], color=INK, lw=1, ls=(0, (5, 3)), label=f"target {explanation.target(part)}"
        )
        floor = axes.axhline(series.tolerated(name), color=RED, lw=1, ls=(0, (1, 2.5)), label="tolerated")
        axes.plot(rows[known], line.coverage[known], color=BLUE, lw=1.8, marker=_marker(rows[known]))
        _spans(axes, explanation.alarms(part, name, series.end), 0.06, color=RED, linewidth=0)
        key = [goal, band, floor, Patch(color=RED, label="alarm (bar)")]
        key += [axes.axvline(row, color=RED, lw=1.4, label="incident began") for row in onsets][:1]
    _legend(figure, key + regimes, columns)
    return figure


def _size(series: Series, width: int) -> Figure:
    infinite = series.infinite(series.part["own"]) > 0
    columns = 4 if width == WIDE else 2
    figure, [axes] = _panels(
        series, width, [150], -(-(len(series.methods) + bool(infinite.any())) // columns)
    )
    axes.set_title("mean width" if series.part["task"] == "regression" else "mean number of classes")
    _shade(axes, series)
    rows, key = (series.edges[:-1] + series.edges[1:]) / 2, []
    for name in series.part["methods"]:
        colour, dashes = _LINES.get(name, (BLUE, "-"))
        key += axes.plot(
            rows,
            series.size(name),
            color=colour,
            ls=dashes,
            marker=_marker(rows),
            label=explanation.printable(name),
        )
    axes.set_ylim(0, 1.08 * axes.get_ylim()[1])
    if infinite.any():
        where: dict[str, Any] = {"transform": axes.get_xaxis_transform(), "label": "infinite sets"}
        key += axes.plot(rows[infinite], np.full(infinite.sum(), 0.97), "^", color=RED, ms=5, **where)
    _legend(figure, key, columns)
    return figure


def _intervals(series: Series, width: int) -> Figure:
    figure, [axes] = _panels(series, width, [190], 1)
    axes.set_title(f"intervals of {explanation.printable(series.part['own'])}, and labels")
    _shade(axes, series)
    examples = series.examples()
    rows, lower, upper, label = examples[:, :: -(-examples.shape[1] // (width // 7))]
    hit, label = (lower <= label) & (label <= upper), label.clip(-_HUGE, _HUGE)

    # The axis holds every label, and all but the most extreme bounds.
    bounds = np.concatenate([label, lower[abs(lower) < _HUGE], upper[abs(upper) < _HUGE]])
    least, most = np.quantile(bounds, [0.01, 0.99])
    least, most = min(least, label.min()), max(most, label.max())
    pad = 0.06 * (most - least) or 0.06 * abs(most) or 1
    axes.set_ylim(limits := (least - pad, most + pad))
    real = lower <= upper
    bottom, top = np.clip([lower[real], upper[real]], *limits)
    key = [
        axes.vlines(rows[real], bottom, top, "#8fb4dd", lw=3.4, label="interval"),
        *axes.plot(rows[hit], label[hit], "o", color=INK, ms=3, label="label inside"),
        *axes.plot(rows[~hit], label[~hit], "x", color=RED, ms=6.5, mew=1.8, label="missed"),
    ]
    _legend(figure, key, 3)
    return figure
