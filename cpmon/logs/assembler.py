"""Makes rows of a logger's records: pairs requests with responses, splits batches, and names the columns."""

from collections import OrderedDict
from collections.abc import Iterable, Iterator
from functools import lru_cache
from itertools import islice
from typing import Any

from cpmon.config import Config
from cpmon.inputs.columns import MAX_FEATURES
from cpmon.inputs.names import plain
from cpmon.inputs.nested import Mapper, flatten
from cpmon.logs.logfile import Located
from cpmon.logs.reading import Findings, Reading
from cpmon.plugin.formats import Exchange, LogFormat
from cpmon.plugin.payloads import as_fields, by_row, named

MAX_WAITING = 500_000
"""How many requests or responses wait for their other half."""
Row = dict[str, Any]


class Assembler:
    """Reads the records of one stream, which holds either predictions or labels."""

    def __init__(
        self, format: LogFormat, config: Config, reading: Reading, labels: bool, findings: Findings
    ) -> None:
        self._reading = reading
        self.format, self.findings, self._config, self._labels = format, findings, config, labels
        self._mapper = mapper = Mapper(config)
        self._known_early = mapper.names.named - mapper.names.outputs - mapper.names.of("label")
        self._input_name = lru_cache(2 * MAX_FEATURES)(self._name_input)
        self._wants = lru_cache(2 * MAX_FEATURES)(mapper.wants)
        self.waiting: OrderedDict[str, Exchange] = OrderedDict()
        """The halves that came first, oldest first."""

    def rows(self, records: Iterable[Located]) -> Iterator[Row]:
        for where, record in records:
            try:
                if not self.format.recognises(record):
                    raise ValueError(f"it is not a record of {self.format.name}")
                rows = self._take(self.format.read(record))
            except Exception as error:
                reason = f"it has no {error}" if isinstance(error, KeyError) else error
                self.findings.set_aside(where, reason, record)
                continue
            yield from rows
            if len(self.waiting) > MAX_WAITING:
                yield from self.release([next(iter(self.waiting))])

    def release(self, pairs: Iterable[str]) -> list[Row]:
        """Stop waiting for these halves. A response counts without its request, and then has no features."""
        return [row for pair in list(pairs) for row in self._alone(self.waiting.pop(pair))]

    def _alone(self, half: Exchange) -> list[Row]:
        if half.outputs is None:
            self.findings.counts["Requests without a response"] += 1
            return []
        self.findings.counts["Responses without their request, and so without features"] += 1
        try:
            return self._split(half)
        except ValueError as error:
            self.findings.set_aside(f"the response {half.id}", error, half.outputs)
            return []

    def _take(self, exchange: Exchange | None) -> list[Row]:
        if exchange is None:
            self.findings.counts["Records that are not about a prediction, and were passed over"] += 1
            return []
        if self._labels:
            values = exchange.outputs if exchange.labels is None else exchange.labels
            rows = [self._label(value, exchange.labels is None) for value in values or ()]
            return self._stamped(rows, exchange, self._config.label_timestamp)
        if exchange.labels is not None:
            raise ValueError("it holds labels, which are read apart from predictions")
        if exchange.pair is None:
            return self._alone(exchange) if exchange.outputs is None else self._split(exchange)

        other = self.waiting.pop(exchange.pair, None)
        if other is None or (other.outputs is None) == (exchange.outputs is None):
            self.waiting[exchange.pair] = exchange
            return [] if other is None or other == exchange else self._alone(other)
        request, response = (other, exchange) if other.outputs is None else (exchange, other)
        return self._split(
            response._replace(
                id=request.id or response.id,
                inputs=request.inputs,
                time=request.time or response.time,
                fields={**request.fields, **response.fields},
            )
        )

    def _split(self, exchange: Exchange) -> list[Row]:
        outputs, inputs, reading = exchange.outputs or [], exchange.inputs, self._reading
        if inputs is None:
            rows = [self._outputs(_named(output, reading.outputs)) for output in outputs]
        else:
            outputs = outputs if len(outputs) == len(inputs) else _reshaped(outputs, len(inputs))
            rows = [
                self._inputs(_named(one, reading.inputs)) | self._outputs(_named(other, reading.outputs))
                for one, other in zip(inputs, outputs, strict=True)
            ]
        return self._stamped(rows, exchange, self._config.timestamp)

    def _stamped(self, rows: list[Row], exchange: Exchange, time: str) -> list[Row]:
        """Add what the record says of all its rows, where a row does not say it itself."""
        config = self._config
        shared = {time: exchange.time, **exchange.fields}
        if "model_version" in shared:
            shared[config.model_version] = shared.pop("model_version")
        ids = [name for name in config.id if plain(name) != plain(config.timestamp)]
        ids = ids if len(ids) == 1 else []
        for place, row in enumerate(rows):
            own = f"{exchange.id}:{place}" if place and exchange.id is not None else exchange.id
            spelled = {plain(name): name for name in row}
            for name, value in (dict.fromkeys(ids, own) | shared).items():
                if value is not None and row.get(name := spelled.get(plain(name), name)) is None:
                    row[name] = value
        return rows

    def _label(self, value: Any, is_row: bool) -> Row:
        if is_row or isinstance(value, dict):
            return self._outputs(value)
        if isinstance(value, list) and len(value) != 1:
            raise ValueError(f"a label is one value, but this has {len(value)}")
        return {self._config.label: value[0] if isinstance(value, list) else value}

    def _outputs(self, value: Any) -> Row:
        row: Row = {}
        for name, item in as_fields(value).items():
            if isinstance(item, list | dict) and self._wants(name):
                row.update(flatten(name, item, self._mapper.whole))
            else:
                row[name] = item
        return row

    def _inputs(self, value: Any) -> Row:
        """Inputs are known at the prediction, so they are features. One as large as an image is left out."""
        if not isinstance(value, dict):
            value = dict(enumerate(value)) if isinstance(value, list) else {0: value}
        row: Row = {}
        for key, item in value.items() if len(value) <= MAX_FEATURES else ():
            if not isinstance(item, list | dict):
                row[self._input_name(key)] = item
                continue
            leaves = list(islice(flatten(str(key), item, set()), MAX_FEATURES + 1))
            if len(leaves) <= MAX_FEATURES:
                row.update((self._input_name(path), leaf) for path, leaf in leaves)
        return row

    def _name_input(self, key: str | int) -> str:
        """An input gets the prefix of features, unless the settings ask for it by its own name."""
        name = str(key)
        asked_for = plain(name) in self._known_early or self._mapper.names.is_feature(name)
        return name if asked_for else f"x_{name}"


def _named(row: Any, names: tuple[str, ...]) -> Any:
    """Give a row of bare values the names of `--read inputs=` or `--read outputs=`."""
    if not names or isinstance(row, dict):
        return row
    return named(names, row if isinstance(row, list) else [row])


def _reshaped(outputs: list[Any], count: int) -> list[Any]:
    """A flat list, or a dict of them, may be one row or many. The number of inputs tells which."""
    if count == 1 and outputs and not any(isinstance(value, list | dict) for value in outputs):
        return [outputs]
    if len(outputs) == 1:
        rows = by_row(outputs[0]) if isinstance(outputs[0], dict) else outputs[0]
        if isinstance(rows, list) and len(rows) == count:
            return rows
    raise ValueError(f"the request has {count} rows, but the response {len(outputs)}")
