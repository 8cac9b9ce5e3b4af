"""The callable on arrays: a compiled program with its weights, which knows nothing of tensors."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias, cast

from stagec.errors import WeightError
from stagec.ir.caching import computed_once
from stagec.ir.dtypes import Array
from stagec.ir.graph import Module
from stagec.ir.quantization import Quantization
from stagec.ir.types import Accelerator, TensorType
from stagec.runtime.arrays.placement import Memory
from stagec.runtime.calling.parameters import Parameters
from stagec.runtime.calling.signature import Signature
from stagec.runtime.weights.checks import check_weights, origin_of
from stagec.support.process import importing

if TYPE_CHECKING:  # These load LLVM or msgspec, which `import stagec` must not.
    from stagec.runtime.cpu.instance import CpuInstance
    from stagec.runtime.executable import Executable, Instance
    from stagec.runtime.host_calls import ExtensionCacheStore
    from stagec.runtime.profile import Recorder
    from stagec.runtime.program import Plan
    from stagec.runtime.weights.binding import Packed

_PLANS_KEPT = 1024

#: Gives the results for a flat tuple of arguments, or None if it leaves them to Python.
Shortcut: TypeAlias = Callable[[tuple[Any, ...]], tuple[Any, ...] | None]


class Wrapper(NamedTuple):
    """A class whose objects a shortcut takes beside arrays, and gives in their place."""

    #: What a new object is a copy of. All of its state must be in `__slots__`.
    model: object
    array_slot: str
    #: An object stands for its array only if this slot holds None.
    veto_slot: str


@dataclass(frozen=True, eq=False, repr=False)
class UnboundFunction:
    """Machine code and how to call it: what functions with different weights have in common."""

    name: str
    executable: Executable
    signature: Signature
    parameters: Parameters
    weights: Mapping[str, TensorType]
    #: The data of the unnamed weights, which every binding needs.
    snapshots: Mapping[str, Array]
    quantization: Quantization | None
    #: What was compiled: the module, or its text from an artifact. A pickle may hold neither.
    source: Module | str | None
    #: The weights that the program's layers were made without.
    omitted_weights: frozenset[str]
    _plans: dict[Hashable, Plan] = field(default_factory=dict, init=False)

    def checked(self, weights: Mapping[str, object]) -> Mapping[str, Array]:
        """The declared weights among those that a user gives. Raises if any does not fit."""
        return check_weights(self.weights, weights, self.omitted_weights)

    def with_snapshots(self, weights: Mapping[str, Array]) -> Mapping[str, Array]:
        """`weights` and the captured arrays together. A weight is read when it is looked up."""
        if not self.snapshots:
            return weights
        return ChainMap[str, Array](self.snapshots, weights)  # type: ignore[arg-type]

    def plan_for(self, arrays: Sequence[Memory]) -> Plan:
        """The plan for arguments of these dtypes and shapes, which are checked on first sight."""
        key = tuple([(array.shape, array.dtype) for array in arrays])
        plan = self._plans.get(key)
        if plan is None:
            plan = self.executable.plan(self.parameters.solve(arrays))
            if len(self._plans) >= _PLANS_KEPT:
                self._plans.clear()
            self._plans[key] = plan
        return plan


class ArrayFunction:
    """A program that takes a flat list of arrays on its device, and returns one.

    With `weights=None` it stays unbound.
    """

    def __init__(self, program: UnboundFunction, weights: Mapping[str, Array] | None = None):
        self.program = program
        self.is_on_gpu = isinstance(program.executable.device, Accelerator)
        self._instance: Instance | None = None
        #: Where the weights that were bound may be found again, to pack them for another target.
        self.origin: Mapping[str, object] = {}
        #: The fast path, once the function has been called often.
        self.shortcut: Shortcut | None = None
        self.wrapper: Wrapper | None = None
        self._may_have_shortcut = not program.signature.number_results and not self.is_on_gpu
        if weights is not None:
            self._instance = program.executable.bind(program.with_snapshots(weights))
            self.origin = origin_of(weights)

    @staticmethod
    def adopting(program: UnboundFunction, packed: Packed | None) -> ArrayFunction:
        """The function over weights that are packed already, such as those of an artifact."""
        if packed is None:
            return ArrayFunction(program, None if program.weights else {})
        function = ArrayFunction(program)
        function._instance = program.executable.adopt(packed)
        return function

    @property
    def packed(self) -> Packed | None:
        """The bound weights in the kernels' layout."""
        return None if self._instance is None else self._instance.packed

    @computed_once
    def extension_cache(self) -> ExtensionCacheStore:
        """What the program's host references have prepared."""
        with importing:
            from stagec.runtime.host_calls import ExtensionCacheStore

        host = self._instance and self._instance.host
        return host.cache if host else ExtensionCacheStore()

    def share_extension_cache(self, cache: ExtensionCacheStore) -> None:
        """Has the program's host references use `cache`, as those of other functions may."""
        self.extension_cache = cache
        if self._instance and self._instance.host:
            self._instance.host.cache = cache

    def share_weights_with(self, others: Iterable[ArrayFunction]) -> None:
        """Swaps its packed weights for equal ones of `others`, if any, to save memory."""
        assert self._instance is not None
        alike = [other._instance for other in others if other.is_on_gpu == self.is_on_gpu]
        self._instance.share_weights_with(alike)
        self.shortcut = None

    def check_is_bound(self) -> None:
        if self._instance is None:
            names = list(self.program.weights)
            listed = ", ".join(map(repr, names[:5])) + (", ..." if len(names) > 5 else "")
            raise WeightError(
                f"the weights ({listed}) are not bound; pass weights= when compiling or loading "
                "(--weights in a shell), or call what run.bind(weights) returns"
            )

    def __call__(self, arrays: Sequence[Any]) -> Sequence[Memory]:
        """Runs the program, by the fast path if it can. It must have no `wrapper`."""
        outputs = self.shortcut(tuple(arrays)) if self.shortcut else None
        return self.run(arrays) if outputs is None else outputs

    def run(self, arrays: Sequence[Any], recorder: Recorder | None = None) -> Sequence[Memory]:
        """Checks the types of `arrays`, and runs the program on them. It must be bound."""
        assert self._instance is not None
        outputs = self._instance.call(self.program, arrays, recorder)
        if self._may_have_shortcut and self.shortcut is None:
            self.shortcut = cast("CpuInstance", self._instance).shortcut(self.program, self.wrapper)
        return outputs
