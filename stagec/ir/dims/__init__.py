"""Symbolic sizes: integer polynomials over named dims, kept in a canonical form.

The same algebra describes the shapes of tensors and, in kernels, the indices into them. An
expression whose symbols cancel becomes a plain `int`, so `isinstance(size, int)` tests for a
static size.

`dim` has the class `Dim`, a sum of products of `atoms`. The arithmetic is in `polynomials` and
`division`, bounds are in `intervals`, and `rewriting` substitutes and evaluates. `comparing`
decides what `==` on sizes means.
"""

from stagec.ir.dims.atoms import (
    Atom,
    Bounds,
    Monomial,
    Shape,
    Size,
    Terms,
    all_atoms,
    atoms_of,
    key_of,
    symbols,
)
from stagec.ir.dims.comparing import by_form, by_value, check_hashable
from stagec.ir.dims.dim import Condition, Dim
from stagec.ir.dims.division import ceil_divide, floor_divide, modulo, round_up
from stagec.ir.dims.intervals import bounds, maximum, minimum, split_clip, stays_below
from stagec.ir.dims.polynomials import (
    add,
    from_atom,
    from_terms,
    lone_atom,
    multiply,
    product,
    subtract,
    terms_of,
)
from stagec.ir.dims.rewriting import (
    always_equal,
    evaluate,
    expand_remainders,
    probably_equal,
    substitute,
)

__all__ = [
    "Atom",
    "Bounds",
    "Condition",
    "Dim",
    "Monomial",
    "Shape",
    "Size",
    "Terms",
    "add",
    "all_atoms",
    "always_equal",
    "atoms_of",
    "bounds",
    "by_form",
    "by_value",
    "ceil_divide",
    "check_hashable",
    "evaluate",
    "expand_remainders",
    "floor_divide",
    "from_atom",
    "from_terms",
    "key_of",
    "lone_atom",
    "maximum",
    "minimum",
    "modulo",
    "multiply",
    "probably_equal",
    "product",
    "round_up",
    "split_clip",
    "stays_below",
    "substitute",
    "subtract",
    "symbols",
    "terms_of",
]
