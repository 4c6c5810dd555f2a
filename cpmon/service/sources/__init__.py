"""What `cpmon serve` reads by itself: followed files, Kafka topics, and events that a logger posts.

The way of a record: a feed (`files`, `kafka` or `sink`) -> `source` -> the registry. `runner` has the threads.
"""
