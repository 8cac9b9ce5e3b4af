"""What a kernel's graph reads and computes at an index, whichever loops a target puts around it."""
