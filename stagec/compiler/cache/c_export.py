"""Writes a compiled function as a C library: a header, an object and a weights file."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from stagec.compiler.cache.exporting import compile_again, packed_for, retarget
from stagec.errors import InvalidTypeError, InvalidValueError, UnsupportedError
from stagec.ir.dims import by_form
from stagec.runtime.calling.trees import leaf_paths
from stagec.runtime.executable import Executable
from stagec.runtime.function import ArrayFunction
from stagec.runtime.target import GpuTarget, is_gpu_arch
from stagec.runtime.weights.checkpoint import files_of
from stagec.support.config import CPU_LEVELS
from stagec.support.files import check_is_no_input, write_together
from stagec.support.process import importing

_LEVELS = f"name one of the targets {', '.join(CPU_LEVELS)}"
_BIND_AGAIN = "export what run.bind(weights) returns (--weights in a shell)"


def library_paths(folder: Path, name: object) -> list[Path]:
    """Where the header, the object and the weights go. Refuses a name that C cannot take."""
    if not isinstance(name, str):
        raise InvalidTypeError(f"the name of a C library is a str, not {name!r}")
    if not re.fullmatch("[A-Za-z_][A-Za-z0-9_]*", name):
        raise InvalidValueError(
            f"the name {name!r} is no C identifier; use only ASCII letters, digits and "
            "underscores, and do not begin with a digit"
        )
    return [folder / f"{name}.{suffix}" for suffix in ("h", "o", "weights")]


@by_form
def export_c(
    function: ArrayFunction,
    folder: Path,
    name: str,
    target: str | None,
    output_names: Sequence[str] | None = None,
) -> None:
    """Carries out `CompiledFunction.export_c`. `output_names` replace the paths of the results."""
    paths, program = library_paths(folder, name), function.program
    for path in paths:
        check_is_no_input(path, files_of(function.origin))
    if is_gpu_arch(target):
        raise UnsupportedError(f"a C library runs on a CPU, and {target} is a GPU; {_LEVELS}")
    function.check_is_bound()
    try:
        with importing:
            from stagec.compiler.codegen.c.header import header_of
            from stagec.compiler.lowering.c_library import library_files
    except ImportError as error:
        raise UnsupportedError(f"writing a C library needs MLIR: {error}") from error

    executable = program.executable if target is None else retarget(program, target)
    _check_runs_alone(executable)
    if executable.linkage.size_words is None:  # Only Python can call the code of an older artifact.
        executable = compile_again(program, executable.target)
    packed = packed_for(function, executable, _BIND_AGAIN)
    program = replace(program, executable=executable)
    outputs = output_names or list(leaf_paths(program.signature.result, "result"))
    code, weights = library_files(program, packed, name)
    header, names = header_of(program, name, outputs).encode(), [path.name for path in paths]
    write_together(folder, dict(zip(names, [[header], [code], weights], strict=True)))


def _check_runs_alone(executable: Executable) -> None:
    target = executable.target
    if isinstance(target, GpuTarget):
        raise UnsupportedError(
            f"a C library runs on a CPU, and this program is for the GPU {target.arch}; "
            f"compile it for the CPU, or {_LEVELS}"
        )
    if "-linux" not in target.triple:
        raise UnsupportedError(f"a C library is for Linux, and this is {target.triple}; {_LEVELS}")
    if calls := list(executable.linkage.host_calls.values()):
        families = ", ".join(map(repr, sorted({call.family for call in calls})))
        raise UnsupportedError(
            f"a C library runs without Python, but the program calls the host reference of "
            f"{families}; give that op a kernel or an expansion",
            calls[0].location,
        )
