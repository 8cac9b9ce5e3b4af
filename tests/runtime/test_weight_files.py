import json
import os
import resource
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file

from stagec import DType, InvalidTypeError, WeightError, load_weights

A = np.arange(3000, dtype=np.float32).reshape(30, 100)
B = np.array([7, 8], np.int64)
FIRST, SECOND = "model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"
INDEX = "model.safetensors.index.json"


@pytest.fixture
def file(tmp_path):
    save_file({"a": A, "b": B}, tmp_path / "w.safetensors")
    return tmp_path / "w.safetensors"


@pytest.fixture
def shards(tmp_path):
    save_file({"a": A}, tmp_path / FIRST)
    save_file({"b": B}, tmp_path / SECOND)
    write_index(tmp_path, {"a": FIRST, "b": SECOND})
    return tmp_path


def write_index(folder, weight_map, encoding="utf-8", **metadata):
    content = {"metadata": {"total_size": 1, **metadata}, "weight_map": weight_map}
    (folder / INDEX).write_text(json.dumps(content), encoding=encoding)


def write_raw(path, header, data):
    text = json.dumps(header).encode()
    path.write_bytes(len(text).to_bytes(8, "little") + text + data)


def assert_holds(weights, expected):
    assert set(weights) == set(expected)
    for name, array in expected.items():
        np.testing.assert_array_equal(weights[name], array, strict=True)


def test_every_dtype_and_odd_shapes(tmp_path):
    arrays = {dtype.name: (np.arange(5001) % 7).astype(dtype.dtype) for dtype in DType}
    arrays |= {"scalar": np.array(2.5), "empty": np.zeros((0, 3), np.float32)}
    save_file(arrays, tmp_path / "w.safetensors")
    weights = load_weights(tmp_path / "w.safetensors")
    assert_holds(weights, arrays)
    assert not any(array.flags.writeable for array in weights.values())


def test_a_file_an_index_and_a_folder_of_either(shards):
    expected = {"a": A, "b": B}
    assert_holds(load_weights(shards), expected)
    assert_holds(load_weights(str(shards / INDEX)), expected)
    assert_holds(load_weights(shards / FIRST), {"a": A})
    (shards / INDEX).unlink()
    assert_holds(load_weights(shards), expected)


def test_a_snapshot_folder_of_links(shards):
    snapshot = shards / "snapshot"
    snapshot.mkdir()
    for number, name in enumerate((FIRST, SECOND, INDEX)):
        (snapshot / name).symlink_to((shards / name).rename(shards / f"blob{number}"))
    assert_holds(load_weights(snapshot), {"a": A, "b": B})


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_an_index_with_a_byte_order_mark(shards, encoding):
    write_index(shards, {"a": FIRST, "b": SECOND}, encoding)
    assert_holds(load_weights(shards), {"a": A, "b": B})


def test_a_tie_in_the_metadata_of_a_file(tmp_path):
    metadata = {"head": "a", "format": "pt", "note": "text"}
    save_file({"a": A, "pt": B}, tmp_path / "model.safetensors", metadata)
    assert_holds(load_weights(tmp_path), {"a": A, "head": A, "pt": B})


def test_a_tie_in_the_metadata_of_an_index(shards):
    write_index(shards, {"a": FIRST, "b": SECOND}, head="b")
    assert_holds(load_weights(shards), {"a": A, "b": B, "head": B})


@pytest.mark.parametrize("has_index", [True, False])
@pytest.mark.parametrize("shard", [FIRST, SECOND])
def test_an_absent_shard_is_named(shards, shard, has_index):
    (shards / shard).unlink()
    if not has_index:
        (shards / INDEX).unlink()
    with pytest.raises(WeightError, match=f"{shard}.* is missing"):
        load_weights(shards)


def test_a_shard_may_not_leave_the_folder(shards):
    inner = shards / "inner"
    inner.mkdir()
    for name in (f"../{FIRST}", str(shards / FIRST)):
        write_index(inner, {"a": name})
        with pytest.raises(WeightError, match="outside the folder"):
            load_weights(inner)


def test_an_index_that_names_the_wrong_shard(shards):
    write_index(shards, {"a": SECOND})
    with pytest.raises(WeightError, match=r"'a' in .* does not hold it"):
        load_weights(shards)


