"""Draws calls of the standard's functions. Arrays and dtypes are NumPy's."""

import inspect
import math
import operator
from functools import cache

import array_api_strict as strict
import numpy as np
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

SIGNED = [np.dtype(f"int{bits}") for bits in (8, 16, 32, 64)]
INTEGERS = SIGNED + [np.dtype(f"uint{bits}") for bits in (8, 16, 32, 64)]
FLOATS = [np.dtype("float32"), np.dtype("float64")]
NUMBERS = FLOATS + INTEGERS
ALL = [*NUMBERS, np.dtype("bool")]
#: Sums and products of these are exact, so their order does not matter.
PLAIN_FLOATS = [-0.0, 0.0, 1.0, -1.0, 2.0, 0.5, -0.0, -2.0, 1.0, math.inf, -math.inf, math.nan]


class Call:
    """The arguments of one call."""

    def __init__(self, *args, **kwargs):
        self.args, self.kwargs = args, kwargs

    def __repr__(self):
        return f"Call{self.args!r} with {self.kwargs!r}"


class Draw:
    """The parts of a call."""

    def __init__(self, draw):
        self.draw = draw

    def among(self, *options):
        return self.draw(st.sampled_from(options))

    def flag(self):
        return self.draw(st.booleans())

    def integer(self, low, high):
        return self.draw(st.integers(low, high))

    def dtype(self, dtypes=ALL):
        """Floats come up more often, since they have the special values."""
        return self.among(*dtypes, *[x for x in FLOATS if x in dtypes] * 2)

    def partner(self, dtype):
        """A dtype that the standard promotes with `dtype`."""
        return self.among(dtype, *(x for x in ALL if _promotes(dtype, x)))

    def shape(self, least_rank=0, least_size=0):
        sizes = [size for size in (3, 2, 1, 4, 0, 19) if size >= least_size]
        return tuple(self.among(*sizes) for _ in range(self.integer(least_rank, 3)))

    def shapes(self, count):
        """Shapes that broadcast together."""
        whole = self.shape()
        parts = (whole[self.integer(0, len(whole)) :] for _ in range(count - 1))
        return [whole, *(tuple(self.among(size, 1) for size in part) for part in parts)][::-1]

    def array(self, dtype=None, shape=None, rank=0, size=0, values=None):
        """An array of plain values, and for integers of the extreme ones too."""
        dtype = self.dtype() if dtype is None else dtype
        shape = self.shape(rank, size) if shape is None else shape
        if values is None and dtype.kind == "f":
            values = st.sampled_from(PLAIN_FLOATS[: self.among(9, 12, 2)])
        elif values is None and dtype.kind != "b":
            values = st.sampled_from([0, 1, 2, 3, np.iinfo(dtype).min, np.iinfo(dtype).max])
        return self.draw(hnp.arrays(dtype, shape, elements=values))

    def any_values(self, dtype, shape):
        values = hnp.from_dtype(dtype)
        if dtype.kind == "f":
            values |= st.sampled_from(PLAIN_FLOATS) | st.floats(-4, 4, width=dtype.itemsize * 8)
        elif dtype.kind != "b":
            values |= st.integers(0, 9)
        return self.draw(hnp.arrays(dtype, shape, elements=values, fill=st.nothing()))

    def axis(self, x):
        return self.integer(-x.ndim, x.ndim - 1)

    def axes(self, x):
        """None, an axis or a tuple of axes."""
        several = self.draw(hnp.valid_tuple_axes(x.ndim))
        return self.among(None, several, *several[:1])

    def indices(self, extent, shape):
        return self.array(np.dtype("int64"), shape, values=st.integers(-extent, extent - 1))


@cache
def _promotes(first, second):
    return _accepts(strict.result_type, getattr(strict, first.name), getattr(strict, second.name))


def _accepts(function, *args):
    try:
        function(*args)
    except TypeError:
        return False
    return True


def elementwise(function, arity):
    """Operands of the dtypes that `function` takes. One of two may be a Python number."""

    def call(d):
        ones = {x: strict.asarray(np.ones(1, x)) for x in ALL}
        dtype = d.dtype([x for x in ALL if _accepts(function, *[ones[x]] * arity)])
        dtypes = [dtype, d.partner(dtype)]
        operands = list(map(d.any_values, dtypes, d.shapes(arity)))
        needs_count = "shift" in function.__name__ or function.__name__ == "pow"
        if needs_count and operands[1].dtype.kind == "i":
            operands[1] = np.asarray(operands[1] & 63)
        if arity == 2 and d.among(False, False, True):
            side = d.integer(0, 1)
            operands[side] = d.array(operands[1 - side].dtype, ()).item()
            if needs_count and type(operands[1]) is int:
                operands[1] &= 63
        return Call(*operands)

    return call


