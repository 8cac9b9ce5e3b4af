"""A call of each function of `F`, and the same work in NumPy and in PyTorch.

Where a peer would give a view of rearranged elements, it copies them, as stagec does.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from operator import attrgetter
from typing import Any, TypeAlias

import numpy as np

#: Operands are squares, of about a thousand and of a million elements.
SIDES = (32, 1000)

#: The functions that are not timed, by the reason.
NOT_COMPUTING = {
    "answers a question about dtypes": "can_cast finfo iinfo isdtype result_type",
    "makes a tensor from no tensor's values": (
        "arange constant_external empty empty_like eye full full_like linspace ones ones_like "
        "zeros zeros_like"
    ),
    "gives its operand's elements as they are, which a peer does without a copy": (
        "asarray conj expand_dims flatten from_dlpack positive real reshape squeeze"
    ),
    "is control flow or state": "buffer_load buffer_store buffer_store_slice cond while_loop",
}

_Operand: TypeAlias = Callable[[np.random.Generator, int], np.ndarray]

#: How a peer does the work: by its function of the same name (None), by that of another name, or
#: by a function of the peer's module and the operands.
_Form: TypeAlias = str | Callable[..., Any] | None


def _real(random: np.random.Generator, side: int) -> np.ndarray:
    return random.standard_normal((side, side), np.float32)


def _between(low: float, high: float) -> _Operand:
    return lambda random, side: random.uniform(low, high, (side, side)).astype(np.float32)


def _row(random: np.random.Generator, side: int) -> np.ndarray:
    return random.standard_normal(side, np.float32)


def _sorted_row(random: np.random.Generator, side: int) -> np.ndarray:
    return np.sort(_row(random, side))


def _truth(random: np.random.Generator, side: int) -> np.ndarray:
    return _real(random, side) > 0


def _integer(random: np.random.Generator, side: int) -> np.ndarray:
    return random.integers(0, 16, (side, side), np.int32)


def _order(random: np.random.Generator, side: int) -> np.ndarray:
    return random.permutation(side)


def _orders(random: np.random.Generator, side: int) -> np.ndarray:
    return np.stack([_order(random, side) for _ in range(side)])


def _image(random: np.random.Generator, side: int) -> np.ndarray:
    return _real(random, side).reshape(1, 16, side // 4, side // 4)


def _grid(random: np.random.Generator, side: int) -> np.ndarray:
    return random.uniform(-1, 1, (1, side // 4, side // 4, 2)).astype(np.float32)


def _signal(random: np.random.Generator, side: int) -> np.ndarray:
    return _real(random, side).reshape(1, 16, -1)


def _volume(random: np.random.Generator, side: int) -> np.ndarray:
    edge = 4 if side < 100 else 50
    return _real(random, side).reshape(1, 16, -1, edge, edge)


def _filters(*window: int) -> _Operand:
    return lambda random, side: random.standard_normal((16, 16, *window), np.float32)


def _heads(random: np.random.Generator, side: int) -> np.ndarray:
    width = 8 if side < 100 else 50
    return _real(random, side).reshape(1, -1, side, width)


_positive, _fraction, _near_one = _between(0.5, 2), _between(-0.9, 0.9), _between(0.99, 1.01)


def _plainly(f: Any, *operands: Any) -> Any:
    return f(*operands)


@dataclass(frozen=True)
class Function:
    """`call(f, *operands)` calls the function `f` of stagec, or one of a peer that is like it."""

    kinds: Sequence[_Operand] = (_real,)
    call: Callable[..., Any] = _plainly
    numpy: _Form = None
    torch: _Form = None
    in_numpy: bool = True

    def operands(self, side: int) -> list[np.ndarray]:
        random = np.random.default_rng(0)
        return [kind(random, side) for kind in self.kinds]

    def in_peer(self, module: Any, form: _Form, name: str) -> Callable[..., Any]:
        """The work as a function of the operands. `form` is `numpy` or `torch`."""
        if callable(form):
            return partial(form, module)
        f = attrgetter(form or name)(module)
        return f if self.call is _plainly else partial(self.call, f)


def _each(names: str, function: Function) -> dict[str, Function]:
    return dict.fromkeys(names.split(), function)


def _with(*arguments: object, **options: object) -> Callable[..., Any]:
    return lambda f, *operands: f(*operands, *arguments, **options)


def _softmax(np: Any, x: Any) -> Any:
    powers = np.exp(x - x.max(-1, keepdims=True))
    return powers / powers.sum(-1, keepdims=True)


def _log_softmax(np: Any, x: Any) -> Any:
    shifted = x - x.max(-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))


def _rms_norm(np: Any, x: Any, weight: Any, eps: float = 1e-6) -> Any:
    return x / np.sqrt((x * x).mean(-1, keepdims=True) + eps) * weight


def _layer_norm(np: Any, x: Any, weight: Any, bias: Any) -> Any:
    return _rms_norm(np, x - x.mean(-1, keepdims=True), weight, 1e-5) + bias


def _top_8(np: Any, x: Any) -> Any:
    return np.sort(np.partition(x, -8)[:, -8:])[:, ::-1]


def _unique_all(torch: Any, x: Any) -> Any:
    values, inverse, counts = torch.unique(x, return_inverse=True, return_counts=True)
    places = torch.arange(x.numel())
    firsts = torch.full_like(counts, x.numel()).scatter_reduce(0, inverse.flatten(), places, "amin")
    return values, firsts, inverse, counts


def _scatter(np: Any, x: Any, indices: Any, updates: Any) -> Any:
    result = x.copy()
    np.put_along_axis(result, indices, updates, axis=1)
    return result


def _copies_in_numpy(arrays: Any) -> list[Any]:
    return [array.copy() for array in arrays]


def _copies_in_torch(tensors: Any) -> list[Any]:
    return [tensor.contiguous() for tensor in tensors]


def _transposition(call: Callable[..., Any]) -> Function:
    return Function(call=call, numpy=lambda np, x: x.T.copy(), torch=lambda t, x: x.T.contiguous())


_PAIR = _real, _real
_ALONG_ROWS = _with(axis=-1)

_ELEMENTWISE = {
    **_each(
        "abs asinh atan ceil cos cosh exp expm1 floor isfinite isinf isnan negative round sign "
        "signbit sin sinh square tanh trunc",
        Function(),
    ),
    **_each("acos asin atanh tan", Function([_fraction])),
    **_each("log log10 log1p log2 reciprocal sqrt", Function([_positive])),
    **_each(
        "add atan2 copysign greater greater_equal hypot less less_equal logaddexp maximum minimum "
        "multiply nextafter not_equal subtract",
        Function(_PAIR),
    ),
    **_each("divide floor_divide remainder", Function([_real, _positive])),
    **_each(
        "bitwise_and bitwise_left_shift bitwise_or bitwise_right_shift bitwise_xor",
        Function([_integer, _integer]),
    ),
    **_each("logical_and logical_or logical_xor", Function([_truth, _truth])),
    "acosh": Function([_between(1, 10)]),
    "astype": Function(call=_with(np.int32), torch=lambda t, x: x.to(t.int32)),
    "bitwise_invert": Function([_integer], torch="bitwise_not"),
    "clip": Function(call=_with(-1.0, 1.0)),
    "equal": Function(_PAIR, torch="eq"),
    "erf": Function(in_numpy=False),
    "gelu": Function(torch="nn.functional.gelu", in_numpy=False),
    "logical_not": Function([_truth]),
    "pow": Function([_positive, _real]),
    "leaky_relu": Function(
        numpy=lambda np, x: np.maximum(x, x * 0.01), torch="nn.functional.leaky_relu"
    ),
    "relu": Function(numpy=lambda np, x: np.maximum(x, 0)),
    "rsqrt": Function([_positive], numpy=lambda np, x: 1 / np.sqrt(x)),
    "sigmoid": Function(numpy=lambda np, x: 1 / (1 + np.exp(-x))),
    "silu": Function(numpy=lambda np, x: x / (1 + np.exp(-x)), torch="nn.functional.silu"),
    "where": Function([_truth, _real, _real]),
}

_ALONG_AN_AXIS = {
    **_each("argmax argmin count_nonzero diff mean sum", Function(call=_ALONG_ROWS)),
    **_each("std var", Function(call=_with(axis=-1, correction=1))),
    # With these operands no element settles the answer early.
    "all": Function([lambda random, side: np.ones((side, side), bool)], _ALONG_ROWS),
    "any": Function([lambda random, side: np.zeros((side, side), bool)], _ALONG_ROWS),
    "argsort": Function(call=_with(stable=True)),
    "cumulative_prod": Function([_near_one], _ALONG_ROWS, torch="cumprod"),
    "cumulative_sum": Function(call=_ALONG_ROWS, torch="cumsum"),
    "max": Function(call=_ALONG_ROWS, torch="amax"),
    "min": Function(call=_ALONG_ROWS, torch="amin"),
    "nonzero": Function([_truth], torch=lambda t, x: t.nonzero(x, as_tuple=True)),
    "prod": Function([_near_one], _ALONG_ROWS),
    "searchsorted": Function([_sorted_row, _real]),
    "sort": Function(torch=lambda t, x: t.sort(x).values),
    "top_k": Function(call=lambda f, x: f(x, 8)[0], numpy=_top_8, torch="topk"),
    "unique_all": Function(torch=_unique_all),
    "unique_counts": Function(torch=lambda t, x: t.unique(x, return_counts=True)),
    "unique_inverse": Function(torch=lambda t, x: t.unique(x, return_inverse=True)),
    "unique_values": Function(numpy="unique", torch="unique"),
}


def _windowed(axes: int, images: _Operand) -> dict[str, Function]:
    """The convolutions and pools over so many spatial axes."""
    calls = {
        "avg_pool": ([images], _with(2)),
        "conv": ([images, _filters(*[3] * axes)], _with(padding=1)),
        "conv_transpose": ([images, _filters(*[4] * axes)], _with(stride=2, padding=1)),
        "max_pool": ([images], _with(2)),
    }
    return {
        f"{name}{axes}d": Function(*call, torch=f"nn.functional.{name}{axes}d", in_numpy=False)
        for name, call in calls.items()
    }


_PRODUCTS_AND_LAYERS = {
    **_windowed(1, _signal),
    **_windowed(2, _image),
    **_windowed(3, _volume),
    "attention": Function(
        [_heads] * 3,
        numpy=lambda np, q, k, v: _softmax(np, q @ k.mT * q.shape[-1] ** -0.5) @ v,
        torch="nn.functional.scaled_dot_product_attention",
    ),
    "einsum": Function(
        _PAIR,
        lambda f, x, y: f("ik,jk->ij", x, y),
        numpy=lambda np, x, y: np.einsum("ik,jk->ij", x, y, optimize=True),
    ),
    "group_norm": Function([_image], _with(4), torch="nn.functional.group_norm", in_numpy=False),
    "instance_norm": Function([_image], torch="nn.functional.instance_norm", in_numpy=False),
    "grid_sample": Function(
        [_image, _grid],
        _with(align_corners=False),
        torch="nn.functional.grid_sample",
        in_numpy=False,
    ),
    "interpolate": Function(
        [_image],
        _with(scale_factor=2, mode="bilinear"),
        torch="nn.functional.interpolate",
        in_numpy=False,
    ),
    "layer_norm": Function(
        [_real, _row, _row],
        numpy=_layer_norm,
        torch=lambda t, x, weight, bias: t.layer_norm(x, weight.shape, weight, bias),
    ),
    "log_softmax": Function(call=_with(-1), numpy=_log_softmax),
    "matmul": Function(_PAIR),
    "rms_norm": Function(
        [_real, _row],
        numpy=_rms_norm,
        torch=lambda t, x, weight: t.rms_norm(x, weight.shape, weight, 1e-6),
    ),
    "softmax": Function(call=_with(-1), numpy=_softmax),
    "tensordot": Function(_PAIR, _with(1)),
    "vecdot": Function(_PAIR, torch="linalg.vecdot"),
}

_MOVES = {
    **_each("concat stack", Function(_PAIR, lambda f, x, y: f([x, y]))),
    **_each("tril triu", Function()),
    **_each("matrix_transpose transpose", _transposition(_plainly)),
    **_each("moveaxis swapaxes", _transposition(_with(0, 1))),
    "permute_dims": _transposition(_with((1, 0))),
    "broadcast_arrays": Function(
        [_row, _real],
        lambda f, row, x: f(row, x)[0],
        lambda np, row, x: np.broadcast_arrays(row, x)[0].copy(),
        lambda t, row, x: t.broadcast_tensors(row, x)[0].contiguous(),
    ),
    "broadcast_to": Function(
        [_row],
        lambda f, row: f(row, (row.shape[0], row.shape[0])),
        lambda np, row: np.broadcast_to(row, (len(row), len(row))).copy(),
        lambda t, row: row.expand(len(row), -1).contiguous(),
    ),
    "dynamic_slice": Function(
        call=lambda f, x: f(x, (1, 1), (x.shape[0] - 2, x.shape[1] - 2)),
        numpy=lambda np, x: x[1:-1, 1:-1].copy(),
        torch=lambda t, x: x[1:-1, 1:-1].contiguous(),
    ),
    "flip": Function(call=_with((1,)), numpy=lambda np, x: np.flip(x, 1).copy()),
    "meshgrid": Function(
        [_row, _row],
        _with(indexing="ij"),
        torch=lambda t, x, y: _copies_in_torch(t.meshgrid(x, y, indexing="ij")),
    ),
    "pad": Function(call=_with(1), torch=lambda t, x: t.nn.functional.pad(x, (1, 1, 1, 1))),
    "repeat": Function(call=_with(2, 1), torch="repeat_interleave"),
    "roll": Function(call=_with(3, 1)),
    "scatter": Function(
        [_real, _orders, _real],
        _with(axis=1),
        _scatter,
        lambda t, x, indices, updates: x.scatter(1, indices, updates),
    ),
    "split": Function(
        call=_with(2, axis=1),
        numpy=lambda np, x: _copies_in_numpy(np.split(x, 2, axis=1)),
        torch=lambda t, x: _copies_in_torch(x.chunk(2, dim=1)),
    ),
    "take": Function([_real, _order], _with(axis=0), torch=lambda t, x, i: x.index_select(0, i)),
    "take_along_axis": Function([_real, _orders], _with(1), torch=lambda t, x, i: x.gather(1, i)),
    "tile": Function(call=_with((1, 2))),
    "unstack": Function(
        [lambda random, side: _real(random, side).reshape(-1, 4)],
        _with(axis=1),
        lambda np, x: _copies_in_numpy(np.unstack(x, axis=1)),
        lambda t, x: _copies_in_torch(x.unbind(1)),
    ),
}

#: By the name in `F`.
FUNCTIONS = _ELEMENTWISE | _ALONG_AN_AXIS | _PRODUCTS_AND_LAYERS | _MOVES


def functions_to_time(names: Iterable[str]) -> dict[str, Function]:
    """How to time each of these that computes. One with no entry is called on one matrix."""
    skipped = " ".join(NOT_COMPUTING.values()).split()
    return {
        name: FUNCTIONS.get(name, Function(in_numpy=hasattr(np, name)))
        for name in names
        if name not in skipped
    }
