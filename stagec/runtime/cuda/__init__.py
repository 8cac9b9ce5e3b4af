"""Runs programs on NVIDIA GPUs, through the CUDA driver.

`executable` is the place to start: it binds weights and makes a call. `steps` joins the schedule's
steps with their kernels, and `unrolling` turns them into `operations` for a set of sizes. Where
sizes depend on data, `late_operations` work out `launches` and `late_memory` in each run.

Every call or copy is a `submission` to one stream, and takes its memory from the `allocator`. Host
arrays travel by `staging`. `arrays` and `dlpack` hold a tensor's data, and `streams` has the public
`Stream`. At the bottom, `devices` opens a `driver` for each GPU, behind the `interface` that a
simulator can implement too.
"""
