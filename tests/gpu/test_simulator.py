"""The simulator finds the faults of hand-written kernels, and computes as PTX is specified."""

import zlib

import ml_dtypes
import numpy as np
import pytest

from stagec.errors import OutOfMemoryError
from stagec.runtime.cuda.interface import DeviceCode, KernelCall
from tests.gpu import ptxas
from tests.gpu.simulator import Simulator, SimulatorError

pytestmark = pytest.mark.quick

BARRIER = "call void @llvm.nvvm.barrier.cta.sync.aligned.all(i32 0)"
LANES = np.arange(32, dtype=np.int32)


def kernel(body, attributes=""):
    """`%t` is the thread. `%x`, `%y` and `%s` are its words in `%in`, `%out` and `@shared`."""
    return f"""
        target triple = "nvptx64-nvidia-cuda"
        @shared = internal addrspace(3) global [128 x i32] undef, align 16
        @dynamic = external addrspace(3) global [0 x i8], align 16
        @table = internal constant [2 x i32] [i32 5, i32 7]
        define ptx_kernel void @k(ptr %in, ptr %out) {attributes} {{
          %t = call i32 @llvm.nvvm.read.ptx.sreg.tid.x()
          %x = getelementptr i32, ptr %in, i32 %t
          %y = getelementptr i32, ptr %out, i32 %t
          %s = getelementptr i32, ptr addrspace(3) @shared, i32 %t
          {body}
          ret void
        }}"""


def upload(gpu, array):
    address = gpu.allocate(array.nbytes)
    gpu.upload(address, array.ctypes.data, array.nbytes)
    return address


def download(gpu, address, words):
    result = np.empty(words, np.int32)
    gpu.download(result.ctypes.data, address, result.nbytes)
    return result


def load(gpu, text, shared_bytes=0):
    return gpu.function(gpu.load(DeviceCode("", zlib.compress(text.encode()))), "k", shared_bytes)


def run(body, data=LANES, words=32, threads=32, blocks=1, shared_bytes=0, backwards=False):
    gpu = Simulator()
    gpu.backwards = backwards
    arguments = (upload(gpu, np.ascontiguousarray(data)), gpu.allocate(4 * words))
    function = load(gpu, kernel(body))
    gpu.launch(KernelCall(function, (blocks, 1, 1), (threads, 1, 1), shared_bytes, arguments))
    return download(gpu, arguments[1], words)


def only_if(condition, body):
    return f"""%c = {condition}
        br i1 %c, label %then, label %end
    then:
        {body}
        br label %end
    end:
    """


def mirror(between, last=31):
    """Each thread reads what the thread at the other end wrote."""
    return f"""store i32 %t, ptr addrspace(3) %s
        {between}
        %other = sub i32 {last}, %t
        %theirs = getelementptr i32, ptr addrspace(3) @shared, i32 %other
        %v = load i32, ptr addrspace(3) %theirs
        store i32 %v, ptr %y
    """


def shuffle(mode, b, c=31, mask=-1):
    return f"""%v = call i32 @llvm.nvvm.shfl.sync.{mode}.i32(i32 {mask}, i32 %t, i32 {b}, i32 {c})
        store i32 %v, ptr %y"""


def copy(between, read=4):
    return f"""%g = addrspacecast ptr %x to ptr addrspace(1)
        call void @llvm.nvvm.cp.async.ca.shared.global.4.s(
            ptr addrspace(3) %s, ptr addrspace(1) %g, i32 {read})
        {between}
        %v = load i32, ptr addrspace(3) %s
        store i32 %v, ptr %y"""


COMMIT = "call void @llvm.nvvm.cp.async.commit.group()\n"
WAIT = "call void @llvm.nvvm.cp.async.wait.group(i32 {})\n".format
WARP_BARRIER = "call void @llvm.nvvm.bar.warp.sync(i32 -1)"
LDMATRIX = "call i32 @llvm.nvvm.ldmatrix.sync.aligned.m8n8.x1.b16.p3(ptr addrspace(3) %s)"

