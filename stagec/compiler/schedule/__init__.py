"""From graphs to a program: weight layouts, fusion groups and the memory plan."""
