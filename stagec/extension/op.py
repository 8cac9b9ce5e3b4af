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

#: The type of one output, as `(dtype, shape)`.
OutputMeta: TypeAlias = tuple[Any, Sequence[SizeLike]]


class ExtensionOp:
    """The base class of an op that is defined outside stagec. Defining a subclass registers it.

    A subclass is usually a frozen dataclass. It has `infer_output_meta`, and one or more of the
    methods `elemental`, `cpu_kernel`, `gpu_kernel`, `expand` and `host_reference`. It runs by the
    first of them that fits the target.

    Its fields are its *payload*, and two ops are equal if their `family_id` and payload are. Fields
    compare by type and bits. They may be numbers, strings, bytes, dtypes, enums and NumPy arrays,
    nested in tuples, lists, dicts, frozensets, named tuples and dataclasses. An attribute that does
    not follow from the fields counts as a field too. In a class that is no dataclass, all do.
    """

    #: A name and a version, such as "package.op.v1". Raise the version when the meaning or the
    #: fields change. It belongs to the first class that has it, and applying another is an error.
    #: Defining a class again in its module replaces it.
    family_id: ClassVar[str]
    #: The number of inputs. It may be a property.
    input_count: ClassVar[int]
    #: The number of outputs. It may be a property.
    output_count: ClassVar[int]
    #: Roughly, the number of instructions in `elemental`. Fusion computes a value twice only if it
    #: is cheap.
    elemental_cost: ClassVar[int] = 20

    #: `elemental(self, b, *values)` gets a `MathBuilder` and a `Val` of each input, and returns a
    #: list with an element of each output. The inputs broadcast, and every output has their common
    #: shape. It runs inside its neighbors' kernels, on any target.
    elemental: Callable[..., Sequence[Val | float]]
    #: `cpu_kernel(self, k, *inputs, *outputs)` gets a `CpuKernel` and a `Memory` of each tensor,
    #: and builds the code of one task of the thread pool.
    cpu_kernel: Callable[..., None]
    #: `gpu_kernel(self, k, *inputs, *outputs)` gets a `GpuKernel` and a `Memory` of each tensor,
    #: and builds the code of one thread of a GPU.
    gpu_kernel: Callable[..., None]
    #: `expand(self, *tensors)` returns the list of outputs, computed with `F`, arrays and other
    #: extension ops. It also serves `vmap` and the export to ONNX.
    expand: Callable[..., Sequence[Tensor]]
    #: `host_reference(self, *arrays)` gets its own NumPy copies of the inputs while the program
    #: waits, and returns a list of arrays with exactly the inferred types. For bfloat16 it may
    #: return float32. The result must depend only on the payload and the inputs, since equal calls
    #: are merged and unused ones are dropped.
    host_reference: Callable[..., Sequence[Array]]

    #: `batch(self, tensors, mapped)` is the rule for `vmap`, which otherwise takes the expansion or
    #: the elemental rule. The examples lie along axis 0 of each tensor for which `mapped` is true,
    #: and of every output.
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
            identity.register(family, cls)

    def infer_output_meta(
        self, dtypes: Sequence[DType], shapes: Sequence[Shape]
    ) -> Sequence[OutputMeta]:
        """A list with `(dtype, shape)` for each output, given those of the inputs.

        A size is an int or a symbolic `Dim`, so compute with sizes rather than branch on them, and
        compare them with `require_equal`. Each call checks that no size is negative.
        """
        raise NotImplementedError("the op must define it")

    def __eq__(self, other: object) -> bool:
        """Compares classes and payloads. A dataclass replaces this with an `==` of its own."""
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
