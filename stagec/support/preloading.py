"""Has an idle core load MLIR's shared library, which takes as long as a small program's passes."""

from __future__ import annotations

import ctypes
import importlib.util
import os
import sys
import threading
from contextlib import suppress
from functools import cache

from stagec.support import config
from stagec.support.process import delaying_fork

_LIBRARY = os.path.join("_mlir_libs", "libMLIRPythonCAPI.so")
#: Unlike `ctypes.CDLL` and an import, a call of this releases the GIL.
_dlopen = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_char_p, ctypes.c_int)(
    ("dlopen", ctypes.CDLL(None))
)


@cache
def start_loading_mlir() -> None:
    """An import of MLIR then waits for what is left. It also reports any failure to load."""
    if "mlir" in sys.modules or config.threads_for_a_run() == 1:
        return
    package = importlib.util.find_spec("mlir")
    folders = list(package.submodule_search_locations or ()) if package else []
    with suppress(RuntimeError):  # The import can do without a thread.
        threading.Thread(target=_load, args=(folders,), name="stagec-mlir", daemon=False).start()


def _load(folders: list[str]) -> None:
    with delaying_fork:
        for folder in folders:
            if _dlopen(os.fsencode(os.path.join(folder, _LIBRARY)), sys.getdlopenflags()):
                return
