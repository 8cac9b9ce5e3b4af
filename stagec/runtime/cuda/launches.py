"""A kernel's launches for the values of its dims, and the graphs of launches that keep changing."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence

from stagec.errors import UnsupportedError
from stagec.ir import dims
from stagec.runtime.cuda.devices import LoadedModule, release_with
from stagec.runtime.cuda.interface import Driver, KernelCall
from stagec.runtime.cuda.steps import DeviceKernel
from stagec.runtime.cuda.submission import Submission

_LARGEST_GRID = (2**31 - 1, 65535, 65535)
#: The graphs that one stretch keeps. Sizes choose among a kernel's variants, or leave it out.
_GRAPHS_KEPT = 4


def calls_of(
    kernel: DeviceKernel,
    module: LoadedModule,
    values: Mapping[str, int],
    pointers: Sequence[int] = (),
) -> list[KernelCall]:
    """The launches whose grids are not empty. Their arguments are `pointers`, and then the dims."""
    calls = []
    for launch in kernel.launches:
        x, y, z = grid = [dims.evaluate(size, values) for size in launch.grid]
        if min(grid) <= 0:
            continue
        if any(size > most for size, most in zip(grid, _LARGEST_GRID, strict=True)):
            raise UnsupportedError(
                f"these sizes need a grid of {x} by {y} by {z} blocks, which is more "
                "than a GPU launches; split the work into several calls"
            )
        arguments = (*pointers, *[values[name] for name in launch.dims])
        function = module.function(launch.symbol, launch.shared_bytes)
        shape = (x, y, z), launch.block, launch.shared_bytes
        calls.append(KernelCall(function, *shape, arguments, launch.overlaps))
    return calls


class _Graph:
    """A CUDA graph, and the calls that it makes now."""

    def __init__(self, driver: Driver, calls: Sequence[KernelCall]) -> None:
        self.handle = driver.create_graph(calls)
        release_with(self, driver.destroy_graph, self.handle)
        self.calls: list[KernelCall | None] = [*calls]

    def update(self, driver: Driver, calls: Sequence[KernelCall]) -> None:
        for position, call in enumerate(calls):
            if call != self.calls[position]:
                self.calls[position] = None  # If this is interrupted, the node is written again.
                driver.update_graph(self.handle, position, call.arguments, call.grid)
                self.calls[position] = call


class Replayer:
    """Queues the calls of one stretch, whose grids and arguments may differ from run to run.

    To update a node of a graph costs about as much as a launch. So a graph serves only if at least
    half of the calls are as it has them, or as they were last time. No graph belongs to a size.
    """

    def __init__(self) -> None:
        #: By the functions that they launch, from the one that was used longest ago.
        self._graphs: dict[Hashable, _Graph] = {}
        self._last: Sequence[KernelCall] = ()

    def queue(self, submission: Submission, calls: Sequence[KernelCall]) -> None:
        driver = submission.driver
        has_choice = len(calls) > 1 and not submission.is_captured
        if has_choice and (graph := self._graph_for(driver, calls)):
            driver.replay(graph.handle, submission.stream)
        else:
            for call in calls:
                driver.launch(call, submission.stream)

    def _graph_for(self, driver: Driver, calls: Sequence[KernelCall]) -> _Graph | None:
        last, self._last = self._last, calls
        functions = tuple([id(call.function) for call in calls])
        graph = self._graphs.get(functions)
        if not (graph and _are_alike(graph.calls, calls)) and not _are_alike(last, calls):
            return None
        self._graphs[functions] = graph = self._graphs.pop(functions, None) or _Graph(driver, calls)
        if len(self._graphs) > _GRAPHS_KEPT:
            del self._graphs[next(iter(self._graphs))]
        graph.update(driver, calls)
        return graph


def _are_alike(earlier: Sequence[KernelCall | None], calls: Sequence[KernelCall]) -> bool:
    if len(earlier) != len(calls):
        return False
    return 2 * sum([old == new for old, new in zip(earlier, calls, strict=True)]) >= len(calls)
