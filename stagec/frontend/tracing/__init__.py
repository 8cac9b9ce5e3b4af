"""Capture: how a Python function becomes a graph, with its shared bodies and control flow."""
