"""Symbolic sizes: integer polynomials over named dims, kept in a canonical form.

The same algebra describes the shapes of tensors and, in kernels, the indices into them. An
expression whose symbols cancel becomes a plain `int`, so `isinstance(size, int)` tests for a
static size.

`dim` has the class `Dim`, a sum of products of `atoms`. The arithmetic is in `polynomials` and
`division`, bounds are in `intervals`, and `rewriting` substitutes and evaluates. `comparing`
decides what `==` on sizes means, and `late` has the symbols that depend on data. The rest of stagec
uses all of them as one namespace, `dims`.
"""

# ruff: noqa: F403
from stagec.ir.dims.atoms import *
from stagec.ir.dims.comparing import *
from stagec.ir.dims.dim import *
from stagec.ir.dims.division import *
from stagec.ir.dims.intervals import *
from stagec.ir.dims.late import *
from stagec.ir.dims.polynomials import *
from stagec.ir.dims.rewriting import *
