"""Replays a log through a monitor, as if its rows and labels arrived one by one."""

from cpmon.replays.api import Replay, replay
from cpmon.replays.replayer import Replayer

__all__ = ["Replay", "Replayer", "replay"]
