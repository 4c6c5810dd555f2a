"""Answers the rows that a classifier is surest of, and as many as `max_error` allows."""

from typing import Annotated, Any, NamedTuple

import numpy as np
import pydantic

from cpmon.plugin import (
    Answerer,
    Array,
    Block,
    Bools,
    Guarantee,
    InputError,
    Ints,
    Need,
    Options,
    Schema,
    Setup,
    scan,
)
from cpmon_methods.risks import BIN, CUSUM, cut, fit, forget, learn, tabulate

_QUANTILES, _GRID = 200, np.linspace(0, 1, 21)
"""Bins of confidence end at so many quantiles of the calibration rows, and at these values."""
_TRAFFIC, _REFIT = 2000, 32
"""The mix of confidences is that of about so many latest predictions. The cut is renewed after so many events."""
_BASE, _GROWTH, _PER_DELAY = 10.0, 4.0, 2.0
"""The terms of the cap: see `_cap`."""
_DELAYS = 100
"""The delay is a mean over about so many labels."""

_ACCOUNT = np.dtype(
    [
        *((name, "f8") for name in ("target", "debt", "delay")),
        ("longest", "f8"),  # the most that the delay has been since the debt was 0
        ("indebted", "i8"),  # how many labels have come since the debt was 0
        ("events", "i8"),
        ("lowest", "i8", 2),  # the least confident bin that is answered, of sound rows and of broken ones
        ("sound", "i8"),  # how many predictions have come since the last broken one
        ("labels", "u4"),  # it wraps around, which can only make a delay look shorter
    ],
    align=True,
)
_ISSUED = np.dtype([("labels", "u4"), ("answered", "?")])


def _names(given: Any) -> list[str]:
    """The command line reads `1` as a number and `true` as a flag, and gives several names as one text."""
    names = (
        given.split(",") if isinstance(given, str) else given if isinstance(given, list | tuple) else [given]
    )
    return [str(name).lower() if isinstance(name, bool) else str(name).strip() for name in names]


class SelectiveOptions(Options):
    only: Annotated[tuple[str, ...], pydantic.BeforeValidator(_names)] = ()
    """The classes that may be answers. By default all may."""


class _Tables(NamedTuple):
    account: Array
    bins: Array
    cusums: Array
    """Both have a row for the sound rows, and one for those with a broken input."""
    issued: Array


class Selective(Answerer):
    """Answers where the top probability is above a cut, which is set so that the answers err at `max_error`.

    The cut follows from the error that labels have shown at each confidence, and from the confidences of the latest
    predictions. Errors past the target build a debt, which lowers the target, and at a cap all rows are deferred.
    Rows with a broken input have a cut of their own, from their own labels, so at first they are deferred.
    The proof of the bound is in docs/answers.md.
    """

    name = "selective"
    Options = SelectiveOptions
    guarantee = Guarantee(
        "If A of the first T labels are of answered rows, at most e A + 4 sqrt(e T) + 3 D + 11 of those answers are "
        "wrong, where e is max_error.",
        "At most D other labels arrive between a prediction and its own. Where labels are sampled (label_probability) "
        "or held, only those in the sample count.",
    )
    state = {"edges": "_edges", "bins": "_bins", "cusums": "_cusums", "account": "_account"}

    def __init__(self, setup: Setup, options: SelectiveOptions) -> None:
        super().__init__(setup, options)
        self._allowed = np.array([name in options.only or not options.only for name in setup.classes])
        self._edges, self._bins, self._cusums = _GRID, np.zeros((2, 0), BIN), np.zeros((2, 2), CUSUM)
        self._account = np.zeros(1, _ACCOUNT)
        self._account["target"] = setup.max_error
        self._issued = setup.column("answered", dtype=_ISSUED)

    @classmethod
    def needs(cls, options: SelectiveOptions, schema: Schema) -> list[Need]:
        if unknown := [name for name in options.only if name not in schema.classes]:
            known = ", ".join(schema.classes[:20]) + ", ..." * (len(schema.classes) > 20)
            raise InputError(f"selective: only names {unknown[0]!r}, but the classes are {known}")
        return []

    def calibrate(self, block: Block) -> None:
        confidence = block.outputs.max(axis=1)[self._allowed[block.outputs.argmax(axis=1)]]
        levels = np.arange(_QUANTILES) / _QUANTILES
        own = np.quantile(confidence, levels, method="lower") if len(confidence) else _GRID
        self._edges = np.union1d(own, _GRID)
        place, wrong = self._read(block)
        self._bins = np.zeros((2, len(self._edges)), BIN)
        self._bins[0] = tabulate(place[place >= 0], wrong[place >= 0], len(self._edges), _TRAFFIC)
        self._account["sound"] = _TRAFFIC
        _renew(self._account[0], self._bins)

    def answers(self, block: Block, broken: Bools) -> Bools:
        tables = _Tables(self._account, self._bins, self._cusums, self._issued.values)
        result = np.zeros(len(block), np.bool_)
        _scan(tables, block.is_label, block.slot, *self._read(block), broken, result)
        return result

    def _read(self, block: Block) -> tuple[Ints, Bools]:
        """Return each event's bin, or -1 if its likeliest class may be no answer, and whether that class is wrong."""
        top = block.outputs.argmax(axis=1)
        place = self._edges[1:].searchsorted(block.outputs[np.arange(len(top)), top], "right")
        return np.where(self._allowed[top], place, -1), top != block.label

    def report(self) -> dict[str, Any]:
        account = self._account[0]
        answers = account["lowest"][0] < len(self._edges) and account["debt"] < _cap(account)
        return {
            "confidence": float(self._edges[account["lowest"][0]]) if answers else None,
            "debt": float(account["debt"]),
            "cap": _cap(account),
            "guarantee": self.guarantee._asdict(),
        }