FAULTS = {
    "past the end": ("%v = load i32, ptr %x", {"threads": 33}, "offset 128 in 128 bytes"),
    "before the start": (
        "%p = getelementptr i8, ptr %y, i32 -4\n store i32 0, ptr %p",
        {},
        "offset -4 in",
    ),
    "null": ("store i32 0, ptr null", {}, "not allocated"),
    "past shared": ("store i32 0, ptr addrspace(3) %s", {"threads": 129}, "512 bytes of shared"),
    "past dynamic shared": (
        "store i64 0, ptr addrspace(3) @dynamic",
        {"shared_bytes": 4},
        "4 bytes of shared",
    ),
    "masked lane": (
        "%v = call <2 x i32> @llvm.masked.load.v2i32.p0("
        "ptr align 4 %x, <2 x i1> <i1 0, i1 1>, <2 x i32> poison)",
        {},
        "thread 31 .* out of bounds",
    ),
    "atomic": ("%v = atomicrmw add ptr %y, i32 1 monotonic", {"threads": 33}, "out of bounds"),
    "misaligned vector": (
        "%v = load <4 x i32>, ptr %x, align 16",
        {"threads": 4},
        "not aligned to 16",
    ),
    "misaligned ldmatrix": (f"%v = {LDMATRIX}", {}, "not aligned to 16"),
    "misaligned copy": (copy("").replace("global.4", "global.8"), {}, "not aligned to 8"),
    "global as shared": (
        "%p = addrspacecast ptr %x to ptr addrspace(3)\n %v = load i32, ptr addrspace(3) %p",
        {},
        "address space",
    ),
    "no barrier": (mirror(""), {}, "race"),
    "barrier of one warp": (mirror(WARP_BARRIER, 63), {"threads": 64, "words": 64}, "race"),
    "overwritten early": (mirror(BARRIER) + "store i32 0, ptr addrspace(3) %s", {}, "race"),
    "skipped barrier": (only_if("icmp ult i32 %t, 32", BARRIER), {"threads": 64}, "every thread"),
    "two barriers": (
        only_if("icmp ult i32 %t, 7", f"{BARRIER}\n ret void\n never:") + BARRIER,
        {},
        "every thread",
    ),
    "skipped shuffle": (only_if("icmp ult i32 %t, 16", shuffle("bfly", 1)), {}, "its mask"),
    "absent lane": (shuffle("bfly", 16, mask=0xFFFF), {"threads": 16}, "reads a lane"),
    "division": ("%v = sdiv i32 1, %t\n store i32 %v, ptr %y", {}, "by zero"),
    "trap": ("call void @llvm.trap()", {}, "traps"),
    "unknown intrinsic": ("%v = call i32 @llvm.nvvm.read.ptx.sreg.smid()", {}, "does not know"),
    "inline PTX": ('call void asm sideeffect "exit;", ""()', {}, "does not know"),
    "large block": ("", {"threads": 1025}, "cannot have the block"),
    "empty grid": ("", {"blocks": 0}, "cannot have the grid"),
    "much shared memory": ("", {"shared_bytes": 49 << 10}, "has not asked"),
}


@pytest.mark.parametrize("backwards", [False, True])
@pytest.mark.parametrize("name", FAULTS)
def test_a_fault_is_an_error(name, backwards):
    body, options, message = FAULTS[name]
    with pytest.raises(SimulatorError, match=message):
        run(body, backwards=backwards, **options)


