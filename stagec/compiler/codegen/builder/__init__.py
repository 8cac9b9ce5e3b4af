"""A small typed builder of MLIR. Its values and pointers can be imported without MLIR."""
