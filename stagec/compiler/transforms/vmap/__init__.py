"""Turns a graph for one example into a graph for a whole batch, with one rule for each op."""