def reduction(dtypes, size=0, **options):
    def call(d):
        x = d.array(d.dtype(dtypes), size=size)
        drawn = {name: option(d, x) for name, option in options.items()}
        return Call(x, **{"axis": d.axes(x), "keepdims": d.flag(), **drawn})

    return call


def on_array(rest, dtypes=ALL, rank=0, size=0):
    """A call whose first argument is an array `x`, and whose others are `rest(d, x)`."""

    def call(d):
        x = d.array(d.dtype(dtypes), rank=rank, size=size)
        others = rest(d, x)
        return Call(x, *others.args, **others.kwargs)

    return call


def _total_dtype(d, x):
    return d.among(None, *(y for y in NUMBERS if np.can_cast(x.dtype, y)))


def _one_axis_or_all(d, x):
    return d.axis(x) if x.ndim and d.flag() else None


def _cumulative(d, x):
    axis = None if x.ndim == 1 and d.flag() else d.axis(x)
    return Call(axis=axis, dtype=_total_dtype(d, x), include_initial=d.flag())


def _resized(x, axis, size):
    return tuple(size if other == axis % x.ndim else old for other, old in enumerate(x.shape))


def _concat(d):
    x = d.array(rank=1)
    axis = d.axis(x)
    other = d.array(d.partner(x.dtype), _resized(x, axis, d.integer(0, 3)))
    return Call(d.among([x, other], (other, x, x), [x]), axis=d.among(axis, None))


def _stack(d):
    x = d.array()
    return Call([x, d.array(d.partner(x.dtype), x.shape)], axis=d.integer(-x.ndim - 1, x.ndim))


def _diff(d, x):
    axis = d.axis(x)
    ends = [d.among(None, d.array(x.dtype, _resized(x, axis, 2))) for _ in range(2)]
    return Call(axis=axis, n=d.integer(1, 3), prepend=ends[0], append=ends[1])


def _clip(d, x):
    low, high = (d.array(x.dtype, x.shape[d.integer(0, x.ndim) :]) for _ in range(2))
    low = np.asarray(np.where(low > high, high, low))
    return Call(*(d.among(y, None, *([y.item()] if y.size == 1 else [])) for y in (low, high)))


def _repeat(d, x):
    axis = _one_axis_or_all(d, x)
    count = d.among(x.size if axis is None else x.shape[axis], 1)
    counts = d.array(d.dtype(INTEGERS), (count,), values=st.integers(0, 3))
    return Call(d.among(counts, 0, 2), axis=axis)


def _reshape(d, x):
    shapes = [(-1,), x.shape[::-1], (1, x.size), *([(-1, x.shape[0])] if x.ndim and x.size else [])]
    return Call(d.among(*shapes), copy=d.among(None, True))


def _roll(d, x):
    axes = d.axes(x) if x.ndim else None
    shifts = [d.integer(-21, 21) for _ in range(x.ndim + 1)]
    is_each = isinstance(axes, tuple) and d.flag()
    return Call(tuple(shifts[: len(axes)]) if is_each else shifts[0], axis=axes)


def _moveaxis(d, x):
    sources, targets = (d.draw(st.permutations(range(low, low + x.ndim))) for low in (0, -x.ndim))
    count = d.integer(0, x.ndim)
    return Call(tuple(sources[:count]), tuple(targets[:count]))


def _squeeze(d):
    x = d.array(shape=(1, *d.shape(), 1))
    return Call(x, axis=d.among(0, -1, (0, -1), ()))


def _searchsorted(d):
    x = d.array(d.dtype(NUMBERS), (d.among(5, 0, 1, 19),))
    sorter = np.argsort(x, stable=True) if d.flag() else None
    sought, side = d.array(d.partner(x.dtype)), d.among("left", "right")
    return Call(np.sort(x) if sorter is None else x, sought, side=side, sorter=sorter)


def _take(d, x):
    axis = d.axis(x)
    indices = d.indices(x.shape[axis], (d.integer(0, 5),))
    return Call(indices, axis=None if x.ndim == 1 and d.flag() else axis)


def _take_along_axis(d, x):
    axis = d.axis(x)
    return Call(d.indices(x.shape[axis], _resized(x, axis, d.integer(0, 5))), axis=axis)


