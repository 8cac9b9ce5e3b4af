"""Arrays, as the runtime holds them.

`memory.py` allocates on the host, and `recycling.py` reuses large blocks. `host.py` views, copies
and compares NumPy arrays, `dlpack.py` exchanges them with other libraries, and `placement.py` does
the same for an array that may be on a GPU.
"""
