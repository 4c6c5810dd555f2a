"""A track's counts as one flat sum, so that those of versions and groups can be added up."""

from collections import Counter

from cpmon.pipeline.audit import METHODS, TOTALS
from cpmon.pipeline.track import Track

Tally = Counter[str]
_LEDGER = ("predictions", "pending", "expired", "repeats", "waiting", "orphans")


def totals(track: Track) -> Tally:
    """Return the counts that only grow, and the pending and waiting ones. A method's have its number in front."""
    book, watches = track.ledger.books[0], track.audit.watches
    counts = Counter({name: int(book[name]) for name in _LEDGER})
    counts.update({f"{method} {name}": watches[method][name].item() for method in METHODS for name in TOTALS})
    return counts


def recent(track: Track) -> Tally:
    """Return what each method's recent window holds."""
    counts: Tally = Counter()
    for method, watch in zip(METHODS, track.audit.watches, strict=False):
        counts[f"{method} recent"] = int(watch["recent"] + watch["open"])
        counts[f"{method} recent_misses"] = int(watch["recent_misses"] + watch["open_misses"])
    return counts


def closing(track: Track) -> Tally:
    """Return the totals of a track that is dropped: what was pending has expired, and what waited is an orphan."""
    counts = totals(track)
    counts["expired"] += counts.pop("pending")
    counts["orphans"] += counts.pop("waiting")
    return counts
