"""A damaged file, or a tensor that is too large, gives a clear error or a right result."""

import pytest

from tests.stress.damage.trials import run_trials

#: The mutants of each kind.
COUNTS = {
    "artifact": 1500,
    "gpu-artifact": 700,
    "cache-entry": 50,
    "cache-header": 1000,
    "mlir-text": 1200,
    "mlir-bytecode": 600,
    "mlir-op": 700,
    "safetensors": 2000,
    "shard-index": 1000,
    "onnx-node": 3000,
    "onnx-model": 1000,
    "command-line": 1000,
    "too-large": 1000,
}


@pytest.mark.parametrize("kind", COUNTS)
def test_mutants(kind, share_of):
    count = share_of(COUNTS[kind])
    outcomes, faults = run_trials(kind, 0, count)
    assert not faults, f"{len(faults)} faults; to repeat one, run\n\n" + "\n\n".join(faults[:10])
    assert outcomes.total() == count
    # Mutants that all fail the first check would show little.
    assert count < 100 or outcomes["refused"] < count
