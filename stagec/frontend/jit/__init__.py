"""`stagec.jit`: staging a function from the arguments of its calls."""
