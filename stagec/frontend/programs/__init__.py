"""Staged and compiled programs as users hold them: calling, exporting, loading and pickling."""
