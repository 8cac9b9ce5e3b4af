"""The base class of extension ops."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, TypeAlias

from stagec.errors import StagecError
from stagec.extension import identity
from stagec.extension.definition import OpDefinition
from stagec.ir import payloads
from stagec.ir.dims import Shape
from stagec.ir.dtypes import DType
from stagec.ir.families import WAYS
from stagec.ir.types import SizeLike

if TYPE_CHECKING:
    from stagec.compiler.codegen.extensions.values import Val
    from stagec.frontend.tensor import Tensor
    from stagec.ir.dtypes import Array

OutputMeta: TypeAlias = tuple[Any, Sequence[SizeLike]]


class ExtensionOp:
    """An op that is defined outside stagec. A subclass is usually a frozen dataclass.

    Its fields are the payload: with `family_id`, they decide equality and cache keys. It has
    `infer_output_meta`, and one or more of the ways to run that are declared below. Of those that
    fit the target, the first is taken. Each gives a list with an entry for each output.
    """

    #: A name and a version, such as "package.op.v1". It belongs to one class.
    family_id: ClassVar[str]
    #: Either count may be a property of the payload.
    input_count: ClassVar[int]
    output_count: ClassVar[int]
    #: Roughly, the instructions of `elemental`. Fusion repeats only what is cheap.
    elemental_cost: ClassVar[int] = 20

    #: `elemental(self, b, *values)` computes an element of each output from one of each input.
    elemental: Callable[..., Sequence[Val | float]]
    #: `cpu_kernel(self, k, *inputs, *outputs)` builds the code of one task of the thread pool.
    cpu_kernel: Callable[..., None]
    #: `gpu_kernel(self, k, *inputs, *outputs)` builds the code of one thread of a GPU.
    gpu_kernel: Callable[..., None]
    #: `expand(self, *tensors)` computes the outputs with ordinary ops.
    expand: Callable[..., Sequence[Tensor]]
    #: `host_reference(self, *arrays)` computes them in NumPy, while the program waits.
    host_reference: Callable[..., Sequence[Array]]

    #: `batch(self, tensors, mapped)` is the rule for `vmap`. The examples lie along axis 0 of each
    #: tensor for which `mapped` is true, and of every output.
    batch: Callable[..., Sequence[Tensor]]

    #: The members that decide types and machine code. A host reference is found at binding.
    _called_members = (
        *(way for way in WAYS if way != "host_reference"),
        *("infer_output_meta", "batch", "family_id", "input_count", "output_count"),
        "elemental_cost",
    )

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if isinstance(family := vars(cls).get("family_id"), str):
            identity.announce(family, cls)

    def infer_output_meta(
        self, dtypes: Sequence[DType], shapes: Sequence[Shape]
    ) -> Sequence[OutputMeta]:
        """The dtype and the shape of each output. Sizes may be symbolic: see `require_equal`."""
        raise NotImplementedError("the op must define it")

    def __eq__(self, other: object) -> bool:
        """By class and payload, unless a subclass has an `==` of its own, as a dataclass does."""
        if type(other) is not type(self):
            return NotImplemented
        try:
            return payloads.encode(self, "") == payloads.encode(other, "")
        except StagecError:
            return self is other

    def __hash__(self) -> int:
        return hash(type(self))

    def _define(self) -> OpDefinition:
        return OpDefinition(self)
