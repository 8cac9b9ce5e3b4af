"""How the Python arguments and results of a call map to the flat arrays of a program.

`trees.py` takes nested values apart, and `statics.py` compares the parts that are no tensors.
`signature.py` holds the structure that a function was staged with, and `parameters.py` checks the
arrays of a call and finds the values of the dims.
"""
