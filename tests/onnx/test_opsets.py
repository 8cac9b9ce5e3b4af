"""Every op at every opset from 7 on, against ONNX Runtime."""

from functools import cache

import numpy as np
import onnx
import pytest
from onnx.reference import ReferenceEvaluator

import stagec.onnx
from stagec import DType
from stagec.onnx.importer.converters import BUILT_IN
from stagec.onnx.importer.registry import NEWEST_OPSET, built_in
from stagec.onnx.importer.schemas import has_body, schema_of
from tests.helpers import assert_close
from tests.onnx.op_cases import CASES, feeds_of, model_of, ops_in
from tests.onnx.texts import by_onnx_runtime

OPSETS = range(7, min(NEWEST_OPSET, onnx.defs.onnx_opset_version()) + 1)
#: These opsets change what an op gives, and ONNX Runtime does not have them yet.
_REDEFINED = {("HammingWindow", 29)}
#: No oracle draws the same numbers. `test_random.py` has these.
_RANDOM = {
    "Bernoulli",
    "Multinomial",
    "RandomNormal",
    "RandomNormalLike",
    "RandomUniform",
    "RandomUniformLike",
}


@cache
def _supported_ops():
    names = {schema.name for schema in onnx.defs.get_all_schemas() if not schema.domain}
    with_bodies = {name for name in names if has_body(schema_of("", name, OPSETS[-1]))}
    return sorted((with_bodies | BUILT_IN.keys() & names) - _RANDOM)


def test_every_op_has_a_converter_and_a_case_in_every_opset():
    gaps = []
    for op in _supported_ops():
        cases = [case for case in CASES if op in case and op in ops_in(case)]
        for opset in OPSETS:
            if schema := schema_of("", op, opset):
                is_supported = built_in(op, opset) or has_body(schema)
                if not (is_supported and any(model_of(case, opset) for case in cases)):
                    gaps.append((op, opset))
    assert not gaps


def _by_reference(model, feeds):
    return ReferenceEvaluator(model).run(None, feeds)


def _oracles(case):
    """Each opset that has the case, with one in which it means the same, and what runs that.

    Where ONNX Runtime lacks an op, it runs that of an earlier opset. The reference comes last.
    """
    from onnxruntime.capi import onnxruntime_pybind11_state as errors

    oracle = None
    for opset in OPSETS:
        if (model := model_of(case, opset)) is None:
            continue
        try:
            by_onnx_runtime(model, feeds_of(case, np.float32))
            oracle = opset, by_onnx_runtime
        except (errors.NotImplemented, errors.InvalidGraph, errors.Fail):
            if oracle is None or any((op, opset) in _REDEFINED for op in ops_in(case)):
                oracle = opset, _by_reference
        yield opset, *oracle


def _as_float32(array):
    return array.astype(np.float32) if array.dtype.name.startswith(("float", "bfloat")) else array


def _compare(model, feeds, expected, label):
    graph = stagec.onnx.load(model)
    graph.finalize()
    for ours, theirs, output in zip(graph.run(feeds), expected, model.graph.output, strict=True):
        code = output.type.tensor_type.elem_type
        dtype = onnx.helper.tensor_dtype_to_np_dtype(code) if code else theirs.dtype
        assert ours.dtype.dtype == dtype, label
        if dtype == np.float64:  # The oracle computes in float32.
            assert_close(np.asarray(ours, np.float32), _as_float32(theirs), label=label)
        else:
            assert_close(ours, theirs, dtype, label)


def _compare_in(dtype, case, model, like, run):
    """The oracle gets the same numbers in float32."""
    wide, feeds = model_of(case, like), feeds_of(case, dtype)
    for tensor, narrow in zip(wide.graph.initializer, model.graph.initializer, strict=True):
        data = _as_float32(onnx.numpy_helper.to_array(narrow))
        tensor.CopyFrom(onnx.numpy_helper.from_array(data, tensor.name))
    expected = run(wide, {name: _as_float32(x) for name, x in feeds.items()})
    _compare(model, feeds, expected, dtype.name)


@pytest.mark.sweep
@pytest.mark.parametrize("case", CASES)
def test_a_case_in_every_opset(case):
    """Each version of its ops runs on dynamic sizes too, and the last in every float."""
    feeds, versions = feeds_of(case, np.float32), set()
    for opset, like, run in _oracles(case):
        expected = run(model_of(case, like), feeds)
        _compare(model_of(case, opset), feeds, expected, f"opset {opset}")
        version = frozenset((op, schema_of("", op, opset).since_version) for op in ops_in(case))
        if version not in versions:
            _compare(model_of(case, opset, is_dynamic=True), feeds, expected, f"dynamic, {opset}")
            versions.add(version)
    assert versions, "no opset has this case"
    for dtype in (DType.float16, DType.bfloat16, DType.float64):
        if (model := model_of(case, opset, dtype.dtype)) not in (None, model_of(case, opset)):
            _compare_in(dtype.dtype, case, model, like, run)
