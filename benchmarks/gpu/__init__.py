"""Checks and benchmarks that are exported here, and run on a machine with a GPU and no MLIR."""
