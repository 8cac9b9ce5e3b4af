"""The MLIR context of kernels, and the running of pass pipelines on them."""

from __future__ import annotations

import ctypes
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from mlir import ir
from mlir._mlir_libs import _mlirDialectsLLVM
from mlir._mlir_libs._mlir import globals as bindings
from mlir.passmanager import PassManager

from stagec.errors import InternalError
from stagec.support import resources
from stagec.support.process import delaying_exit

_DIALECTS = ("arith", "cf", "llvm", "math", "scf", "vector")

#: A context keeps every attribute that was ever made in it, so it is replaced now and then.
_USES_OF_A_CONTEXT = 128

# The bindings' `translate_module_to_llvmir` never frees the text that this function of MLIR's C API
# gives it, so it is called directly.
_TRANSLATE = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p)(
    ("mlirTranslateModuleToLLVMIRToString", ctypes.PyDLL(_mlirDialectsLLVM.__file__))
)
_POINTER_IN = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)
_FREE = ctypes.PYFUNCTYPE(None, ctypes.c_void_p)(("free", ctypes.pythonapi))


class _Contexts(threading.local):
    """Gives each thread a context to itself, because a context here takes no locks."""

    context: Any = None
    uses = 0

    def take(self) -> Any:
        if self.uses % _USES_OF_A_CONTEXT == 0:
            self.context = ir.Context(load_on_create_dialects=[])
            self.context.enable_multithreading(False)  # MLIR's threads would not survive a fork.
            for name in _DIALECTS:
                self.context.get_dialect_descriptor(name)  # Loads it without its Python module.
        self.uses += 1
        return self.context


_contexts = _Contexts()


@contextmanager
def kernel_context() -> Iterator[None]:
    """Activates an MLIR context and a location in which kernels can be built and lowered."""
    with delaying_exit(), _contexts.take(), ir.Location.unknown(), _without_dialect_modules():
        yield


@contextmanager
def _without_dialect_modules() -> Iterator[None]:
    """Keeps the bindings from importing `mlir.dialects.*`, whose op classes kernels do not use."""
    searched = bindings.dialect_search_modules
    if not searched:  # Another thread emptied the list, and may be restoring it right now.
        yield
        return
    bindings.dialect_search_modules = []
    try:
        yield
    finally:
        bindings.dialect_search_modules = searched


@delaying_exit()
def run_pipeline(module: Any, file: str) -> None:
    """Rewrites an `mlir.ir.Module` of kernels, in place, by the passes that `file` lists."""
    lines = resources.read_text(file).splitlines()
    passes = "".join(line.partition("//")[0].strip() for line in lines)
    try:
        module.operation.verify()  # A pass may abort the process on invalid IR.
        PassManager.parse(passes, module.context).run(module.operation)
    except ir.MLIRError as error:
        raise InternalError(f"kernels cannot be lowered to the llvm dialect: {error}") from error


@delaying_exit()
def translate(module: Any) -> str:
    """The LLVM IR of a module in the `llvm` dialect."""
    text = _TRANSLATE(_POINTER_IN(module.operation._CAPIPtr, b"mlir.ir.Operation._CAPIPtr"))
    try:
        return ctypes.string_at(text).decode()
    finally:
        _FREE(text)
