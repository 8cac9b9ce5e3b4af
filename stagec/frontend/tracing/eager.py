"""Runs functions with sizes from data outside a capture, with one program for all those sizes."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import TypeVar, cast

from stagec.frontend.lazy.evaluation import compute, run_graph
from stagec.frontend.lazy.values import common_device
from stagec.frontend.lazy.varying import dims_for
from stagec.frontend.storage import read
from stagec.frontend.tensor import Tensor, concrete, placeless, traced
from stagec.frontend.tracing.capture import Capture, current_scope, tracing
from stagec.ir import dims
from stagec.ir.dims import Shape, Size
from stagec.ir.dtypes import DType
from stagec.ir.graph import Graph
from stagec.ir.scopes import renumbered
from stagec.ir.types import HOST, Accelerator, TensorType
from stagec.runtime.arrays.placement import on_host

Function = TypeVar("Function", bound=Callable[..., tuple[Tensor, ...]])


def as_one_program(fn: Function) -> Function:
    """Marks a function of tensors alone. Outside a capture it is traced once for their types."""

    @functools.wraps(fn)
    def call(*tensors: Tensor) -> tuple[Tensor, ...]:
        return dims.by_form(fn)(*tensors) if current_scope() else _run(fn, tensors)

    return cast(Function, call)


def _run(fn: Callable[..., Sequence[Tensor]], tensors: Sequence[Tensor]) -> tuple[Tensor, ...]:
    values = [tensor._as_lazy() for tensor in tensors]
    device = common_device(values)
    if isinstance(device, Accelerator):
        tensors = [x._placed(device) if x.is_pending else x for x in tensors]
    compute([tensor._as_lazy() for tensor in tensors if tensor.is_pending])
    varying = {size for value in values for size in value.varying}
    names = dims_for([size for x in values for size in x.fixed_type[1] if size in varying])
    types = tuple([(x.dtype, tuple([names.get(size, size) for size in x.shape])) for x in tensors])
    graph = _trace(fn, types)
    arrays = run_graph(graph, [tensor._memory() for tensor in tensors], device or HOST)
    results = tuple([concrete(x) if device else placeless(on_host(x)) for x in arrays])
    for result, value in zip(results, graph.results, strict=True):
        pairs = zip(result.shape, value.shape, strict=True)
        mark_varying(result, *(size for size, traced in pairs if not isinstance(traced, int)))
    return results


@functools.lru_cache(maxsize=256)
@dims.by_form
def _trace(
    fn: Callable[..., Sequence[Tensor]], fixed_types: tuple[tuple[DType, Shape], ...]
) -> Graph:
    types = [TensorType(*fixed_type) for fixed_type in fixed_types]
    sizes = {str(size): size for x in types for size in x.shape if not isinstance(size, int)}
    scope = Capture(fn.__name__.lstrip("_"), sizes, HOST, allow_subgraphs=False).root
    with tracing(scope):
        results = fn(*(traced(scope.graph.add_parameter(type), scope) for type in types))
        scope.graph.results = tuple([read(result, scope) for result in results])
    for node in scope.graph.nodes:
        node.location = None  # Other lines will share the program.
    return renumbered(scope.graph)


def mark_varying(tensor: Tensor, *sizes: Size) -> Tensor:
    """Notes that these sizes of a concrete tensor came from data, so that they will vary."""
    numbers = {size for size in sizes if isinstance(size, int) and size > 1}
    if numbers and current_scope() is None and not tensor.is_shared:
        tensor._as_lazy().varying |= numbers
    return tensor


def sized_by(arguments: object, result: Tensor, fixed: Shape = ()) -> Tensor:
    """`result`, whose sizes other than the `fixed` ones vary if `arguments` hold a tensor."""
    if current_scope() is None and _has_tensor(arguments):
        mark_varying(result, *set(result.shape).difference(fixed))
    return result


def _has_tensor(value: object) -> bool:
    if isinstance(value, slice):
        return _has_tensor((value.start, value.stop))
    if isinstance(value, tuple | list):
        return any(map(_has_tensor, value))
    return isinstance(value, Tensor)
