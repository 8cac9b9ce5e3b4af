"""Pickles a callable as the fields and sections of an artifact, so that unpickling never compiles.

Each section is an array, which protocol 5 can pass out of band, without a copy.
"""

from __future__ import annotations

import pickle
import time
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from stagec.frontend.compiled import CompiledFunction
from stagec.frontend.programs.reuse import adopt
from stagec.frontend.tracing.static_objects import as_stored
from stagec.ir import families
from stagec.ir.dims import by_form
from stagec.ir.dtypes import Array
from stagec.runtime.artifacts.artifacts import Artifact, read_artifact, write_artifact
from stagec.runtime.artifacts.container import FORMAT_VERSION, Contents, check_version
from stagec.runtime.executable import Packed
from stagec.runtime.unbound import UnboundFunction

#: What `pickle` raises for a class or an object that it cannot name, or cannot find again.
_NOT_BY_NAME = (pickle.PickleError, AttributeError, ImportError, TypeError)


@by_form
def reduce(program: UnboundFunction, packed: Packed | None) -> tuple[Any, ...]:
    """What `CompiledFunction.__reduce__` gives."""
    header, sections = write_artifact(Artifact(program, packed))
    arrays = {name: np.frombuffer(data, np.uint8) for name, data in sections.items()}
    # The header only describes the classes and objects in a result. A pickle can often hold them.
    result = None
    with suppress(*_NOT_BY_NAME):
        result = pickle.dumps(program.signature.result)
    return rebuild, (FORMAT_VERSION, header, arrays, result, *_host_classes(program))


def _host_classes(program: UnboundFunction) -> Iterator[bytes]:
    """The class of each host reference, by name. Loading that imports it, and so its family."""
    for family in {call.family for call in program.executable.linkage.host_calls.values()}:
        with suppress(*_NOT_BY_NAME):
            yield pickle.dumps(families.classes.get(family))


@by_form
def rebuild(
    version: int,
    header: Mapping[str, Any],
    arrays: Mapping[str, Array],
    result: bytes | None,
    *host_classes: bytes,
) -> CompiledFunction:
    started = time.perf_counter()
    check_version(version)
    for cls in host_classes:
        with suppress(*_NOT_BY_NAME):
            pickle.loads(cls)
    sections = {name: array.data for name, array in arrays.items()}
    program, packed = read_artifact(Contents(header, sections))
    program = replace(program, signature=as_stored(program.signature))
    if result is not None:
        with suppress(*_NOT_BY_NAME):
            signature = replace(program.signature, result=pickle.loads(result))
            program = replace(program, signature=signature)
    return adopt(program.loaded_since(started), packed)
