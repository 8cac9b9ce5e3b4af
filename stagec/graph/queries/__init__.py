"""The queries of a `ModelGraph`. None of them recurses, so a graph may have any depth.

`walks` steps from record to record. The others work on the numbered nodes of `index`: `search`
finds nodes and patterns, and `paths`, `structure`, `dominance`, `cuts` and `orders` answer what
their names say.
"""
