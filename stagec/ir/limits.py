"""How large and how deeply nested the parts of a program may be. docs/limits.md lists them all."""

from __future__ import annotations

from stagec.errors import InvalidValueError, ShapeError

#: The axes of a tensor.
MAX_RANK = 32
#: The elements of a tensor, and the bytes of a run's working memory.
MAX_SIZE = 2**62
#: How deeply bodies, branches, loops and `vmap`s may nest.
MAX_NESTING = 64
#: How deeply containers may nest in one argument or result.
MAX_TREE_DEPTH = 64
#: How deeply `nn` modules may nest.
MAX_MODULE_DEPTH = 150
#: How often a program may use weights and constants. A body's uses count at each of its sites.
MAX_WEIGHT_USES = 1_000_000
#: How deeply `//`, `%`, minimum and maximum may nest in a size.
MAX_SIZE_DEPTH = 64
#: How many terms a product of two sizes may have.
MAX_SIZE_TERMS = 10_000
#: How many factors the terms of a size may have in all, once its products are multiplied out.
MAX_SIZE_LENGTH = 1_000_000
#: How many factors one of those products may have.
MAX_SIZE_DEGREE = 256
#: How deeply branches and loops may nest in an exported ONNX model. Protobuf reads 100 levels, and
#: each takes three.
MAX_ONNX_CONTROL_DEPTH = 30
#: How deeply graphs and functions may nest in an imported ONNX model.
MAX_ONNX_NESTING = 32
#: The nodes of an imported ONNX model, if a function's are counted at each of its calls.
MAX_ONNX_NODES = 2_000_000


def check_nesting(depth: int) -> None:
    """Refuses a graph that lies inside too many others."""
    if depth > MAX_NESTING:
        raise InvalidValueError(
            f"bodies, branches, loops and vmaps nest more than {MAX_NESTING} deep; a traced "
            "function cannot call itself without end, so repeat it with F.while_loop"
        )


def check_weight_uses(count: int) -> None:
    """Refuses a program whose nested call sites name too many weights."""
    if count > MAX_WEIGHT_USES:
        raise InvalidValueError(
            f"the program uses weights and constants more than {MAX_WEIGHT_USES:,} times, counting "
            "those of a body at each of its sites; repeat the body with F.while_loop"
        )


def check_size(length: int = 0, depth: int = 0, degree: int = 0, terms: int = 0) -> None:
    """Refuses a symbolic size that has grown too large to work with."""
    if length > MAX_SIZE_LENGTH:
        excess = f"multiplies out to more than {MAX_SIZE_LENGTH:,} factors"
    elif terms > MAX_SIZE_TERMS:
        excess = f"multiplies out to more than {MAX_SIZE_TERMS:,} terms"
    elif depth > MAX_SIZE_DEPTH:
        excess = f"nests //, %, minimum and maximum more than {MAX_SIZE_DEPTH} deep"
    elif degree > MAX_SIZE_DEGREE:
        excess = f"multiplies more than {MAX_SIZE_DEGREE} dims"
    else:
        return
    raise ShapeError(
        f"a symbolic size {excess}; narrow the dims with Dim(name, min=..., max=...), or stage "
        "with fixed sizes"
    )
