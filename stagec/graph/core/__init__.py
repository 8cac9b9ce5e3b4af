"""The mutable form of a program, on which every part of `ModelGraph` works."""
