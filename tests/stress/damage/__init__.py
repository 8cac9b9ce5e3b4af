"""Mutants of each kind of file that stagec reads, and the process that tries them."""
