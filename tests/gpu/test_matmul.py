"""Matmuls and convolutions on the simulated GPU, against the CPU."""

import numpy as np
import pytest

from stagec import Accelerator, BufferType, Dim, Quantization, TensorType, compilation
from stagec import functional as F
from stagec.compiler.codegen.gpu.matmul import dispatch
from stagec.ir.dtypes import as_dtype
from tests.gpu import ptxas
from tests.gpu.harness import assert_same, compare, in_both_orders, on_gpu, to_arrays
from tests.helpers import sample, spec_of
from tests.kernels.gguf_weights import in_blocks

TRANSPOSES = [(False, False), (False, True), (True, False), (True, True)]


def quick_first(count, cases):
    """`cases` as parameters, of which `make test` runs the first `count`."""
    rows = [case if isinstance(case, tuple) else (case,) for case in cases]
    return [
        pytest.param(*row, marks=[pytest.mark.quick] * (i < count)) for i, row in enumerate(rows)
    ]


def weight(name, array):
    return F.constant_external(name, TensorType(array.dtype, array.shape))


def compare_product(rows, depth, columns, dtype, turned=(False, False), **options):
    left = sample(*(depth, rows) if turned[0] else (rows, depth), dtype=dtype)
    right = sample(*(columns, depth) if turned[1] else (depth, columns), dtype=dtype, seed=1)
    return compare(
        lambda a, b: (a.T if turned[0] else a) @ (b.T if turned[1] else b), left, right, **options
    )


def compare_at_sizes(function, specs, cases, weights=None, **options):
    """One program for each device, called with each of `cases`."""
    compile = compilation.compile(function, weights, **options)
    on_cpu, compiled = compile(*specs), compile(*map(on_gpu, specs))
    for arrays in cases:
        actual = in_both_orders(lambda arrays=arrays: to_arrays(compiled(*arrays)))
        for pair in zip(actual, to_arrays(on_cpu(*arrays)), strict=True):
            assert_same(*pair, label=str([array.shape for array in arrays]))


def ptx_of(function, *specs, arch="sm_90", **options):
    device = Accelerator(0, arch=arch)
    return compilation.compile(function, **options)(*(on_gpu(s, device) for s in specs)).assembly()


@pytest.mark.parametrize(
    ("dtype", "turned"),
    quick_first(
        2,
        [
            ("bfloat16", TRANSPOSES[2]),
            ("float32", TRANSPOSES[0]),
            *(
                (dtype, turned)
                for dtype in (
                    "float16",
                    "bfloat16",
                    "float32",
                    "float64",
                    "int8",
                    "uint32",
                    "int64",
                )
                for turned in TRANSPOSES
            ),
        ],
    ),
)
def test_either_operand_transposed(dtype, turned):
    compare_product(72, 200, 88, dtype, turned)


@pytest.mark.parametrize(
    ("dtype", "sizes", "turned"),
    quick_first(
        1,
        [
            (dtype, sizes, turned)
            for dtype in ("float16", "float32", "int64")
            for sizes in [
                (3, 301, 45),
                (67, 35, 45),
                (34, 70, 66),
                (1, 1, 7),
                (130, 1, 9),
                (1, 512, 96),
                (8, 64, 1000),
                (300, 72, 3),
                (2, 3, 2),
                (16, 40, 24),
            ]
            for turned in (TRANSPOSES[1], TRANSPOSES[2], TRANSPOSES[0])
        ],
    ),
)
def test_ragged_and_thin(dtype, sizes, turned):
    compare_product(*sizes, dtype, turned)


@pytest.mark.parametrize("turned", TRANSPOSES)
@pytest.mark.parametrize(
    ("table", "dtype", "number"),
    [
        (table, dtype, number)
        for table, dtype in [
            ("_MMA_CONFIGS", "bfloat16"),
            ("_MMA_CONFIGS", "float32"),
            ("_SIMT_CONFIGS", "float32"),
            ("_SIMT_64_BIT_CONFIGS", "float64"),
        ]
        for number in range(len(getattr(dispatch, table)))
    ],
)
def test_every_shape_of_tile(patch_compiler, table, dtype, number, turned):
    """Small integers make every sum exact, with TF32 too."""
    patch_compiler(dispatch, table, getattr(dispatch, table)[number : number + 1])
    patch_compiler(dispatch, "_PORTABLE_SHARED_BYTES", 227 << 10)
    left, right = (sample(*s, dtype="int32").astype(dtype) for s in [(136, 328), (328, 264)])
    compare(
        lambda a, b: (a.T if turned[0] else a) @ (b.T if turned[1] else b),
        *(x.T.copy() if turn else x for x, turn in zip((left, right), turned, strict=True)),
        tf32=table == "_MMA_CONFIGS",
        tolerance=0,
    )


