"""Rewrites of a whole function that users ask for, such as `vmap`."""