@scan
def _cap(account: Any) -> float:
    """Return the debt from which nothing is answered. Only answers can repay it, so the cap must grow to let them."""
    growth = _GROWTH * np.sqrt(account["target"] * account["indebted"])
    return float(_BASE + growth + _PER_DELAY * account["longest"])


@scan
def _renew(account: Any, bins: Array) -> None:
    """From half the cap on, the error that is aimed at falls in a straight line to 0."""
    aim = account["target"] * min(2 * (1 - account["debt"] / _cap(account)), 1.0)
    for kind in range(2 if account["sound"] < _TRAFFIC else 1):
        _age_traffic(bins[kind])
        fit(bins[kind])
        account["lowest"][kind] = cut(bins[kind], aim)


@scan
def _scan(
    tables: _Tables, is_label: Bools, slot: Ints, place: Ints, wrong: Bools, broken: Bools, result: Bools
) -> None:
    account = tables.account[0]
    for i in range(len(slot)):
        issued, changed, kind = tables.issued[slot[i]], False, 1 if broken[i] else 0
        bins = tables.bins[kind]
        if is_label[i]:
            _settle(account, issued, wrong[i])
            if place[i] >= 0:
                changed = learn(bins, tables.cusums[kind], place[i], wrong[i], account["target"], _TRAFFIC)
        else:
            if broken[i] and account["sound"] >= _TRAFFIC:
                # What labels showed of one fault says nothing of the next.
                forget(bins, tables.cusums[kind])
                account["lowest"][kind] = len(bins)
            account["sound"] = 0 if broken[i] else account["sound"] + 1
            result[i] = place[i] >= account["lowest"][kind] and account["debt"] < _cap(account)
            issued["answered"], issued["labels"] = result[i], account["labels"]
            if place[i] >= 0:
                bins[place[i]]["traffic"] += 1
        account["events"] += 1
        if changed or account["events"] % _REFIT == 0:
            _renew(account, tables.bins)


@scan
def _settle(account: Any, issued: Any, wrong: bool) -> None:
    """Count a label. A debt that late labels ran up keeps its cap, or prompt ones would stop all answers."""
    if issued["answered"]:
        account["debt"] = max(0.0, account["debt"] + wrong - account["target"])
    account["delay"] += (np.uint32(account["labels"] - issued["labels"]) - account["delay"]) / _DELAYS
    account["labels"] += 1
    if account["debt"] > 0:
        account["indebted"] += 1
        account["longest"] = max(account["longest"], account["delay"])
    else:
        account["indebted"], account["longest"] = 0, account["delay"]


@scan
def _age_traffic(bins: Array) -> None:
    total = 0.0
    for each in bins:
        total += each["traffic"]
    if total > _TRAFFIC:
        for each in bins:
            each["traffic"] *= _TRAFFIC / total