@pytest.mark.parametrize(
    ("dtype", "sizes"),
    quick_first(
        1,
        [
            ("bfloat16", (20, 4104, 24)),
            ("float32", (33, 3001, 17)),
            ("float32", (2, 70001, 3)),
            ("int32", (1, 40000, 8)),
        ],
    ),
)
def test_a_long_depth_is_split_and_joined_before_the_epilogue(dtype, sizes):
    rows, depth, columns = sizes
    arrays = [
        sample(*shape, dtype=dtype) for shape in [(rows, depth), (depth, columns), (columns,)]
    ]

    def function(a, b, bias):
        return F.maximum(a @ b + bias, 0).T

    compare(function, *arrays)
    assert ptx_of(function, *map(spec_of, arrays)).count(".entry ") == 2


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_one_program_serves_every_size(dtype):
    m, k, n = map(Dim, "mkn")
    sizes = [(1, 40, 24), (5, 33, 7), (40, 70, 50), (20, 2100, 16), (1, 20000, 3)]
    sizes += [(0, 4, 4), (4, 4, 0), (1, 0, 5), (40, 0, 5), (1408, 8, 2048), (1400, 3, 2047)]
    compare_at_sizes(
        lambda a, b: a @ b + 1,
        [TensorType(dtype, (m, k)), TensorType(dtype, (k, n))],
        [(sample(m, k, dtype=dtype), sample(k, n, dtype=dtype, seed=1)) for m, k, n in sizes],
    )


@pytest.mark.parametrize(
    ("format", "dtype"),
    quick_first(
        1,
        [
            (format, dtype)
            for dtype in ("float32", "bfloat16")
            for format in ("int4", None, "int8", "float16", Quantization("int4", 16))
        ],
    ),
)
def test_weights_for_any_number_of_rows(format, dtype):
    weights = {"linear": sample(77, 141, dtype=dtype)}
    compare_at_sizes(
        lambda x: F.relu(x @ weight("linear", weights["linear"]).T),
        [TensorType(dtype, (Dim("rows"), 141))],
        [[sample(rows, 141, dtype=dtype)] for rows in (0, 1, 6, 37)],
        weights,
        quantize=format,
    )


@pytest.mark.parametrize("tf32", [False, True])
@pytest.mark.parametrize("rows", [1, 8, 70])
@pytest.mark.parametrize("format", [None, "bfloat16", "int8", Quantization("int4", 128)])
def test_batched_and_joined_weights(format, rows, tf32):
    weights = {"q": sample(2, 256, 40), "k": sample(2, 256, 72)}
    compare(
        lambda x: [x @ weight(name, array) for name, array in weights.items()],
        sample(3, 1, rows, 256),
        weights=weights,
        quantize=format,
        tf32=tf32,
        tolerance=2e-3 if tf32 else None,
    )


@pytest.mark.parametrize("rows", [2, 40])
@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_what_is_not_finite_stays_in_its_row_and_column(dtype, rows):
    left, right = sample(rows, 37, dtype=dtype), sample(37, 21, dtype=dtype)
    left[-1, -1], right[-1, -1], right[0, 3] = np.inf, -np.inf, np.nan
    compare(lambda a, b: a @ b, left, right)
    compare(lambda a: a @ weight("w", right), left, weights={"w": right})


