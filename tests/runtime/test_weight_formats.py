"""Checkpoints that are no safetensors files, and files that are no checkpoints."""

import gzip
import json
import sys
import zipfile

import numpy as np
import pytest
from safetensors.numpy import save_file

from stagec import DType, WeightError, compilation, load_weights, nn
from stagec.errors import MissingPackageError
from tests.runtime.test_weight_files import A, B, assert_holds

LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:4d7a\nsize 12345\n"
needs_torch = pytest.mark.download


class Trap:
    """Unpickling it makes a file."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


def save_npz(path, save=np.savez, **arrays):
    with path.open("wb") as file:
        save(file, **arrays)
    return path


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_every_dtype_and_layout_of_a_npz_file(tmp_path, save):
    arrays = {dtype.name: (np.arange(9) % 7).astype(dtype.dtype) for dtype in DType}
    arrays |= {"scalar": np.array(2.5), "empty": np.zeros((0, 3)), "a/b.c": A.T}
    weights = load_weights(save_npz(tmp_path / "w.npz", save, **arrays, swapped=A.astype(">f4")))
    assert_holds(weights, arrays | {"swapped": A})
    assert (weights.stored["a/b.c"].shape, weights.stored["int8"].dtype) == ((100, 30), DType.int8)


def test_entries_that_are_no_arrays_of_numbers_are_left_out_unread(tmp_path):
    others = {"note": "text", "config": {"layers": 2}, "trap": Trap(tmp_path / "sprung")}
    path = save_npz(tmp_path / "w.npz", a=A, **others)
    with zipfile.ZipFile(path, "a") as archive:
        archive.writestr("README.txt", "Trained on a Tuesday.")
    assert_holds(load_weights(path), {"a": A})
    assert not (tmp_path / "sprung").exists()


def test_a_folder_of_npz_files(tmp_path):
    save_npz(tmp_path / "part-1-of-2.npz", a=A)
    with pytest.raises(WeightError, match=r"part-2-of-2\.npz' is missing"):
        load_weights(tmp_path)
    save_npz(tmp_path / "part-2-of-2.npz", b=B)
    assert_holds(load_weights(tmp_path), {"a": A, "b": B})


@pytest.mark.parametrize("name", ["MODEL.SAFETENSORS", "W.SafeTensors", "W.NPZ", "weights.bin"])
def test_the_name_of_a_file_does_not_matter(tmp_path, name):
    if name.endswith("NPZ"):
        save_npz(tmp_path / name, a=A)
    else:
        save_file({"a": A}, tmp_path / name)
    assert_holds(load_weights(tmp_path / name), {"a": A})
    assert_holds(load_weights(tmp_path), {"a": A})


def test_an_index_in_capitals(tmp_path):
    save_file({"a": A}, tmp_path / "A.SAFETENSORS")
    save_file({"a": B}, tmp_path / "UNLISTED.SAFETENSORS")
    index = tmp_path / "MODEL.SAFETENSORS.INDEX.JSON"
    index.write_text(json.dumps({"weight_map": {"a": "A.SAFETENSORS"}}))
    assert_holds(load_weights(index), {"a": A})
    assert_holds(load_weights(tmp_path), {"a": A})


@pytest.mark.parametrize(
    ("name", "data", "cause"),
    [
        ("model-q4.gguf", b"GGUF\x03\0\0\0" + b"\1" * 40, "not a readable GGUF file"),
        ("model.safetensors", LFS_POINTER, "Git LFS pointer.*git lfs pull"),
        ("pytorch_model.bin", LFS_POINTER, "Git LFS pointer"),
        ("model.safetensors.index.json", LFS_POINTER, "Git LFS pointer"),
        ("model.safetensors", b"\n<!DOCTYPE html><html>", "web page"),
        ("model.safetensors", gzip.compress(b"weights", mtime=0), "compressed"),
        ("w.npz", b"\x93NUMPY\x01\0", r"\.npy file"),
        ("w.npz", b"PK\x03\x04 and no more", r"not a readable \.npz file"),
        ("model.bin", b"\x08\x08\x12\x07pytorch", "ONNX model"),
        ("model.bin", bytes(range(100)), "no safetensors, GGUF, PyTorch or"),
        ("model.safetensors", None, "dangling link.*blobs/gone"),
        ("other.pt", None, "dangling link"),
    ],
)
def test_a_refusal_names_the_cause(tmp_path, name, data, cause):
    if data is None:
        (tmp_path / name).symlink_to("../blobs/gone")
    else:
        (tmp_path / name).write_bytes(data)
    for path in (tmp_path / name, tmp_path):
        with pytest.raises(WeightError, match=f"{name}.*{cause}"):
            load_weights(path)


def test_a_shard_that_is_a_dangling_link(tmp_path):
    (tmp_path / "a.safetensors").symlink_to("gone")
    index = tmp_path / "model.safetensors.index.json"
    index.write_text(json.dumps({"weight_map": {"a": "a.safetensors"}}))
    with pytest.raises(WeightError, match="dangling link"):
        load_weights(tmp_path)


@pytest.mark.parametrize("length", [0x0280, 0x0308, 0x4B50])
def test_a_header_whose_length_looks_like_the_mark_of_another_format(tmp_path, length):
    header = json.dumps({"b": {"dtype": "I64", "shape": [2], "data_offsets": [0, 16]}}).encode()
    data = length.to_bytes(8, "little") + header.ljust(length) + B.tobytes()
    (tmp_path / "w").write_bytes(data)
    assert_holds(load_weights(tmp_path / "w"), {"b": B})


def test_an_array_outlives_a_rewrite_of_its_file(tmp_path):
    save_file({"a": A}, path := tmp_path / "w.safetensors")
    array = load_weights(path)["a"]
    path.write_bytes(b"")
    np.testing.assert_array_equal(array, A)


def test_a_npz_file_that_is_rewritten_after_it_is_opened(tmp_path):
    weights = load_weights(save_npz(tmp_path / "w.npz", a=A))
    save_npz(tmp_path / "w.npz", a=B)
    with pytest.raises(WeightError, match="has changed"):
        weights["a"]


def test_a_pytorch_checkpoint_needs_torch(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    with zipfile.ZipFile(tmp_path / "pytorch_model.bin", "w") as archive:
        archive.writestr("pytorch_model/data.pkl", b"")
    with pytest.raises(MissingPackageError, match=r"PyTorch checkpoint.*torch 2\.6"):
        load_weights(tmp_path)


@needs_torch
@pytest.mark.parametrize("is_zip", [True, False])
@pytest.mark.parametrize("name", ["pytorch_model.bin", "M.PT", "best.pth"])
def test_every_dtype_and_layout_of_a_pytorch_file(tmp_path, name, is_zip):
    import torch

    dtypes = [dtype for dtype in DType if is_zip or not dtype.name.startswith("uint")]
    arrays = {dtype.name: (np.arange(9) % 7).astype(dtype.dtype) for dtype in dtypes}
    saved = {name: (torch.arange(9) % 7).to(getattr(torch, name)) for name in arrays}
    a = torch.tensor(A)
    arrays |= {"turned": A.T, "part": A[3:, ::7], "scalar": A[1, 1], "tied": A, "trained": A}
    saved |= {"turned": a.T, "part": a[3:, ::7], "scalar": a[1, 1], "tied": a}
    saved |= {"trained": torch.nn.Parameter(a), "step": 7}
    torch.save(saved, tmp_path / name, _use_new_zipfile_serialization=is_zip)
    torch.save(Trap(tmp_path / "sprung"), tmp_path / "training_args.bin")
    assert_holds(load_weights(tmp_path / name), arrays)
    assert_holds(load_weights(tmp_path), arrays)


@needs_torch
@pytest.mark.parametrize("key", [None, "state_dict", "model_state_dict", "model"])
def test_a_model_runs_on_what_pytorch_saved(tmp_path, key):
    import torch

    theirs, x = torch.nn.Linear(100, 3), A / 3000
    state = theirs.state_dict()
    saved = {key: state, "epoch": 3, "loss": torch.ones(())} if key else state
    torch.save(saved, tmp_path / "m.pt")
    run = compilation.compile(nn.Linear(100, 3), load_weights(tmp_path / "m.pt"))(x)
    np.testing.assert_allclose(run(x), theirs(torch.tensor(x)).detach(), atol=1e-5)


@needs_torch
def test_pytorch_shards_with_an_index_and_without(tmp_path):
    import torch

    shards = {name: f"pytorch_model-0000{i}-of-00002.bin" for i, name in enumerate("ab", 1)}
    torch.save({"a": torch.tensor(A)}, tmp_path / shards["a"])
    torch.save({"b": torch.tensor(B)}, tmp_path / shards["b"])
    torch.save({"a": torch.tensor(B)}, tmp_path / "optimizer.pt")
    assert_holds(load_weights(tmp_path), {"a": A, "b": B})
    (tmp_path / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": shards}))
    assert_holds(weights := load_weights(tmp_path), {"a": A, "b": B})
    (tmp_path / shards["a"]).write_bytes(b"")
    with pytest.raises(WeightError, match="has changed"):
        weights["a"]


@needs_torch
def test_what_is_no_dict_of_plain_tensors_is_refused_unrun(tmp_path):
    import torch

    path = tmp_path / "m.pt"
    for saved, cause in [
        ({"a": torch.ones(2), "trap": Trap(tmp_path / "sprung")}, "could run code"),
        (torch.nn.Linear(2, 2), "state_dict"),
        (torch.ones(2), "holds a Tensor"),
        ({"a": torch.ones(2, device="meta")}, "meta float32"),
        ({"a": torch.ones(2, dtype=torch.complex64)}, "complex64"),
    ]:
        torch.save(saved, path)
        with pytest.raises(WeightError, match=cause):
            load_weights(path)["a"]
    assert not (tmp_path / "sprung").exists()
    path.write_bytes(path.read_bytes()[:200])
    with pytest.raises(WeightError, match="not a readable PyTorch checkpoint"):
        load_weights(path)
