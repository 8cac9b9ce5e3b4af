"""`stagec.jit`: staging a function from the arguments of its calls.

`function` finds or compiles the program for a call, which `calls` takes apart. `tracing` makes a
new program, in which the numbers among the arguments are `scalars`. `effects` repeats at each call
what the trace did besides returning, and `reasons` explains why a function was staged again.
"""
