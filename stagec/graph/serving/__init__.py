"""Finalizing, placing, running and timing a graph."""
