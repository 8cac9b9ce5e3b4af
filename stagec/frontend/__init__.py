"""Python programs as graphs: tensors, functions on them, and capture."""
