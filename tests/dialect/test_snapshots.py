"""Large unnamed weights stay out of the text, unless they are asked for."""

import gc

import numpy as np
import pytest

from stagec.errors import ParseError
from stagec.ir import ops
from stagec.ir.mlir import from_mlir, to_bytecode, to_mlir, to_text
from stagec.ir.weights import declared_weights
from tests.dialect.programs import f32, module_of

NAME = ops.SNAPSHOT_PREFIX + "0"


def program(seed):
    array = np.random.default_rng(seed).standard_normal((100, 200), np.float32)
    return module_of([(ops.Weight(NAME, f32(100, 200), False),)], snapshots={NAME: array})


def test_a_live_snapshot_is_found_by_its_digest():
    module, other = program(0), program(1)
    text, other_text = to_text(to_mlir(module)), to_text(to_mlir(other))
    assert len(text) < 2000
    assert from_mlir(text).snapshots[NAME] is module.snapshots[NAME]
    assert from_mlir(other_text).snapshots[NAME] is other.snapshots[NAME]
    assert to_text(to_mlir(from_mlir(text))) == text


def test_an_equal_snapshot_that_died_does_not_hide_a_live_one():
    module = program(2)
    text = to_text(to_mlir(module))
    to_mlir(program(2))
    gc.collect()
    assert from_mlir(text).snapshots[NAME] is module.snapshots[NAME]


@pytest.mark.parametrize("write", [to_text, to_bytecode])
def test_an_embedded_snapshot_needs_nothing_else(write):
    saved = write(to_mlir(program(3), embed_snapshots=True))
    np.testing.assert_array_equal(from_mlir(saved).snapshots[NAME], program(3).snapshots[NAME])


@pytest.mark.parametrize("hash_snapshots", [True, False])
def test_a_snapshot_that_is_nowhere_becomes_a_weight(hash_snapshots):
    text = to_text(to_mlir(program(4), hash_snapshots=hash_snapshots))
    gc.collect()
    back = from_mlir(text)
    ((name, type),) = declared_weights(back.entry).items()
    assert name.startswith("missing_snapshot.")
    assert (type, back.snapshots) == (f32(100, 200), {})


def test_a_snapshot_must_have_its_weights_type():
    module = program(5)
    text = to_text(to_mlir(module)).replace("100x200", "200x100")
    with pytest.raises(
        ParseError, match=r"holds float32\[100, 200\], not float32\[200, 100\]"
    ) as e:
        from_mlir(text)
    assert "stage.weight" in text.splitlines()[e.value.location.line - 1]
