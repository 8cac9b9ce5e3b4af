"""PyTorch's recurrent layers in NumPy and float64, and seeded weights for them."""

import numpy as np

from stagec import nn


def weights_for(layer):
    """Uniform weights of the size that PyTorch starts from."""
    rng, bound = np.random.default_rng(0), layer.hidden_size**-0.5
    return {
        name: rng.uniform(-bound, bound, parameter.shape).astype(parameter.dtype.dtype)
        for name, parameter in layer.named_parameters()
    }


def _sigmoid(x):
    return 1 / (1 + np.exp(-x))


def step(layer, weights, suffix, x, state):
    """The state after one step on the weights whose names end in `suffix`."""

    def linear(side, x):
        matrix = weights[f"weight_{side}{suffix}"].astype(np.float64)
        return x @ matrix.T + np.float64(weights.get(f"bias_{side}{suffix}", 0))

    own, recurrent = linear("ih", x), linear("hh", state[0])
    if isinstance(layer, nn.LSTM | nn.LSTMCell):
        i, f, g, o = np.split(own + recurrent, 4, axis=-1)
        c = _sigmoid(f) * state[1] + _sigmoid(i) * np.tanh(g)
        h = _sigmoid(o) * np.tanh(c)
        return [linear("hr", h) if layer.proj_size else h, c]
    if isinstance(layer, nn.GRU | nn.GRUCell):
        r, z, _ = np.split(_sigmoid(own + recurrent), 3, axis=-1)
        n = np.tanh(own[..., -r.shape[-1] :] + r * recurrent[..., -r.shape[-1] :])
        return [(1 - z) * n + z * state[0]]
    total = own + recurrent
    return [np.tanh(total) if layer.nonlinearity == "tanh" else np.maximum(total, 0)]


def expected(layer, weights, x, *first):
    """The output and the last states for `x` of `[time, batch, features]`."""
    endings, finals = ["", "_reverse"][: 1 + layer.bidirectional], []
    sizes = [layer.proj_size or layer.hidden_size, layer.hidden_size]
    zeros = [np.zeros((x.shape[1], size)) for size in sizes[: 1 + isinstance(layer, nn.LSTM)]]
    for number in range(layer.num_layers):
        outputs = np.zeros((len(endings), *x.shape[:2], sizes[0]))
        for output, ending in zip(outputs, endings, strict=True):
            state = [part[len(finals)] for part in first] or zeros
            for time in range(len(x))[:: -1 if ending else 1]:
                state = step(layer, weights, f"_l{number}{ending}", x[time], state)
                output[time] = state[0]
            finals.append(state)
        x = np.concatenate(outputs, axis=-1)
    return [x, *map(np.stack, zip(*finals, strict=True))]


def flat(layer):
    """`layer` as a function of its input and its states, which gives a list."""

    def run(x, *first):
        y, last = layer(x, first[0] if len(first) == 1 else first or None)
        return [y, *(last if isinstance(last, tuple) else [last])]

    return run
