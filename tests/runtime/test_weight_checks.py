import os

import numpy as np
import pytest
from safetensors.numpy import save_file

from stagec import DType, InvalidTypeError, Tensor, TensorType, WeightError, load_weights
from stagec.runtime.weights.checks import check_weights, near_misses

PAIR = TensorType("float32", [2])
VALUES = np.array([1, 2], np.float32)


class Exported:
    """Offers an array through DLPack alone."""

    def __init__(self, array):
        self.array = array

    def __dlpack__(self, **options):
        return self.array.__dlpack__(**options)


class Trainable(Exported):
    """Acts as a PyTorch parameter does."""

    requires_grad = True

    def __dlpack__(self, **options):
        raise BufferError("detach it first")

    def detach(self):
        return Exported(self.array)


def test_one_error_lists_everything():
    names = ["fine", "layers.0.weight", "ints", "long", "list", "text"]
    given = {
        "fine": VALUES,
        "layers.0.wieght": VALUES,
        "ints": VALUES.astype(np.int32),
        "long": np.zeros(3, np.float32),
        "list": [1.0, 2.0],
        "text": np.array(["a", "b"]),
        7: None,
    }
    with pytest.raises(WeightError) as caught:
        check_weights(dict.fromkeys(names, PAIR), given)
    assert caught.value.message.splitlines() == [
        "5 of the program's 6 weights cannot be bound:",
        "  'layers.0.weight' (float32[2]) is missing; did you mean 'layers.0.wieght'?",
        "  'ints' is declared as float32[2], but is int32[2]",
        "  'long' is declared as float32[2], but is float32[3]",
        "  'list' must be a tensor, a NumPy array or a DLPack object, not list",
        "  'text' is declared as float32[2], but is str32[2]",
    ]


@pytest.mark.parametrize("wrap", [Tensor, Exported, Trainable, lambda array: array.astype(">f4")])
def test_kinds_of_values(wrap):
    checked = check_weights({"w": PAIR}, {"w": wrap(VALUES), "extra": object()})
    assert list(checked) == ["w"]
    np.testing.assert_array_equal(checked["w"], VALUES, strict=True)


def test_bfloat16():
    values = VALUES.astype(DType.bfloat16.dtype)
    checked = check_weights({"w": TensorType("bfloat16", [2])}, {"w": Tensor(values)})
    np.testing.assert_array_equal(checked["w"], values, strict=True)


def test_a_checkpoint_is_checked_without_reading_its_data(tmp_path):
    path = tmp_path / "w.safetensors"
    save_file({"w": VALUES}, path)
    weights = load_weights(path)
    os.truncate(path, 0)
    assert "w" in check_weights({"w": PAIR}, weights)
    with pytest.raises(WeightError, match=r"but is float32\[2\]"):
        check_weights({"w": TensorType("float16", [2])}, weights)


def test_a_value_that_changes_after_the_check():
    given = {"w": VALUES}
    checked = check_weights({"w": PAIR}, given)
    given["w"] = VALUES[:1]
    with pytest.raises(WeightError, match=r"but is float32\[1\]"):
        checked["w"]


def test_a_path_is_not_a_mapping():
    with pytest.raises(InvalidTypeError, match="load_weights"):
        check_weights({"w": PAIR}, "model.safetensors")


@pytest.mark.parametrize("spelling", ["model.h.{}.weight", "h.{}.weights", "H.{}.weight"])
def test_near_misses_among_thousands(spelling):
    closest = {f"h.{i}.weight": spelling.format(i) for i in range(2000)}
    found = near_misses(closest, closest.values())
    assert all(closest[name] in found[name] for name in closest)


def test_unlike_names_are_not_suggested():
    assert near_misses(["wte.weight"], ["step"]) == {"wte.weight": []}
