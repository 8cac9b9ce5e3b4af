"""What makes a CPU's program a C library: its header, and the functions that the header declares.

`header.py` writes the header, and `session.py` generates its functions, with memory from
`blocks.py`. `processor.py` checks the CPU, `arguments.py` checks the inputs, and `failures.py` puts
into words what the program's entry reports. `weights.py` describes the weights file and maps it,
and `checksum.py` finds damage in it. `builder.py` adds what such code needs to the usual builder.
"""
