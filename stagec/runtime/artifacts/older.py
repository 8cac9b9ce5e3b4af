"""Runs the programs of formats 2 and 3. Nothing else in stagec knows how those differ.

Their entry for a CPU is called like a recipe, so Python lays out each run. Their steps for a GPU
hold single calls where today's hold lists. Their dims may have the names of late sizes.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from stagec.ir import dims
from stagec.ir.dtypes import Array
from stagec.runtime.arrays.memory import address_of, check_room
from stagec.runtime.arrays.recycling import result_allocator
from stagec.runtime.cpu.instance import CpuInstance
from stagec.runtime.cpu.workspace import Workspace, pack_arguments
from stagec.runtime.executable import Executable
from stagec.runtime.function import UnboundFunction, Wrapper
from stagec.runtime.weights.binding import Packed

if TYPE_CHECKING:
    from stagec.runtime.profile import Recorder

#: A step that could be of only one kind did not always name it.
_CALL, _COPY = {"kind": "call"}, {"kind": "copy"}


class OlderExecutable(Executable):
    def adopt(self, packed: Packed) -> CpuInstance:
        return _OlderInstance(self.program, self.linkage, self.code, packed)


class _OlderInstance(CpuInstance):
    def _use(self, packed: Packed) -> None:
        super()._use(packed)
        self._workspaces: list[Workspace] = []

    def shortcut(self, function: UnboundFunction, wrapper: Wrapper | None) -> None:
        return None

    def _run_for(
        self, function: UnboundFunction, arrays: Sequence[Array], recorder: Recorder | None
    ) -> list[Array]:
        plan = function.plan_for(arrays)
        nbytes = sum(math.prod(shape) * dtype.itemsize for shape, dtype in plan.results)
        check_room(nbytes, "the results of a run")
        results = [result_allocator(shape, dtype)() for shape, dtype in plan.results]
        try:
            workspace = self._workspaces.pop()
        except IndexError:
            workspace = Workspace(self._linkage, self._code, address_of(self._table), self.host)
        with workspace.observed_by(recorder):
            workspace.run(plan, pack_arguments([*arrays, *results]))
        self._workspaces.append(workspace)
        return results


def with_todays_steps(data: Any) -> Any:
    """JSON data in which each branch and each loop has the form of format 4."""
    match data:
        case {"kind": "cond", "if_true": dict(if_true), "if_false": dict(if_false)}:
            return data | {"if_true": [_CALL | if_true], "if_false": [_CALL | if_false]}
        case {"kind": "loop", "test": dict(test), "step": dict(step), "carry": list(carry)}:
            copies = [_COPY | copy if isinstance(copy, dict) else copy for copy in carry]
            return data | {"test": [_CALL | test], "body": [_CALL | step, *copies]}
        case {"host": {"functions": list(functions)} as host}:
            return data | {"host": host | {"functions": list(map(_each_step, functions))}}
    return data


def _each_step(function: Any) -> Any:
    return list(map(with_todays_steps, function)) if isinstance(function, list) else function


def with_unreserved_dims(header: Any) -> Any:
    """A header in which no dim of the arguments has the name of a late size."""
    match header:
        case {"program": {"dims": list(names)}} if _unreserved(names) != names:
            return _renamed(header)
    return header


def _renamed(data: Any) -> Any:
    match data:
        case ["dim", str(name), low, high]:
            return ["dim", dims.unreserved(name), low, high]
        case list():
            return list(map(_renamed, data))
        case dict():
            entries = {key: _renamed(value) for key, value in data.items()}
            if isinstance(data.get("dims"), list):
                entries["dims"] = _unreserved(data["dims"])
            return entries
    return data


def _unreserved(names: list[Any]) -> list[Any]:
    return [dims.unreserved(name) if isinstance(name, str) else name for name in names]
