"""Safetensors files and indexes of shards, against the safetensors library."""

import json

import numpy as np
import safetensors
import safetensors.numpy

import stagec
from stagec import TensorType, compilation
from stagec import functional as F
from tests.helpers import sample
from tests.stress.damage.mutations import edit_bytes, edit_json

TENSORS = {
    "matrix": sample(40, 30),
    "half": sample(3, dtype="float16"),
    "mask": sample(9, dtype="bool"),
    "bytes": sample(9, dtype="int8"),
    "count": sample(dtype="int64"),
    "empty": sample(0, 3),
}
METADATA = {"format": "pt", "tied": "matrix"}


def _edit_file(rng, data):
    if rng.random() < 0.3:
        return edit_bytes(rng, data)
    end = 8 + int.from_bytes(data[:8], "little")
    header = edit_json(rng, json.loads(data[8:end]))
    return len(header).to_bytes(8, "little") + header + data[end:]


def _check_use(weights):
    """A program must compute with the small weights as NumPy does."""
    declared = {name: TENSORS[name] for name in ("mask", "bytes")}

    def program():
        mask, numbers = (
            F.constant_external(name, TensorType(x.dtype, x.shape)) for name, x in declared.items()
        )
        return F.astype(mask, "int8") + F.astype(~mask, "int8") * numbers

    result = compilation.compile(program, weights)()()
    np.testing.assert_array_equal(result, np.where(weights["mask"], 1, weights["bytes"]))


def try_file(rng, folder):
    data = _edit_file(rng, safetensors.numpy.save(TENSORS, METADATA))
    (folder / "model.safetensors").write_bytes(data)
    weights = stagec.load_weights(folder)
    for name, stored in safetensors.deserialize(data):
        array = weights[name]
        assert list(array.shape) == stored["shape"]
        is_bool = array.dtype == bool
        assert array.tobytes() == bytes(map(bool, stored["data"]) if is_bool else stored["data"])
    _check_use(weights)
    return "right"


def try_index(rng, folder):
    shards = {name: f"model-0000{1 + i % 2}-of-00002.safetensors" for i, name in enumerate(TENSORS)}
    for shard in set(shards.values()):
        own = {name: TENSORS[name] for name in TENSORS if shards[name] == shard}
        safetensors.numpy.save_file(own, folder / shard)
    index = {"metadata": {"total_size": 4838, **METADATA}, "weight_map": shards}
    is_bytewise = rng.random() < 0.3
    data = edit_bytes(rng, json.dumps(index).encode()) if is_bytewise else edit_json(rng, index)
    (folder / "model.safetensors.index.json").write_bytes(data)
    weights = stagec.load_weights(folder)
    for name in json.loads(data)["weight_map"].keys() & TENSORS.keys():
        np.testing.assert_array_equal(weights[name], TENSORS[name], strict=True)
    _check_use(weights)
    return "right"
