"""`x[key]` and `x[key] = value`: what a subscript selects, and how that is read and written."""
