"""All that a plugin imports. The built-in ones use nothing else."""

from cpmon.engine.block import ARRIVED_AT, ISSUED_AT, Block
from cpmon.engine.jit import Array, Bools, Floats, Ints, inline, kernel, read_only, reduction, scan
from cpmon.engine.keys import uniform, uniforms
from cpmon.engine.pending import Column
from cpmon.engine.quantiles import dot, order_statistic, rank, slide
from cpmon.engine.sets import (
    BASELINE,
    HIGH,
    LOW,
    OWN,
    SCALE,
    SERVED_ALREADY,
    covers,
    interval_fit,
    members,
    widened,
)
from cpmon.engine.state import Stateful
from cpmon.engine.tables import Ragged, grown
from cpmon.engine.window import Weights, Window, weighted_quantile
from cpmon.errors import InputError
from cpmon.inputs.cells import category
from cpmon.plugin import prose
from cpmon.plugin.adjusters import Adjuster
from cpmon.plugin.answerers import DEFERRED, Answerer
from cpmon.plugin.formats import Exchange, LogFormat, Record
from cpmon.plugin.hookspecs import hookimpl
from cpmon.plugin.kinds import (
    MAX_WINDOW,
    Choice,
    Detector,
    Guarantee,
    Method,
    MethodOptions,
    Need,
    Options,
    Plugin,
    Policy,
    Regime,
    Schema,
    Score,
    Setup,
    SlidingOptions,
)
from cpmon.plugin.observers import (
    EXPECTED_MISSES,
    LISTED,
    Assessment,
    Calibration,
    Issued,
    Observer,
    Review,
    SetAside,
    Standing,
    negligible_miss_rate,
    surprise,
)
from cpmon.plugin.online import Event, OnlineMethod
from cpmon.plugin.payloads import parse_body, rows_of
from cpmon.plugin.screens import Screen, Screened

__all__ = [
    "ARRIVED_AT",
    "BASELINE",
    "DEFERRED",
    "EXPECTED_MISSES",
    "HIGH",
    "ISSUED_AT",
    "LISTED",
    "LOW",
    "MAX_WINDOW",
    "OWN",
    "SCALE",
    "SERVED_ALREADY",
    "Adjuster",
    "Answerer",
    "Array",
    "Assessment",
    "Block",
    "Bools",
    "Calibration",
    "Choice",
    "Column",
    "Detector",
    "Event",
    "Exchange",
    "Floats",
    "Guarantee",
    "InputError",
    "Ints",
    "Issued",
    "LogFormat",
    "Method",
    "MethodOptions",
    "Need",
    "Observer",
    "OnlineMethod",
    "Options",
    "Plugin",
    "Policy",
    "Ragged",
    "Record",
    "Regime",
    "Review",
    "Schema",
    "Score",
    "Screen",
    "Screened",
    "SetAside",
    "Setup",
    "SlidingOptions",
    "Standing",
    "Stateful",
    "Weights",
    "Window",
    "category",
    "covers",
    "dot",
    "grown",
    "hookimpl",
    "inline",
    "interval_fit",
    "kernel",
    "members",
    "negligible_miss_rate",
    "order_statistic",
    "parse_body",
    "prose",
    "rank",
    "read_only",
    "reduction",
    "rows_of",
    "scan",
    "slide",
    "surprise",
    "uniform",
    "uniforms",
    "weighted_quantile",
    "widened",
]
