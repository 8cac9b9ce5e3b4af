"""Plans how a fused graph runs. Nothing here changes the graph.

`plan.py` makes the schedule, which has one of `functions.py` for each graph. `memory.py` gives
every value its place, and `steps.py` then says what the host does, for both targets. `launches.py`
numbers and describes the launches and checks for the runtime.
"""
