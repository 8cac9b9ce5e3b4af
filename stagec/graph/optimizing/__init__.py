"""Running transforms on a graph until they change nothing."""
