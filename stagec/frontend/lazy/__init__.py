"""Ops outside a capture: recorded as cells, and computed together when a value is read."""
