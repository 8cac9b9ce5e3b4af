"""Rewrites of the graph. Each runs once for each body, however many sites call it."""
