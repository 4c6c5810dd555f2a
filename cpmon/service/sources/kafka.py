"""Reads Kafka topics. Offsets are stored with the monitor, so no group is joined and none is committed."""

import os
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from confluent_kafka import OFFSET_BEGINNING, Consumer, KafkaError, KafkaException, TopicPartition

from cpmon.errors import CpmonError
from cpmon.logs.logfile import Located
from cpmon.logs.reading import Findings
from cpmon.service.sources.feed import BATCH_BYTES, Delivery, Feed
from cpmon.service.store import log

LOOK_SECONDS = 10
"""How often the brokers are asked for new topics and partitions."""
PATIENCE = 3.0
MESSAGES = 2000
_DEFAULTS = {
    "enable.metrics.push": False,
    "group.id": "cpmon",
    "auto.offset.reset": "earliest",
    "queued.max.messages.kbytes": BATCH_BYTES // 256,
}
_FIXED = {"enable.auto.commit": False, "enable.auto.offset.store": False, "enable.partition.eof": True}


class Kafka(Feed):
    """Its position has the next offset of each `TOPIC/PARTITION`."""

    has_messages = True

    def __init__(self, position: dict[str, Any], topics: Sequence[str], settings: Mapping[str, Any]) -> None:
        super().__init__(position)
        given = {key: os.path.expandvars(v) if isinstance(v, str) else v for key, v in settings.items()}
        try:
            self._consumer = Consumer(_DEFAULTS | given | _FIXED, logger=log.getChild("kafka"))
        except KafkaException as error:
            raise CpmonError(f"Kafka refuses the settings: {error.args[0].str()}") from None
        self._topics, self._next_look = topics, 0.0
        self._assigned: set[str] = set()
        self._catching_up: set[str] = set()

    def deliveries(self, findings: Findings) -> Iterator[Delivery]:
        if time.monotonic() >= self._next_look:
            self._assign()
            self._next_look = time.monotonic() + LOOK_SECONDS
        while messages := self._consumer.consume(MESSAGES, 0.05):
            yield Delivery([record for message in messages if (record := self._take(message))])
            if len(messages) < MESSAGES:
                break
        self.behind = bool(self._catching_up)

    def close(self) -> None:
        self._consumer.close()

    def _assign(self) -> None:
        for topic in self._topics:
            try:
                described = self._consumer.list_topics(topic, PATIENCE).topics[topic]
            except KafkaException as error:
                raise CpmonError(f"Kafka does not answer: {error.args[0].str()}") from None
            if described.error:
                raise CpmonError(f"the topic {topic!r} cannot be read: {described.error.str()}")
            for partition in described.partitions:
                if (key := f"{topic}/{partition}") not in self._assigned:
                    offset = self.position.get(key, OFFSET_BEGINNING)
                    self._consumer.incremental_assign([TopicPartition(topic, partition, offset)])
                    self._assigned.add(key)
                    self._catching_up.add(key)

    def _take(self, message: Any) -> Located | None:
        key = f"{message.topic()}/{message.partition()}"
        if error := message.error():
            if error.code() != KafkaError._PARTITION_EOF:
                raise CpmonError(f"Kafka failed at {key}: {error.str()}")
            self._catching_up.discard(key)
            return None
        self.position[key] = message.offset() + 1
        if message.value() is None:  # a tombstone
            return None
        sent = message.timestamp()[1]
        return f"{key}, offset {message.offset()}", {
            "topic": message.topic(),
            "key": _text(message.key()),
            "headers": {name: _text(value) for name, value in message.headers() or ()},
            "body": message.value(),
            "ts": sent if sent > 0 else None,
        }


def _text(data: bytes | None) -> str | None:
    return None if data is None else data.decode(errors="backslashreplace")
