"""Random programs that run alike on F and on NumPy.

Inputs are small whole numbers, so most values are exact and may be compared, sorted or truncated.
Those that are rounded go only into continuous functions.

`STAGEC_RANDOM_PROGRAMS=1000` has a test run that many programs, and new ones each time, unless
pytest is given a `--hypothesis-seed`. `STAGEC_RANDOM_LARGE=1` gives them large shapes.
"""
