"""The commands that call a program, `run` and `bench`, and the files of arrays that they use."""

from __future__ import annotations

import argparse
import io
import statistics
import time
import zipfile
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path

import numpy as np

from stagec.cli import programs
from stagec.cli.inspecting import print_facts
from stagec.errors import InvalidValueError, OutOfMemoryError
from stagec.frontend.compiled import CompiledFunction
from stagec.frontend.tensor import Tensor
from stagec.ir import dims
from stagec.ir.dtypes import Array
from stagec.ir.types import HOST, DeviceRef, as_shape
from stagec.runtime.arrays.host import FeedFill, made_up
from stagec.runtime.arrays.placement import synchronize
from stagec.runtime.calling.parameters import Parameters
from stagec.runtime.calling.trees import leaf_paths, leaves_of
from stagec.runtime.weights.readers import open_npz, with_bfloat16
from stagec.support import config
from stagec.support.files import write_atomically
from stagec.support.formats import Format, check_input, format_by_name


def run(options: argparse.Namespace) -> None:
    function, names, given = _open(options)
    if options.output is not None:
        programs.check_output_is_no_input(options.output, options, function._function.origin)
        if format_by_name(options.output) not in (Format.NPY, Format.NPZ):
            raise InvalidValueError(
                f"the output must be a .npy or .npz file, not {str(options.output)!r}"
            )
    signature, parameters = function._program.signature, function._program.parameters
    arrays = _on_device(given, function.device)
    result = function(**signature.nest_arguments(arrays))
    leaves = map(np.asarray, leaves_of(signature.result, result))
    outputs = dict(zip(names or leaf_paths(signature.result, "result"), leaves, strict=True))
    for position in parameters.buffer_positions:
        outputs[f"updated.{signature.paths[position]}"] = np.asarray(arrays[position])
    if options.output is not None:
        write_arrays(options.output, outputs)
        return
    for name, array in outputs.items():
        print(f"{name}: {array.dtype}{list(array.shape)}\n{array}")


def bench(options: argparse.Namespace) -> None:
    if options.inputs and options.dim:
        raise InvalidValueError("the inputs give each dim its value; leave out --dim")
    started = time.perf_counter()
    if options.inputs:
        function, _, arrays = _open(options)
    else:
        weights = programs.read_weights(options)
        function, _ = programs.open_function(options, weights, dict(options.dim))
        arrays = _made_up(function._program.parameters, dict(options.dim))
    opening, signature = time.perf_counter() - started, function._program.signature
    arguments = signature.nest_arguments(_on_device(arrays, function.device))
    seconds = []
    for _ in range(1 + options.calls):
        started = time.perf_counter()
        function(**arguments)
        synchronize(function.device)
        seconds.append(time.perf_counter() - started)
    first, *timed = seconds
    times = {
        "opening": opening,
        "first call": first,
        "fastest": min(timed),
        "median": statistics.median(timed),
        "slowest": max(timed),
    }
    in_ms = {name: f"{1e3 * value:.3f} ms" for name, value in times.items()}
    on_cpu = function.device == HOST
    where = {"threads": config.get_num_threads()} if on_cpu else {"device": function.device}
    print_facts({**where, "calls": len(timed), **in_ms})
    if options.profile:
        print(f"\n{function.profile(**arguments)}")


def _open(
    options: argparse.Namespace,
) -> tuple[CompiledFunction, Sequence[str] | None, Sequence[Array]]:
    weights = programs.read_weights(options)
    return programs.open_function_for(options, weights, partial(_read_inputs, options.inputs))


def _made_up(parameters: Parameters, values: Mapping[str, int]) -> list[Array]:
    if values.keys() != parameters.dim_names:
        wanted = " ".join(f"--dim {name}=SIZE" for name in sorted(parameters.dim_names))
        raise InvalidValueError(f"give inputs, or exactly these dims: {wanted or 'none'}")
    arrays = []
    for type in parameters.types:
        shape = [int(size) for size in as_shape(dims.evaluate(s, values) for s in type.shape)]
        arrays.append(made_up(shape, type.dtype, FeedFill.Random))
    return arrays


def _read_inputs(files: Sequence[Path], paths: Sequence[str]) -> list[Array]:
    """An array for each of the parameters at `paths`."""
    arrays: list[Array] = []
    for file in files:
        held = read_arrays(file)
        arrays += _in_order(file, held, paths) if isinstance(held, dict) else [held]
    if len(arrays) != len(paths):
        raise InvalidValueError(
            f"the program takes {len(paths)} arrays ({', '.join(paths)}), "
            f"but the inputs hold {len(arrays)}"
        )
    return arrays


def _in_order(file: Path, held: dict[str, Array], paths: Sequence[str]) -> list[Array]:
    """An archive names its arrays by their paths, or by position as `np.savez` does."""
    for names in (paths, [f"arr_{position}" for position in range(len(held))]):
        if held.keys() == set(names):
            return [held[name] for name in names]
    raise InvalidValueError(
        f"{str(file)!r} holds {', '.join(held)}, but the program takes {', '.join(paths)}"
    )


def _on_device(arrays: Sequence[Array], device: DeviceRef) -> Sequence[Array | Tensor]:
    """The arrays where a program on `device` can use them as they are."""
    return arrays if device == HOST else [Tensor(array, device=device) for array in arrays]


def read_arrays(path: Path) -> Array | dict[str, Array]:
    """The array of a `.npy` file, or the arrays of numbers of a `.npz` file by name."""
    check_input(path, "a .npy or .npz file", InvalidValueError, Format.NPY, Format.NPZ)
    with path.open("rb") as file:
        try:
            loaded = np.load(file, allow_pickle=False)
        except MemoryError as error:
            raise OutOfMemoryError(f"{str(path)!r} cannot be read: {error}") from error
        except Exception as error:  # Damage shows in NumPy, zipfile, or the tokenizer.
            raise InvalidValueError(f"{str(path)!r} is no .npy or .npz file of numbers") from error
    if isinstance(loaded, np.ndarray):
        return with_bfloat16(loaded)
    # They are copied, since the program writes to those that are buffers.
    return {name: np.array(stored.read()) for name, stored in open_npz(path).arrays.items()}


def write_arrays(path: Path, arrays: Mapping[str, Array]) -> None:
    data = io.BytesIO()
    if format_by_name(path) is Format.NPZ:
        # `np.savez` would take an array named `file` or `allow_pickle` for its own argument.
        with zipfile.ZipFile(data, "w") as archive:
            for name, array in arrays.items():
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    np.save(member, array)
    elif len(arrays) == 1:
        np.save(data, next(iter(arrays.values())))
    else:
        raise InvalidValueError(f"there are {len(arrays)} outputs, so they need a .npz file")
    write_atomically(path, data.getbuffer())