FUSED = {
    "broadcast": (lambda a, b: a @ b, (2, 1, 20, 24), (3, 24, 16)),
    "views": (lambda a, b: a[1:, 3:27] @ b[::-1, ::2], (30, 32), (24, 40)),
    "expression": (lambda a, b: a @ F.tril(b * 2), (20, 24), (24, 32)),
    "concat": (lambda a, b: a @ F.concat([b, -b], 1), (20, 24), (24, 12)),
    "heads": (lambda a, b: (a @ b).reshape(2, 20, 4, 8).permute(0, 2, 1, 3), (2, 20, 16), (16, 32)),
    "scores": (lambda a, b: a.permute(1, 0, 2) @ b.permute(1, 2, 0), (20, 3, 16), (36, 3, 16)),
    "padded": (lambda a, b: F.pad(a, [(1, 2), (8, 3)]) @ b, (20, 13), (24, 32)),
    "few": (lambda a, b: F.tanh(a @ (b + 1)), (5, 2, 3), (5, 3, 4)),
    "vector": (lambda a, b: a @ b, (48,), (2, 48, 40)),
}


@pytest.mark.parametrize(
    ("dtype", "name"), quick_first(1, [(d, name) for d in ("float16", "float32") for name in FUSED])
)
def test_batches_views_and_fused_work(dtype, name):
    function, *shapes = FUSED[name]
    compare(function, *(sample(*shape, dtype=dtype) for shape in shapes))


@pytest.mark.parametrize("rows", [1, 24])
def test_the_epilogue_writes_into_a_buffer(rows):
    def function(cache, a, b):
        cache[3 : 3 + rows] = a @ b

    arrays = sample(40, 32), sample(rows, 16), sample(16, 32)
    compare(function, *arrays, specs=[BufferType("float32", (40, 32)), *map(spec_of, arrays[1:])])


CONVOLUTIONS = [
    ((2, 16, 9, 7), (24, 16, 3, 3), {"padding": 1}),
    ((1, 3, 20, 18), (16, 3, 7, 7), {"padding": 3, "stride": 2}),
    ((2, 16, 9, 9), (24, 8, 3, 2), {"groups": 2, "dilation": 2, "padding": (2, 1)}),
    ((1, 6, 8, 8), (12, 1, 3, 3), {"groups": 6, "padding": 1}),
    ((1, 8, 8, 8), (8, 1, 3, 3), {"groups": 8, "padding": 1}),
    ((1, 32, 6, 6), (40, 32, 1, 1), {"stride": 2}),
]


@pytest.mark.parametrize(
    ("dtype", "symbolic", "images", "filters", "options"),
    quick_first(
        1,
        [
            (dtype, symbolic, *case)
            for dtype, symbolic in [("bfloat16", False), ("float32", False), ("float32", True)]
            for case in CONVOLUTIONS
        ],
    ),
)
def test_convolution(dtype, symbolic, images, filters, options):
    """The first convolution reads channels first, and the second what the first has stored."""
    weights = {
        "first": sample(*filters, dtype=dtype),
        "second": sample(16, filters[0], 3, 3, dtype=dtype),
    }

    def function(x):
        y = F.relu(F.conv2d(x, weight("first", weights["first"]), **options))
        return F.conv2d(y, weight("second", weights["second"]), padding=1)

    shape = (Dim("n"), images[1], Dim("h"), Dim("w")) if symbolic else images
    compare(
        function, sample(*images, dtype=dtype), specs=[TensorType(dtype, shape)], weights=weights
    )


@pytest.mark.quick
def test_tensor_cores_take_float32_only_on_request():
    spec = TensorType("float32", (64, 64))
    assert "mma.sync" not in ptx_of(lambda a, b: a @ b, spec, spec)
    assert ".tf32.tf32" in ptx_of(lambda a, b: a @ b, spec, spec, tf32=True)


@pytest.mark.parametrize("dtype", quick_first(1, ["bfloat16", "float16", "float32", "float64"]))
def test_large_products_are_copied_asynchronously_and_do_not_spill(dtype):
    spec = TensorType(dtype, (4096, 4096))
    ptx = ptx_of(lambda a, b: a @ b, spec, spec)
    assert "cp.async.cg" in ptx and "ld.global" not in ptx
    assert ("ldmatrix" in ptx and "mma.sync" in ptx) == spec.dtype.is_half
    assert [use.spilled_bytes for use in ptxas.assemble(ptx, "sm_90").values()] == [0]


