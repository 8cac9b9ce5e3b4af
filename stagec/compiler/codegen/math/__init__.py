"""Mathematical functions of float32 and float64 within 4 ulp, written on the builder.

They use only arithmetic, comparisons and bit operations, so they vectorize on any target and call
no library. Their bounds hold whether or not `Builder.fma` is fused.
"""
