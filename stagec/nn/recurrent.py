"""Recurrent layers and their cells, with PyTorch's arguments, results and names of weights."""

from __future__ import annotations

from collections.abc import Sequence
from numbers import Real
from typing import Any, ClassVar, Literal

from stagec import functional as F
from stagec.errors import InvalidTypeError, InvalidValueError, ShapeError
from stagec.frontend.functions.arguments import one_of
from stagec.frontend.functions.recurrent import recur
from stagec.frontend.tensor import Tensor
from stagec.ir import ops
from stagec.ir.dims import Shape
from stagec.ir.dtypes import DTypeLike, promote
from stagec.ir.ops.cells import CELLS, CellKind
from stagec.ir.types import format_shape
from stagec.nn.layers import as_count
from stagec.nn.module import Module, Parameter

#: Where PyTorch has each gate of the op.
_GATE_ORDER = {"rnn": (0,), "gru": (1, 0, 2), "lstm": (0, 3, 1, 2)}
_NONLINEARITIES = ("tanh", "relu")


class _Recurrent(Module):
    """What layers and cells share. The names of each direction's weights end in a suffix."""

    _cell: ClassVar[CellKind]
    #: The activation of a plain RNN, and the size of an LSTM's projection if it has one.
    nonlinearity: str | None = None
    proj_size = 0

    def _set_sizes(self, input_size: int, hidden_size: int, bias: bool) -> None:
        self.input_size = as_count(input_size, "input_size")
        self.hidden_size = as_count(hidden_size, "hidden_size", 1)
        self.bias = bias

    @property
    def _state_sizes(self) -> list[int]:
        return [self.proj_size or self.hidden_size, self.hidden_size][: CELLS[self._cell].states]

    def _declare(self, suffix: str, inputs: int, dtype: DTypeLike | None) -> None:
        rows, outputs = CELLS[self._cell].gates * self.hidden_size, self._state_sizes[0]
        setattr(self, f"weight_ih{suffix}", Parameter([rows, inputs], dtype))
        setattr(self, f"weight_hh{suffix}", Parameter([rows, outputs], dtype))
        for name in ("bias_ih", "bias_hh"):
            setattr(self, name + suffix, Parameter(rows, dtype) if self.bias else None)
        if self.proj_size:
            setattr(self, f"weight_hr{suffix}", Parameter([outputs, self.hidden_size], dtype))

    def _checked_input(self, x: Tensor, batched_rank: int) -> Tensor:
        x, name = F.asarray(x), type(self).__name__
        if not x.dtype.is_float:
            raise InvalidTypeError(f"{name} needs floats, not {x.type}")
        if x.ndim not in (batched_rank - 1, batched_rank):
            ranks = f"{batched_rank} axes, or {batched_rank - 1} without a batch"
            raise ShapeError(f"{name} needs an input of {ranks}, not {x.type}")
        return _in_shape(x, (*x.shape[:-1], self.input_size), f"the input of {name}")

    def _first_state(self, hx: Any, leading: Shape, like: Tensor) -> list[Tensor]:
        """The tensors of `hx`, each of which has the `leading` sizes, or zeros."""
        shapes, name = [(*leading, size) for size in self._state_sizes], type(self).__name__
        if hx is None:
            return [F.zeros(shape, dtype=like.dtype) for shape in shapes]
        is_pair = isinstance(hx, tuple | list) and len(hx) == 2
        if is_pair != (len(shapes) == 2):
            wanted = "one tensor" if is_pair else "a pair of tensors, (h, c)"
            raise InvalidTypeError(f"the state of {name} must be {wanted}")
        given = zip(hx if is_pair else [hx], shapes, "hc", strict=False)
        return [_in_shape(F.asarray(x), shape, f"the state {n} of {name}") for x, shape, n in given]

    def _run(
        self, x: Tensor, state: Sequence[Tensor], layers: Sequence[Sequence[str]]
    ) -> list[Tensor]:
        """The outputs and the last states of `layers`, each given by its directions' suffixes.

        `x` is `[time, batch, features]`, and a state `[layers * directions, batch, size]`. 16-bit
        floats are computed in float32, and rounded at the end.
        """
        dtype, finals = promote(x.dtype, getattr(self, f"weight_ih{layers[0][0]}").dtype), []
        x = x.astype(dtype.widened)
        for number, suffixes in enumerate(layers):
            own = slice(number * len(suffixes), (number + 1) * len(suffixes))
            y, *last = self._layer(x, [first[own] for first in state], suffixes)
            x = y.reshape(*y.shape[:2], y.shape[2] * y.shape[3])
            finals.append(last)
        return [y.astype(dtype) for y in (x, *map(F.concat, zip(*finals, strict=True)))]

    def _layer(self, x: Tensor, state: Sequence[Tensor], suffixes: Sequence[str]) -> list[Tensor]:
        op = ops.Recurrence(self._cell, "bidirectional" if len(suffixes) == 2 else "forward")
        if self.nonlinearity is not None:
            op = op.replace(activations=(self.nonlinearity,), alphas=(0.0,), betas=(0.0,))

        def stacked(name: str) -> Tensor:
            return F.stack([getattr(self, name + suffix) for suffix in suffixes])

        def by_gate(name: str) -> Tensor:
            gates = F.split(stacked(name), op.facts.gates, axis=1)
            return F.concat([gates[i] for i in _GATE_ORDER[self._cell]], axis=1)

        if self.bias:
            biases = F.concat([by_gate("bias_ih"), by_gate("bias_hh")], axis=1)
        else:
            biases = F.zeros((len(suffixes), 2 * op.facts.gates * self.hidden_size), dtype=x.dtype)
        given = ops.RecurrenceOperands(
            x, by_gate("weight_ih"), by_gate("weight_hh"), biases, *state
        )
        return recur(
            op, given._replace(projection=stacked("weight_hr") if self.proj_size else None)
        )


