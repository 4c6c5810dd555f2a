"""`cpmon serve`: durable monitors behind HTTP, and the rules and dashboard that read their metrics.

The way of a request: `server` -> `auth` -> `routes` -> `registry` -> `worker` -> `batches` -> `store`.
"""
