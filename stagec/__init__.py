"""A tensor compiler on MLIR that compiles a repeated block once."""
