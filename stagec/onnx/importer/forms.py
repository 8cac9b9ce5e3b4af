"""The forms in which branches and loops carry tensors and sequences.

Both branches, and all turns of a loop, have to give a value in one form. Sizes may differ within a
form. A sequence whose length differs is carried as `Packed`.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any, NamedTuple

from stagec.frontend.tensor import Tensor
from stagec.ir.dtypes import DType
from stagec.onnx.importer.packed import Outline, Packed, common_outline, outline_of


class NoCommonForm(Exception):
    """Two values differ in more than their sizes and their lengths."""


class Part(NamedTuple):
    """What some tensors have in common."""

    dtype: DType
    outline: Outline

    def joined(self, other: Part) -> Part:
        if self.dtype is not other.dtype or len(self.outline) != len(other.outline):
            raise NoCommonForm
        return Part(self.dtype, common_outline(self.outline, other.outline))


class Form(NamedTuple):
    """The class of a value, with a part for each of its tensors, or one for all in a `Packed`."""

    kind: type
    parts: tuple[Part, ...]

    @staticmethod
    def of(value: Any) -> Form:
        if isinstance(value, Packed):
            return Form(Packed, (Part(value.elements.dtype, value.outline),))
        kind, tensors = (Tensor, [value]) if isinstance(value, Tensor) else (type(value), value)
        return Form(kind, tuple([Part(x.dtype, x.shape) for x in tensors]))

    def joined(self, other: Form) -> Form:
        """The form that holds the values of both."""
        if self.kind is other.kind and len(self.parts) == len(other.parts):
            return Form(self.kind, tuple(map(Part.joined, self.parts, other.parts)))
        if not {self.kind, other.kind} <= {list, Packed}:
            raise NoCommonForm
        dtype, outline = reduce(Part.joined, self.parts + other.parts)
        known = tuple([size if size is None else outline_of((size,))[0] for size in outline])
        return Form(Packed, (Part(dtype, known),))

    def tensors_of(self, value: Any) -> list[Tensor]:
        """The tensors that carry a value which this form holds."""
        if self.kind is not Packed:
            return [value] if self.kind is Tensor else [*value]
        packed = value if isinstance(value, Packed) else Packed.of(value, *self.parts[0])
        return [packed.elements, packed.table]

    def value_of(self, tensors: Sequence[Tensor]) -> Any:
        """The inverse of `tensors_of`."""
        if self.kind is Packed:
            return Packed(tensors[0], tensors[1], self.parts[0].outline)
        return tensors[0] if self.kind is Tensor else self.kind(tensors)

    def made_by(self, make: Callable[[Part], Tensor]) -> Any:
        """A value of this form, whose tensors `make` gives."""
        parts = self.parts
        if self.kind is Packed:
            ((dtype, outline),) = parts
            parts = Part(dtype, (None,)), Part(DType.int64, (None, 1 + len(outline)))
        return self.value_of(list(map(make, parts)))


def forms_of(values: Sequence[Any]) -> list[Form]:
    return list(map(Form.of, values))


def common_forms(first: Sequence[Form], second: Sequence[Form]) -> list[Form]:
    return [a.joined(b) for a, b in zip(first, second, strict=True)]


def carried(forms: Sequence[Form], values: Sequence[Any]) -> list[list[Tensor]]:
    return [form.tensors_of(value) for form, value in zip(forms, values, strict=True)]


def restored(forms: Sequence[Form], tensors: Sequence[Sequence[Tensor]]) -> list[Any]:
    return [form.value_of(own) for form, own in zip(forms, tensors, strict=True)]
