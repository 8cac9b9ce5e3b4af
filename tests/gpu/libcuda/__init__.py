"""A stand-in for NVIDIA's libcuda.so.1, behind which stands the simulator."""
