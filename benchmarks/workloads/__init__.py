"""Work that is too long to describe in the file of its suite."""
