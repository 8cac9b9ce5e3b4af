"""A deep transformer on each runtime, as programs that time their own start."""