def _in_shape(x: Tensor, shape: Shape, role: str) -> Tensor:
    """`x`, which must have `shape`. Where a size is a dim, the call checks it."""
    pairs = list(zip(x.shape, shape, strict=False))
    differs = any(isinstance(a, int) and isinstance(b, int) and a != b for a, b in pairs)
    if differs or x.ndim != len(shape):
        raise ShapeError(f"{role} must have the shape {format_shape(shape)}, not {x.type}")
    return x.reshape(*(b if isinstance(b, int) else a for a, b in pairs))


class _Layers(_Recurrent):
    """A stack of recurrent layers, each of which runs along the whole sequence."""

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        *,
        dtype: DTypeLike | None = None,
    ) -> None:
        self._set_sizes(input_size, hidden_size, bias)
        self.num_layers = as_count(num_layers, "num_layers", 1)
        if isinstance(dropout, bool) or not isinstance(dropout, Real) or not 0 <= dropout <= 1:
            raise InvalidValueError(f"dropout must be a probability from 0 to 1, not {dropout!r}")
        if self.proj_size >= hidden_size:
            raise InvalidValueError(
                f"proj_size must be less than hidden_size ({self.proj_size} and {hidden_size})"
            )
        self.batch_first: bool = batch_first
        self.dropout: float = dropout
        self.bidirectional: bool = bidirectional
        inputs = self.input_size
        for suffixes in self._suffixes:
            for suffix in suffixes:
                self._declare(suffix, inputs, dtype)
            inputs = len(suffixes) * self._state_sizes[0]

    @property
    def _suffixes(self) -> list[list[str]]:
        endings = ["", "_reverse"] if self.bidirectional else [""]
        return [[f"_l{layer}{ending}" for ending in endings] for layer in range(self.num_layers)]

    def flatten_parameters(self) -> None:
        """Does nothing, as binding lays out the weights. Models from PyTorch often call it."""

    def forward(self, input: Tensor, hx: Any = None) -> tuple[Tensor, Any]:
        x, layers = self._checked_input(input, 3), self._suffixes
        is_batched, count = x.ndim == 3, len(layers) * len(layers[0])
        if is_batched:
            x = F.swapaxes(x, 0, 1) if self.batch_first else x
            y, *last = self._run(x, self._first_state(hx, (count, x.shape[1]), x), layers)
            y = F.swapaxes(y, 0, 1) if self.batch_first else y
        else:
            state = [first[:, None] for first in self._first_state(hx, (count,), x)]
            y, *last = (result[:, 0] for result in self._run(x[:, None], state, layers))
        return y, last[0] if len(last) == 1 else tuple(last)