def random_view(generator, shape):
    """The shape of an array, and a function that makes a tensor of `shape` from it."""
    *batch, rows, columns = shape
    start, spare = (int(n) for n in generator.choice([0, 1, 2, 8], 2))
    views = [
        (shape, lambda x: x),
        ((*batch, columns, rows), F.matrix_transpose),
        ((*batch, rows, start + columns + spare), lambda x: x[..., start : start + columns]),
        ((*batch, 2 * rows, columns), lambda x: x[..., ::-2, :]),
        ((*batch, 1, columns), lambda x: F.broadcast_to(x, shape)),
        ((*batch, rows, 1), lambda x: F.broadcast_to(x, shape)),
        ((rows, *batch, columns), lambda x: F.moveaxis(x, 0, -2)),
        (
            (*batch, columns, rows),
            lambda x: F.matrix_transpose(x).reshape(*batch, -1).reshape(*shape),
        ),
        ((*batch, rows * columns + start), lambda x: x[..., start:].reshape(*shape)),
        (shape, lambda x: F.maximum(x, 0)),
    ]
    if columns > start + spare:
        widths = [*[(0, 0)] * (len(shape) - 1), (start, spare)]
        views.append(((*batch, rows, columns - start - spare), lambda x: F.pad(x, widths)))
    return views[generator.integers(len(views))]


@pytest.mark.parametrize("seed", range(60))
def test_random_products_of_views(seed):
    """Small integers make every sum exact."""
    generator = np.random.default_rng(seed)
    dtype = generator.choice(["bfloat16", "float16", "float32", "float32", "float64", "int16"])
    rows, depth, columns = map(int, generator.choice([1, 2, 4, 7, 12, 24, 33, 64, 136, 520], 3))
    batches = [((), ()), ((3,), ()), ((), (2,)), ((2,), (2,)), ((2, 1), (3,))]
    batch = batches[generator.integers(len(batches))]
    shapes = (*batch[0], rows, depth), (*batch[1], depth, columns)
    stored, views = zip(*(random_view(generator, shape) for shape in shapes), strict=True)
    left, right = (
        sample(*shape, dtype="int8", seed=seed).astype(as_dtype(str(dtype)).dtype)
        for shape in stored
    )
    is_weight, is_turned, tf32 = map(bool, generator.integers(2, size=3))

    def function(a, b):
        product = views[0](a) @ views[1](weight("w", right) if is_weight else b)
        return F.matrix_transpose(product) if is_turned else product

    compare(
        function, left, right, weights={"w": right} if is_weight else None, tf32=tf32, tolerance=0
    )


@pytest.mark.parametrize(
    ("dtype", "arch"), [("bfloat16", "sm_90"), ("bfloat16", "sm_90a"), ("float32", "sm_90")]
)
@pytest.mark.parametrize(
    ("function", "shapes"),
    [
        (lambda a, b: F.gelu(a @ b.T) + a, [(4096, 4096), (4096, 4096)]),
        (lambda a, b: a.T @ b, [(4097, 4099), (4097, 4101)]),
        (lambda a, b: a @ b, [(4098, 4100), (4100, 4102)]),
        (lambda a, b: F.sin(a @ (b * 2)), [(Dim("m"), 4096), (4096, 4096)]),
        (
            lambda a, b: a @ F.matrix_transpose(b),
            [(8, Dim("m"), Dim("k")), (8, Dim("n"), Dim("k"))],
        ),
        (lambda a, b: F.conv2d(a, b, stride=2, padding=3), [(64, 3, 224, 224), (64, 3, 7, 7)]),
        (
            lambda a, b: F.conv2d(a.permute(0, 3, 1, 2), b, padding=1),
            [(Dim("n"), Dim("h"), Dim("w"), 256), (512, 256, 3, 3)],
        ),
    ],
)
def test_large_tiles_do_not_spill(function, shapes, dtype, arch):
    specs = (TensorType(dtype, shape) for shape in shapes)
    ptxas.assert_accepted(ptx_of(function, *specs, arch=arch))


def test_weights_in_a_block_format_are_multiplied_and_looked_up():
    weights = {"table": in_blocks("Q5_K", 21, 256)}

    def model(tokens):
        table = F.constant_external("table", TensorType("float32", (21, 256)))
        return table[tokens], table[tokens] @ table.T

    compare(model, np.array([20, 3, -9]), weights=weights)
