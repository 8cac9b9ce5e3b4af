"""Small flat models in the shapes that users and exporters give them."""

from dataclasses import replace

import numpy as np

from examples import by_hand, gpt2_model, llama_model, minilm_model, resnet_model
from examples.decoding import LayerCache, builtin_attention, composed_attention
from stagec import BufferType, Dim, TensorType
from stagec import functional as F
from tests.examples.configs import NARROW_GPT2, NARROW_LLAMA, NARROW_MINILM
from tests.helpers import sample
from tests.outlining.harness import f32, flat, weight

LAYERS, WIDTH = 4, 8
TOKENS = Dim("tokens", min=1, max=6)
IDS, START = TensorType("int64", [TOKENS]), TensorType("int64", [])


def linear(x, name, outputs=WIDTH):
    return x @ weight(f"{name}.w", outputs, x.shape[-1]).T + weight(f"{name}.b", outputs)


def norm(x, name):
    return F.layer_norm(x, weight(f"{name}.w", WIDTH), weight(f"{name}.b", WIDTH))


def feed_forward(x, name, activation=F.gelu):
    hidden = activation(linear(norm(x, f"{name}.norm"), f"{name}.up", 2 * WIDTH))
    return x + linear(hidden, f"{name}.down")


def heads(x, name):
    return F.permute_dims(linear(x, name).reshape(1, x.shape[0], 2, WIDTH // 2), (0, 2, 1, 3))


def attend(x, name, source=None, past=None, mask=None, scale=0.5):
    """The new hidden state, and the keys and values."""
    h = norm(x, f"{name}.norm")
    present = [heads(h if source is None else source, f"{name}.{part}") for part in "kv"]
    if past is not None:
        present = [F.concat(pair, axis=2) for pair in zip(past, present, strict=True)]
    scores = heads(h, f"{name}.q") @ F.matrix_transpose(present[0]) * scale
    mixed = F.softmax(scores if mask is None else scores + mask, axis=-1) @ present[1]
    return x + linear(F.permute_dims(mixed, (0, 2, 1, 3)).reshape(x.shape), f"{name}.o"), present


def _caches(config):
    return [LayerCache._make([BufferType("float32", config.cache_shape)] * 2)] * LAYERS


def gpt2(attention=builtin_attention):
    config = replace(NARROW_GPT2, n_layer=LAYERS)
    return flat(gpt2_model.GPT2(config, attention), IDS, START, _caches(config))


def gpt2_by_hand():
    return gpt2(composed_attention)


def llama(composed=False):
    config = replace(NARROW_LLAMA, num_hidden_layers=LAYERS)
    return flat(llama_model.Llama(config, composed), IDS, START, _caches(config))


def llama_by_hand():
    return llama(composed=True)


class Encoder(minilm_model.MiniLM):
    forward = minilm_model.MiniLM.encode


def bert(composed=False):
    config = replace(NARROW_MINILM, num_hidden_layers=LAYERS)
    tokens = TensorType("int64", ["batch", TOKENS])
    return flat(Encoder(config, composed), tokens, tokens)


def bert_by_hand():
    return bert(composed=True)


def resnet():
    config = resnet_model.Config(3, 4, (8, 16), (LAYERS, LAYERS))
    return flat(resnet_model.ResNet(config), f32(1, 3, 16, 16))


def past_and_present():
    """Each layer makes the mask anew, and every hidden state is a result."""

    def model(x, padding, pasts):
        states, presents = [x], []
        for i, past in enumerate(pasts):
            x, present = attend(x, f"{i}.self", past=past, mask=F.log(F.sigmoid(padding)))
            x = feed_forward(x, f"{i}.mlp")
            states.append(x)
            presents.append(present)
        return presents, states, norm(x, "last")

    return flat(model, f32(2, WIDTH), f32(5), [[f32(1, 2, 3, WIDTH // 2)] * 2] * LAYERS)


def whisper():
    def model(sound, x):
        for i in range(LAYERS + 1):
            sound = feed_forward(attend(sound, f"encoder.{i}.self")[0], f"encoder.{i}.mlp")
        sound, presents = norm(sound, "encoder.last"), []
        for i in range(LAYERS):
            x, own = attend(x, f"{i}.self")
            x, crossed = attend(x, f"{i}.cross", source=sound)
            x = feed_forward(x, f"{i}.mlp")
            presents += own + crossed
        return linear(norm(x, "last"), "head", 11), presents

    return flat(model, f32(5, WIDTH), f32(TOKENS, WIDTH))


def two_towers():
    def model(x, y):
        for i in range(LAYERS):
            x, y = feed_forward(x, f"x{i}"), feed_forward(y, f"y{i}", F.tanh)
        return x @ y

    return flat(model, f32(3, WIDTH), f32(WIDTH, WIDTH))


def alternating():
    def model(x):
        for i in range(2 * LAYERS):
            x = feed_forward(x, str(i), F.relu if i % 2 else by_hand.gelu)
        return x

    return flat(model, f32(3, WIDTH))


def scaled_by_depth():
    def model(x):
        for i in range(LAYERS):
            x = feed_forward(attend(x, f"{i}.self", scale=1 / (i + 1))[0], f"{i}.mlp")
        return x

    return flat(model, f32(TOKENS, WIDTH))


def arrays_for_weights():
    """Snapshots and constants. The first biases are equal, as an exporter would merge them."""

    def model(x):
        for i in range(LAYERS):
            first, second = (sample(20, 20, seed=2 * i + k) / 4 for k in range(2))
            biases = [np.full(20, i * k, np.float32) for k in (1, 2)]
            x = x + F.tanh(x @ first + biases[0]) @ second + biases[1]
        return x

    return flat(model, f32(3, 20))


def side_heads():
    def model(x):
        states = []
        for i in range(LAYERS):
            states.append(x := feed_forward(x, str(i)))
        return [F.tanh(linear(state, f"head{i}", 3)) for i, state in enumerate(states)]

    return flat(model, f32(3, WIDTH))
