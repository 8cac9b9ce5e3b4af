"""Plans how a fused graph runs. Nothing here changes the graph.

`plan.py` makes the schedule: a function for each graph, and the table of weights. `memory.py` gives
every value its place. `launches.py` numbers and describes the launches and checks for the runtime.
"""