RESULTS = {
    "fresh global memory": ("", -1),
    "fresh shared memory": ("%v = load i32, ptr addrspace(3) %s\n store i32 %v, ptr %y", -1),
    "constant": (
        "%i = and i32 %t, 1\n %p = getelementptr i32, ptr @table, i32 %i\n"
        "%v = load i32, ptr %p\n store i32 %v, ptr %y",
        5 + LANES % 2 * 2,
    ),
    "barrier": (mirror(BARRIER), 31 - LANES),
    "warp barrier": (mirror(WARP_BARRIER), 31 - LANES),
    "butterfly": (shuffle("bfly", 5), LANES ^ 5),
    "down": (shuffle("down", 3), np.where(LANES < 29, LANES + 3, LANES)),
    "up in eights": (shuffle("up", 2, 24 << 8), np.where(LANES % 8 < 2, LANES, LANES - 2)),
    "index in fours": (shuffle("idx", 6, 28 << 8 | 31), LANES // 4 * 4 + 2),
    "half a warp": (
        only_if("icmp ult i32 %t, 16", shuffle("bfly", 1, mask=0xFFFF)),
        np.where(LANES < 16, LANES ^ 1, -1),
    ),
    "ballot": (
        "%p = icmp ult i32 %t, 5\n %v = call i32 @llvm.nvvm.vote.ballot.sync(i32 -1, i1 %p)\n"
        "store i32 %v, ptr %y",
        31,
    ),
    "sum": (
        "%v = call i32 @llvm.nvvm.redux.sync.add(i32 %t, i32 -1)\n store i32 %v, ptr %y",
        LANES.sum(),
    ),
    "awaited copy": (copy(COMMIT + WAIT(0)), LANES),
    "older copy": (copy(COMMIT + COMMIT + WAIT(1)), LANES),
    "spared copy": (copy(COMMIT + WAIT(1)), -1),
    "uncommitted copy": (copy(WAIT(0)), -1),
    "copy of nothing": (copy(COMMIT + WAIT(0), read=0), 0),
}


@pytest.mark.parametrize("backwards", [False, True])
@pytest.mark.parametrize("name", RESULTS)
def test_results(name, backwards):
    body, expected = RESULTS[name]
    np.testing.assert_array_equal(run(body, backwards=backwards), expected)


def test_blocks_and_threads_run_in_both_orders():
    body = """%b = call i32 @llvm.nvvm.read.ptx.sreg.ctaid.x()
        %first = mul i32 %b, 64
        %v = add i32 %first, %t
        store i32 %v, ptr %out
    """
    for ending in ("", BARRIER):
        last = [run(body + ending, threads=64, blocks=3, backwards=b)[0] for b in (False, True)]
        assert last == [191, 0]


def registers_in(count, kind):
    """Loads the lane's registers `%r0` and on, from rows of 32 words."""
    return "".join(
        f"%p{i} = getelementptr i32, ptr %x, i32 {32 * i}\n %r{i} = load {kind(i)}, ptr %p{i}\n"
        for i in range(count)
    )


def registers_out(kind):
    struct = "{" + ", ".join([kind] * 4) + "}"
    return "".join(
        f"%d{i} = extractvalue {struct} %d, {i}\n %q{i} = getelementptr i32, ptr %y, i32 {32 * i}\n"
        f"store {kind} %d{i}, ptr %q{i}\n"
        for i in range(4)
    )


def tiles(matrix, width):
    """A register for each tile of 8 rows, down and then across, as the specification draws them."""
    return [
        np.ascontiguousarray(matrix[row : row + 8, column : column + width]).view(np.int32).ravel()
        for column in range(0, matrix.shape[1], width)
        for row in range(0, len(matrix), 8)
    ]


@pytest.mark.parametrize("transposed", [False, True])
def test_ldmatrix(transposed):
    matrices = np.arange(256, dtype=np.int16).reshape(4, 8, 8)
    body = f"""%from = getelementptr i128, ptr %in, i32 %t
        %row = load <4 x i32>, ptr %from
        %to = getelementptr i128, ptr addrspace(3) @shared, i32 %t
        store <4 x i32> %row, ptr addrspace(3) %to
        %d = call {{i32, i32, i32, i32}}
            @llvm.nvvm.ldmatrix.sync.aligned.m8n8.x4{".trans" * transposed}.b16.p3(
            ptr addrspace(3) %to)
        {registers_out("i32")}"""
    expected = [tiles(matrix.T if transposed else matrix, 8) for matrix in matrices]
    np.testing.assert_array_equal(run(body, matrices, words=128), np.ravel(expected))


@pytest.mark.parametrize(
    ("name", "dtype", "register"),
    [
        ("k16.row.col.f32.f32", np.float16, "<2 x half>"),
        ("k16.row.col.bf16", ml_dtypes.bfloat16, "i32"),
        ("k8.row.col.tf32", np.float32, "i32"),
    ],
)
def test_mma(name, dtype, register):
    width = 16 // np.dtype(dtype).itemsize
    shapes = (16, 2 * width), (2 * width, 8), (16, 8)
    a, b, c = (np.random.default_rng(s).integers(-9, 9, s).astype(np.float32) for s in shapes)

    def accumulators(matrix):
        return [
            half[:, i::2].ravel().view(np.int32) for half in np.split(matrix, 2) for i in (0, 1)
        ]

    def kind(i):
        return register if i < 6 else "float"

    data = [*tiles(a.astype(dtype), width), *tiles(b.T.astype(dtype), width), *accumulators(c)]
    operands = ", ".join(f"{kind(i)} %r{i}" for i in range(10))
    body = f"""{registers_in(10, kind)}
        %d = call {{float, float, float, float}} @llvm.nvvm.mma.m16n8{name}({operands})
        {registers_out("float")}"""
    np.testing.assert_array_equal(run(body, data, words=128), np.ravel(accumulators(a @ b + c)))


@pytest.mark.parametrize(
    ("conversion", "low_bits", "expected"),
    [
        ("%v = call i32 @llvm.nvvm.f2tf32.rna(float %r0)", [0xFFF, 0x1000], [0, 0x2000]),
        (
            "%h = fptrunc float %r0 to bfloat\n %w = fpext bfloat %h to float\n"
            "%v = bitcast float %w to i32",
            [0x8000, 0x8001, 0x18000],
            [0, 0x10000, 0x20000],
        ),
    ],
)
def test_conversions_round(conversion, low_bits, expected):
    one, count = np.float32(1).view(np.int32), len(low_bits)
    body = f"%r0 = load float, ptr %x\n {conversion}\n store i32 %v, ptr %y"
    assert list(run(body, one + np.int32(low_bits), count, count) - one) == expected


def test_work_waits_until_it_is_needed():
    gpu = Simulator()
    address = upload(gpu, LANES)
    gpu.record(event := gpu.create_event())
    assert not gpu.has_happened(event)
    np.testing.assert_array_equal(download(gpu, address, 32), LANES)
    assert gpu.has_happened(event)


def test_memory_is_bounded_and_belongs_to_one_device():
    gpu, other = Simulator(0, memory_bytes=1000), Simulator(1)
    freed = gpu.allocate(600)
    with pytest.raises(OutOfMemoryError):
        gpu.allocate(600)
    gpu.free(freed)
    function = load(gpu, kernel("store i32 0, ptr %y"))
    for address, message in ((freed, "not allocated"), (other.allocate(600), "device 1's")):
        gpu.launch(KernelCall(function, (1, 1, 1), (1, 1, 1), 0, (gpu.allocate(300), address)))
        with pytest.raises(SimulatorError, match=message):
            gpu.synchronize()
        with pytest.raises(SimulatorError, match=message):
            download(gpu, address, 1)


def test_a_kernel_keeps_to_its_limits():
    gpu = Simulator(arch="sm_86")
    with pytest.raises(SimulatorError, match="shared memory"):
        load(gpu, kernel(""), 100 << 10)
    function = load(gpu, kernel("", '"nvvm.maxntid"="64"'), 98 << 10)
    call = KernelCall(function, (1, 2, 1), (64, 1, 1), 98 << 10, (0, 0))
    gpu.launch(call)
    for change in ({"block": (65, 1, 1)}, {"grid": (1, 65536, 1)}, {"arguments": (0,)}):
        with pytest.raises(SimulatorError):
            gpu.launch(call._replace(**change))
    parameters = ", ".join(["i64"] * 513)
    with pytest.raises(SimulatorError, match="4104 bytes of parameters"):
        load(gpu, f"define ptx_kernel void @k({parameters}) {{ ret void }}")


def test_ptxas_reports_errors_and_spills():
    def ptx(count):
        loads = "".join(f"ld.volatile.u32 %r{i}, [%p];" for i in range(count))
        stores = "".join(f"st.volatile.u32 [%p], %r{i};" for i in range(count))
        return (
            ".version 7.0\n.target sm_80\n.address_size 64\n.entry k(.param .u64 p) .maxnreg 32 {"
            f".reg .u64 %p; .reg .u32 %r<{count}>; ld.param.u64 %p, [p]; {loads} {stores} }}"
        )

    ptxas.assert_accepted(ptx(4))
    with pytest.raises(AssertionError, match="spill"):
        ptxas.assert_accepted(ptx(64))
    with pytest.raises(AssertionError, match="rejects"):
        ptxas.assert_accepted(ptx(4).replace("ld.param", "load"))
