"""The generator of attention, which holds the scores of only a few queries and keys at a time.

`softmax.py` has the loops of a task, `products.py` multiplies for it, and `masks.py` finds the keys
that need no products.
"""

from stagec.compiler.codegen.cpu.attention.softmax import emit_attention as emit_attention
