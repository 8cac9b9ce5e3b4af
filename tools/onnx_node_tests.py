"""Runs the node tests of the `onnx` package on `stagec.onnx.Backend`, and tabulates the ops.

It fails if a result is wrong, if anything but a `StagecError` is raised, or if docs/onnx-ops.md is
out of date. A wrong result is exempt only if ONNX's own reference evaluator fails that test too,
as it is or in float64, or if the test is listed as one in which we side with ONNX Runtime.
"""

from __future__ import annotations

import argparse
import re
import sys
import warnings
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx.backend.test.case.node import collect_testcases
from onnx.reference import ReferenceEvaluator

from stagec import DType, StagecError
from stagec.onnx import Backend
from stagec.onnx.importer.registry import NEWEST_OPSET, built_in
from stagec.onnx.importer.schemas import has_body, schema_of
from stagec.onnx.protos import elem_type_of

PAGE = Path(__file__).parents[1] / "docs" / "onnx-ops.md"
_CODES = {elem_type_of(dtype) for dtype in DType}
#: What ONNX's own runner allows a bfloat16 result.
_BFLOAT16_RTOL = 2**-6
#: These expect what ONNX Runtime does not give. tests/onnx/op_cases.py compares their like with it.
_DISPUTED = {"test_averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True"}


def _is_ours(case: Any) -> bool:
    graph = case.model.graph
    return all(x.type.tensor_type.elem_type in _CODES for x in (*graph.input, *graph.output))


def _array(data: object) -> np.ndarray:
    return (
        onnx.numpy_helper.to_array(data) if isinstance(data, onnx.TensorProto) else np.asarray(data)
    )


def _agrees(case: Any, run: Callable[[dict[str, np.ndarray]], Sequence[np.ndarray]]) -> bool:
    for inputs, outputs in case.data_sets:
        feeds = {
            x.name: _array(data) for x, data in zip(case.model.graph.input, inputs, strict=False)
        }
        for actual, expected in zip(run(feeds), map(_array, outputs), strict=True):
            if (actual.dtype, actual.shape) != (expected.dtype, expected.shape):
                return False
            if expected.dtype.kind in "biu":
                is_close = np.array_equal(actual, expected)
            else:
                rtol = max(case.rtol, _BFLOAT16_RTOL * (expected.dtype == DType.bfloat16.dtype))
                wide = actual.astype(np.float64), expected.astype(np.float64)
                is_close = np.allclose(*wide, rtol, case.atol, equal_nan=True)
            if not is_close:
                return False
    return True


def outcome(case: Any) -> str:
    """One of "passed", "refused", "exempt" and "wrong"."""
    try:
        if _agrees(case, Backend.prepare(case.model).run):
            return "passed"
    except StagecError:
        return "refused"
    reference = partial(ReferenceEvaluator(case.model).run, None)
    is_fair = _agrees(case, reference) and _agrees(case, partial(_in_float64, reference))
    return "wrong" if is_fair and case.name not in _DISPUTED else "exempt"


def _in_float64(run: Callable[..., Any], feeds: dict[str, np.ndarray]) -> list[np.ndarray]:
    wide = {n: x.astype(np.float64) if x.dtype == np.float32 else x for n, x in feeds.items()}
    return [y.astype(usual.dtype) for y, usual in zip(run(wide), run(feeds), strict=True)]


def _way(op_type: str) -> str:
    if built_in(op_type, NEWEST_OPSET):
        return "converter"
    return "function body" if has_body(schema_of("", op_type, NEWEST_OPSET)) else ""


def _code(names: Iterable[str]) -> str:
    return ", ".join(f"`{name}`" for name in names)


def page(cases: Sequence[Any], outcomes: Sequence[str]) -> str:
    totals, by_op = Counter(outcomes), defaultdict[str, Counter[str]](Counter)
    for case, result in zip(cases, outcomes, strict=True):
        if "_expanded" not in case.name:
            by_op[case.model.graph.node[-1].op_type][result] += 1
    ways = {s.name: _way(s.name) for s in onnx.defs.get_all_schemas() if not s.domain}
    rows = [
        f"| `{op}` | {way} | {by_op[op]['passed']} of {by_op[op].total()} |"
        for op, way in sorted(ways.items())
        if way
    ]
    exempt = sorted(c.name for c, result in zip(cases, outcomes, strict=True) if result == "exempt")
    version = ".".join(onnx.__version__.split(".")[:2])
    return "\n".join(
        [
            "# ONNX ops\n",
            "`make test-onnx ARGS=--write` writes this page.\n",
            f"Of the {len(cases):,} node tests in onnx {version} whose inputs and outputs are "
            f"tensors of our dtypes, {totals['passed']:,} pass,\n{totals['refused']} are "
            f"refused with a `StagecError`, and {totals['exempt']} are exempt. None is wrong.\n",
            "## Supported\n",
            "Each op is supported in every opset from 7 on that has it.",
            "The counts leave out the tests of expanded function bodies. An op that draws random",
            "numbers is refused, also where it has a function body.\n",
            "| Op | By | Tests passed |\n|---|---|---|",
            *rows,
            "\n## Not supported\n",
            _code(sorted(op for op, way in ways.items() if not way)) + ".\n",
            "Ops of other domains are supported if they have a function body.\n",
            "## Exempt\n",
            "ONNX's own reference evaluator fails the expanded ones too: their graphs round away",
            "the small term that the test asks for. Exact arithmetic fails those of `DFT`, which",
            "expect their own rounding error, 1.9e-7 for a zero, with a tolerance of 1e-7. That of",
            "`AveragePool` counts what `ceil_mode` adds, which ONNX Runtime and stagec do not.\n",
            *(f"- `{name}`" for name in exempt),
            "",
        ]
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="a regular expression for the tests' names")
    parser.add_argument("--write", action="store_true", help=f"renew {PAGE.name}")
    options = parser.parse_args()
    warnings.simplefilter("ignore")  # The tests' own arithmetic overflows on purpose.
    cases = [c for c in collect_testcases(None) if _is_ours(c) and re.search(options.only, c.name)]
    with ProcessPoolExecutor(2) as pool:
        outcomes = list(pool.map(outcome, cases, chunksize=16))
    print(dict(Counter(outcomes)))
    if wrong := [c.name for c, result in zip(cases, outcomes, strict=True) if result == "wrong"]:
        sys.exit(f"wrong results: {', '.join(wrong)}")
    if options.write and not options.only:
        PAGE.write_text(page(cases, outcomes))
    elif not options.only and PAGE.read_text() != page(cases, outcomes):
        sys.exit(f"{PAGE.name} is out of date; run with --write")


if __name__ == "__main__":
    main()
