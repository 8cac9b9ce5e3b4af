"""The mutable form of a program, on which every part of `ModelGraph` works.

A `Program` has a `Store` for its entry and for each body. A store holds records of nodes and
values. `conversion` loads the compiler's immutable graphs into stores, and emits new ones from
them. `transactions` undoes failed changes, and keeps changes and runs apart.
"""
