"""Arrays: their memory, their layout and their devices."""
