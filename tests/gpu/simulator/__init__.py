"""Runs the LLVM IR of GPU kernels on an x86-64 host, and is stricter than a GPU about their faults.

`driver` is the device that the runtime sees. `kernels` rewrites a kernel for the host, with
`checks` before its instructions, and with `intrinsics` and `warps` in place of NVVM's. The `.ll`
files schedule the threads and watch the memory.
"""

from tests.gpu.simulator.driver import Simulator
from tests.gpu.simulator.faults import SimulatorError

__all__ = ["Simulator", "SimulatorError"]
