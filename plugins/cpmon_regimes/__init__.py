"""The built-in regime detector, and the policy `auto` that acts on it."""