def _product(shapes):
    """`shapes(d, left, right, depth)` gives both operands' shapes, and the options."""

    def call(d):
        dtype = d.dtype(NUMBERS)
        left, right, options = shapes(d, *d.shapes(2), d.among(3, 0, 1, 19))
        return Call(d.array(dtype, left), d.array(d.partner(dtype), right), **options)

    return call


def _matmul(d, left, right, depth):
    return d.among((*left, 2, depth), (depth,)), d.among((*right, depth, 3), (depth,)), {}


def _vecdot(d, left, right, depth):
    later = d.among((), (2,))
    return (*left, depth, *later), (*right, depth, *later), {"axis": -1 - len(later)}


def _tensordot(d, left, right, depth):
    axes = d.among(0, 1, 2, ((-1, -2), (1, 0)), ((-2,), (0,)))
    return (*left[:1], depth, depth), (depth, depth, *right[:1]), {"axes": axes}


def _where(d):
    dtype = d.dtype()
    operands = list(map(d.array, [np.dtype(bool), dtype, d.partner(dtype)], d.shapes(3)))
    if d.flag():
        side = d.integer(1, 2)
        operands[side] = d.array(operands[3 - side].dtype, ()).item()
    return Call(*operands)


def _astype(d, x):
    """The standard leaves open what becomes of a float that an integer cannot hold."""
    fits = x.dtype.kind != "f" or np.all((x >= 0) & (x < 100))
    return Call(d.dtype(ALL if fits else [*FLOATS, np.dtype(bool)]), copy=d.flag())


def _arange(d):
    unit = d.among(1, 0.5)
    start, stop, step = d.integer(-9, 9), d.integer(-9, 9), d.among(1, 2, -3, -1)
    dtype = d.among(None, *FLOATS, *(SIGNED if unit == 1 else []))
    return Call(start * unit, d.among(stop * unit, None), step * unit, dtype=dtype)


def _full(d, first):
    dtype = d.dtype()
    fill = d.array(dtype, ()).item()
    return Call(first, fill, dtype=dtype if dtype == np.uint64 or d.flag() else None)


def _full_like(d, x):
    return Call(d.array(x.dtype, ()).item(), dtype=d.among(None, x.dtype))


def _subscript(d, x):
    """Ints and slices, a mask, or an index array for each axis."""
    basic = []
    for size in x.shape:
        ends = [d.among(None, d.integer(-size, max(size - 1, 0))) for _ in range(2)]
        whole = slice(*ends, d.among(None, 2, -1, -3))
        basic.append(d.among(whole, d.integer(-size, size - 1)) if size else whole)
    basic[d.integer(0, x.ndim) :] = d.among([...], [None, ...], [..., None])
    mask = d.array(np.dtype(bool), x.shape[: d.integer(0, x.ndim)])
    keys = [tuple(basic), mask]
    if x.size and x.ndim:
        keys.append(tuple(d.indices(size, d.among((2, 1), (3,))) for size in x.shape))
    return Call(d.among(*keys))


def _assignment(d, x):
    (key,) = _subscript(d, x).args
    if isinstance(key, tuple):  # The standard assigns by no index array, and adds no axis.
        key = ... if isinstance(key[0], np.ndarray) else tuple(k for k in key if k is not None)
    values = d.array(x.dtype, d.among(x[key].shape, ()))
    return Call(key, values if values.ndim else d.among(values, values.item()))


def assigned(x, key, values):
    x[key] = values
    return x


def _table(rules):
    return {name: rule for names, rule in rules.items() for name in names.split()}


