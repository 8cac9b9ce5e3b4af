"""What ops mean for values in registers, on any target.

`elementwise.py` has the rule for each elementwise function, `conversions.py` has the casts, and
`reductions.py` has the arithmetic of reductions and sorts. The other files implement functions of
float32 and float64 within 4 ulp, unless one says otherwise. They use only arithmetic, comparisons
and bit operations, so they vectorize and call no library. Their bounds hold whether or not
`Builder.fma` is fused.
"""
