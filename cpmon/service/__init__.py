"""`cpmon serve`: durable monitors behind HTTP, and the rules and dashboard that read their metrics.

The way of a request: `server` -> `gate` -> `routes` -> `roster` -> `keeper` -> `batches` -> `store`.
"""