@pytest.mark.parametrize("text", ["", "{", "[]", "{}", '{"weight_map": {"a": 1}}'])
def test_a_bad_index(shards, text):
    (shards / INDEX).write_text(text)
    with pytest.raises(WeightError, match=INDEX):
        load_weights(shards)


def test_a_folder_with_two_indexes(shards):
    (shards / INDEX).rename(shards / f"a.{INDEX}")
    (shards / f"b.{INDEX}").touch()
    with pytest.raises(WeightError, match="holds several indexes"):
        load_weights(shards)


def test_two_files_that_hold_one_name(file):
    save_file({"a": B}, file.with_name("other.safetensors"))
    with pytest.raises(WeightError, match="'a' is in both"):
        load_weights(file.parent)


@pytest.mark.parametrize("length", [0, 5, 20, 5000, -1])
def test_a_truncated_file(file, length):
    file.write_bytes(file.read_bytes()[:length])
    with pytest.raises(WeightError, match=file.name):
        load_weights(file)


@pytest.mark.parametrize(
    "entry",
    [
        {"dtype": "F32", "shape": [2**40], "data_offsets": [0, 8]},
        {"dtype": "F32", "shape": [-2], "data_offsets": [0, 8]},
        {"dtype": "F32", "shape": [2], "data_offsets": [8, 16]},
        {"dtype": "F32"},
    ],
)
def test_a_corrupt_header(file, entry):
    write_raw(file, {"a": entry}, bytes(8))
    with pytest.raises(WeightError, match="not a readable safetensors file"):
        load_weights(file)


def test_an_unsupported_dtype_matters_only_when_it_is_read(file):
    write_raw(file, {"a": {"dtype": "F8_E4M3", "shape": [2], "data_offsets": [0, 2]}}, bytes(2))
    weights = load_weights(file)
    assert "a" in weights
    with pytest.raises(WeightError, match="F8_E4M3"):
        weights["a"]


def test_a_file_that_shrinks_after_it_is_opened(file):
    weights = load_weights(file)
    os.truncate(file, 100)
    assert weights.stored["a"].shape == A.shape
    with pytest.raises(WeightError, match="has changed"):
        weights["a"]


def test_a_file_that_is_deleted_after_it_is_opened(file):
    weights = load_weights(file)
    file.unlink()
    assert_holds(weights, {"a": A, "b": B})


@pytest.mark.skipif(not Path("/proc/self/maps").exists(), reason="needs Linux")
def test_dropping_what_binding_reads_unmaps_it(file):
    weights = load_weights(file)
    array = weights.stored["a"].read()
    assert str(file) in Path("/proc/self/maps").read_text()
    del array
    assert str(file) not in Path("/proc/self/maps").read_text()


def test_more_live_arrays_than_file_descriptors(file):
    read = load_weights(file).stored["a"].read
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (128, limits[1]))
    try:
        all_right = all(np.array_equal(array, A) for array in [read() for _ in range(200)])
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert all_right


def test_renaming(file):
    weights = load_weights(file)
    assert_holds(weights.renamed(lambda name: f"model.{name}"), {"model.a": A, "model.b": B})
    with pytest.raises(WeightError, match="both renamed to 'w'"):
        weights.renamed(lambda name: "w")


def test_paths_that_hold_no_weights(tmp_path):
    with pytest.raises(WeightError, match=r"holds no \.safetensors file"):
        load_weights(tmp_path)
    with pytest.raises(WeightError, match="no file or folder"):
        load_weights(tmp_path / "absent")
    with pytest.raises(InvalidTypeError, match="takes a path"):
        load_weights(3)


def test_any_byte_but_zero_is_true(tmp_path):
    header = {"mask": {"dtype": "BOOL", "shape": [3], "data_offsets": [0, 3]}}
    write_raw(tmp_path / "w.safetensors", header, bytes([0, 1, 254]))
    assert load_weights(tmp_path)["mask"].tobytes() == bytes([0, 1, 1])


@pytest.mark.parametrize("shape", [[0, 2**63], [0, 2**62, 2**62], [0] * 65])
def test_an_empty_weight_whose_shape_no_array_can_have(tmp_path, shape):
    header = {"w": {"dtype": "F32", "shape": shape, "data_offsets": [0, 0]}}
    write_raw(tmp_path / "w.safetensors", header, b"")
    with pytest.raises(WeightError, match=r"'w' .* has an unusable shape"):
        load_weights(tmp_path)["w"]