#: How to call each function that is not elementwise.
CALLS = _table(
    {
        "all any count_nonzero": reduction(ALL),
        "max min": reduction(NUMBERS, size=1),
        "argmax argmin": reduction(NUMBERS, size=1, axis=_one_axis_or_all),
        "sum prod": reduction(NUMBERS, dtype=_total_dtype),
        "mean": reduction(FLOATS),
        "std var": reduction(FLOATS, correction=lambda d, x: d.among(0, 1, 0.5)),
        "cumulative_sum cumulative_prod": on_array(_cumulative, NUMBERS, rank=1),
        "sort argsort": on_array(
            lambda d, x: Call(axis=d.axis(x), descending=d.flag()), NUMBERS, rank=1
        ),
        "unique_all unique_counts unique_inverse unique_values": lambda d: Call(d.array()),
        "from_dlpack": lambda d: Call(d.array(), copy=d.among(None, True)),
        "nonzero": lambda d: Call(d.array(rank=1)),
        "matrix_transpose": lambda d: Call(d.array(rank=2)),
        "tril triu": on_array(lambda d, x: Call(k=d.integer(-5, 5)), rank=2),
        "arange": _arange,
        "asarray": lambda d: Call(d.among(x := d.array(d.dtype(ALL[:6])), x.tolist())),
        "astype": on_array(_astype),
        "broadcast_arrays": lambda d: Call(*(d.array(shape=shape) for shape in d.shapes(3))),
        "broadcast_to": lambda d: Call(d.array(shape=(shapes := d.shapes(2))[0]), shapes[1]),
        "can_cast": lambda d: Call(dtype := d.dtype(), d.partner(dtype)),
        "result_type": lambda d: Call(
            x := d.array(), d.among(d.partner(x.dtype), x.dtype.type().item())
        ),
        "finfo": lambda d: Call(d.dtype(FLOATS)),
        "iinfo": lambda d: Call(d.dtype(INTEGERS)),
        "isdtype": lambda d: Call(d.dtype(), d.among(*KINDS, KINDS[:2], d.dtype())),
        "clip": on_array(_clip, NUMBERS),
        "concat": _concat,
        "stack": _stack,
        "unstack": on_array(lambda d, x: Call(axis=d.axis(x)), rank=1),
        "diff": on_array(_diff, NUMBERS, rank=1),
        "empty ones zeros": lambda d: Call(d.among(d.shape(), 3), dtype=d.among(None, *ALL)),
        "empty_like ones_like zeros_like": lambda d: Call(d.array(), dtype=d.among(None, *ALL)),
        "full": lambda d: _full(d, d.shape()),
        "full_like": on_array(_full_like),
        "eye": lambda d: Call(
            d.integer(0, 4), d.among(None, 0, 3), k=d.integer(-4, 4), dtype=d.among(None, *ALL)
        ),
        "linspace": lambda d: Call(
            d.among(0, -1.5),
            d.among(7, 0.1, -1.5),
            d.integer(0, 9),
            dtype=d.among(None, *FLOATS),
            endpoint=d.flag(),
        ),
        "meshgrid": lambda d: Call(
            *map(d.array, [d.dtype(NUMBERS)] * 3, zip(d.shape())), indexing=d.among("xy", "ij")
        ),
        "expand_dims": on_array(lambda d, x: Call(axis=d.integer(-x.ndim - 1, x.ndim))),
        "flip": on_array(lambda d, x: Call(axis=d.axes(x))),
        "moveaxis": on_array(_moveaxis),
        "permute_dims": on_array(lambda d, x: Call(tuple(d.draw(st.permutations(range(x.ndim)))))),
        "repeat": on_array(_repeat),
        "reshape": on_array(_reshape),
        "roll": on_array(_roll),
        "squeeze": _squeeze,
        "tile": on_array(lambda d, x: Call(tuple(size % 4 for size in d.shape()))),
        "searchsorted": _searchsorted,
        "take": on_array(_take, rank=1, size=1),
        "take_along_axis": on_array(_take_along_axis, rank=1, size=1),
        "matmul": _product(_matmul),
        "vecdot": _product(_vecdot),
        "tensordot": _product(_tensordot),
        "where": _where,
    }
)
KINDS = ("bool", "signed integer", "unsigned integer", "integral", "real floating", "numeric")
_OPERATORS = "add sub mul truediv floordiv mod pow and_ or_ xor lshift rshift lt le gt ge eq ne"
#: The methods of an array, each as a function and with a way to call that.
METHODS = {
    "getitem": (operator.getitem, on_array(_subscript)),
    "setitem": (assigned, on_array(_assignment)),
    **{
        f"operator.{name}": (function := getattr(operator, name), elementwise(function, arity))
        for arity, names in enumerate(["abs neg pos invert", _OPERATORS], 1)
        for name in names.split()
    },
}


def calls_of(name):
    """The strategy for a method, or for a function. One that has no entry must be elementwise."""
    if name in METHODS:
        rule = METHODS[name][1]
    elif (rule := CALLS.get(name)) is None:
        parameters = list(inspect.signature(getattr(strict, name)).parameters)
        assert parameters in (["x"], ["x1", "x2"]), f"{name} needs an entry in CALLS"
        rule = elementwise(getattr(strict, name), len(parameters))
    return st.composite(lambda draw: rule(Draw(draw)))()
