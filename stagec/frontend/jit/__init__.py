"""`stagec.jit`: staging a function from the arguments of its calls."""

# Whole, before any of its modules: two threads that come in by both ways deadlock.
import stagec.functional  # noqa: F401
