"""Further architectures, which show whether a fix carries over. Never tune a kernel to them."""

from benchmarks.surveys import architecture_suite
from benchmarks.workloads.architectures import HELD_OUT

SUITE = architecture_suite("Held-out architectures", HELD_OUT)
