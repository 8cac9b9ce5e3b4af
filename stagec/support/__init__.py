"""Plumbing that knows nothing of tensors or programs.

`config.py` has the settings. `files.py` writes users' files, `formats.py` tells what a file is, and
`resources.py` finds the package's own. `process.py` copes with forks, Ctrl-C and exits, `system.py`
counts cores and memory, `threads.py` shares out jobs, `progress.py` draws the progress line,
`llvm.py` sets up llvmlite, and `preloading.py` loads MLIR ahead of its import.
"""
