"""`stagec.jit`: staging a function from the arguments of its calls.

`function` finds or compiles the program for a call. Its signature comes from `calls`, and the state
that the function reads from `states`. `tracing` makes a new program, in which the numbers among the
arguments are `scalars`. `effects` repeats at each call what the trace did besides returning.
"""