class RNN(_Layers):
    """Layers that compute `h = tanh(x @ weight_ih.T + bias_ih + h @ weight_hh.T + bias_hh)`.

    `nonlinearity` is "tanh" or "relu". The rest is as for `GRU`, with one gate in place of three.
    """

    _cell = "rnn"

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        nonlinearity: Literal["tanh", "relu"] = "tanh",
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        *,
        dtype: DTypeLike | None = None,
    ) -> None:
        self.nonlinearity = one_of(nonlinearity, _NONLINEARITIES, "nonlinearity")
        settings = num_layers, bias, batch_first, dropout, bidirectional
        super().__init__(input_size, hidden_size, *settings, dtype=dtype)


class GRU(_Layers):
    """Layers of gated recurrent units: `output, h = gru(input, h)`.

    The input is `[time, batch, input_size]`, with `batch_first` `[batch, time, input_size]`, or
    `[time, input_size]` without a batch. The output has the last layer's state after each step,
    with that of the reverse direction behind it if the layers are `bidirectional`. `h` is
    `[num_layers * directions, batch, hidden_size]`, and starts as zeros if it is left out. A
    sequence of no steps gives the first state back. `dropout` matters only to training.

    Layer `k` has `weight_ih_l{k}` and `weight_hh_l{k}`, and with `bias` also `bias_ih_l{k}` and
    `bias_hh_l{k}`. Their rows are those of the reset gate, the update gate and the candidate. The
    names of the reverse direction end in `_reverse`.
    """

    _cell = "gru"


class LSTM(_Layers):
    """Layers of long short-term memory: `output, (h, c) = lstm(input, (h, c))`.

    The shapes and names are those of `GRU`, and the memory `c` is shaped like `h`. The rows of a
    weight are those of the input gate, the forget gate, the candidate and the output gate. With a
    `proj_size`, `weight_hr_l{k}` projects `h` and the output to that size in each step.
    """

    _cell = "lstm"

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        proj_size: int = 0,
        *,
        dtype: DTypeLike | None = None,
    ) -> None:
        self.proj_size = as_count(proj_size, "proj_size")
        settings = num_layers, bias, batch_first, dropout, bidirectional
        super().__init__(input_size, hidden_size, *settings, dtype=dtype)


class _Cell(_Recurrent):
    """One step of one recurrent layer."""

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        bias: bool = True,
        *,
        dtype: DTypeLike | None = None,
    ) -> None:
        self._set_sizes(input_size, hidden_size, bias)
        self._declare("", self.input_size, dtype)

    def forward(self, input: Tensor, hx: Any = None) -> Any:
        x = self._checked_input(input, 2)
        state, added = self._first_state(hx, x.shape[:-1], x), (None,) * (3 - x.ndim)
        _, *last = self._run(x[added], [first[added] for first in state], [[""]])
        last = [y.reshape(*x.shape[:-1], self.hidden_size) for y in last]
        return last[0] if len(last) == 1 else tuple(last)


class RNNCell(_Cell):
    """One step of an `RNN`: `h = cell(input, h)`. The shapes and names are those of `GRUCell`."""

    _cell = "rnn"

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        bias: bool = True,
        nonlinearity: Literal["tanh", "relu"] = "tanh",
        *,
        dtype: DTypeLike | None = None,
    ) -> None:
        self.nonlinearity = one_of(nonlinearity, _NONLINEARITIES, "nonlinearity")
        super().__init__(input_size, hidden_size, bias, dtype=dtype)


class GRUCell(_Cell):
    """One step of a `GRU`: `h = cell(input, h)`.

    The input is `[batch, input_size]` and `h` is `[batch, hidden_size]`, or both have no batch. The
    weights are `weight_ih` and `weight_hh`, and with `bias` also `bias_ih` and `bias_hh`.
    """

    _cell = "gru"


class LSTMCell(_Cell):
    """One step of an `LSTM`: `h, c = cell(input, (h, c))`. The rest is as for `GRUCell`."""

    _cell = "lstm"
