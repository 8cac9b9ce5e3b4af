"""Host functions that stand in for NVVM's intrinsics. Any that is not listed here is an error."""

import re

from tests.gpu.simulator import warps
from tests.gpu.simulator.faults import SimulatorError
from tests.gpu.simulator.native import native
from tests.gpu.simulator.text import Code, split


def _special_register(code, _, name, axis):
    sizes = "sim.block" if name.endswith("tid") else "sim.grid"

    def size(axis):
        return code(f"load i64, ptr getelementptr (i64, ptr @{sizes}, i64 {axis})")

    axis = "xyz".index(axis)
    if name.startswith("n"):
        return code(f"trunc i64 {size(axis)} to i32")
    index = code(f"load i64, ptr @sim.{'thread' if name == 'tid' else 'block_index'}")
    for inner in range(axis):
        index = code(f"udiv i64 {index}, {size(inner)}")
    return code(f"trunc i64 {code(f'urem i64 {index}, {size(axis)}')} to i32")


def _start_copy(code, arguments, size):
    to, source = (code(f"ptrtoint {kind} {name} to i64") for kind, name in arguments[:2])
    read = code(f"zext i32 {arguments[2][1]} to i64") if arguments[2:] else size
    code.do(f"call void @sim.start_copy(i64 {to}, i64 {source}, i64 {size}, i64 {read})")


def _await_copies(code, arguments):
    if not arguments:
        code.do("call void @sim.commit_copies()")
    spared = code(f"zext i32 {arguments[0][1]} to i64") if arguments else 0
    code.do(f"call void @sim.await_copies(i64 {spared})")


def _flushed(code, value):
    tiny = code(f"call i1 @llvm.is.fpclass.f32(float {value}, i32 144)")
    zero = code(f"call float @llvm.copysign.f32(float 0.0, float {value})")
    return code(f"select i1 {tiny}, float {zero}, float {value}")


#: How many low bits of each approximation's result the specification's error bound leaves open.
_UNCERTAIN_BITS = {"ex2": 1, "lg2": 1, "rsqrt": 1, "div": 1, "tanh": 12, "rcp": 0, "sqrt": 0}


def _arithmetic(code, arguments, name, rounding, flushes):
    values = [_flushed(code, value) if flushes else value for _, value in arguments]
    x = values[0]
    if name == "div":
        result = code(f"fdiv float {x}, {values[1]}")
    else:
        function = {"ex2": "exp2", "lg2": "log2", "rsqrt": "sqrt"}.get(name, name)
        result = x if name == "rcp" else code(f"call float @llvm.{function}.f32(float {x})")
        if name in ("rcp", "rsqrt"):
            result = code(f"fdiv float 1.0, {result}")
    if rounding != "rn":
        bits = code(f"bitcast float {result} to i32")
        bits = code(f"and i32 {bits}, {-(1 << _UNCERTAIN_BITS[name])}")
        result = code(f"bitcast i32 {bits} to float")
    return _flushed(code, result) if flushes else result


def _to_tf32(code, arguments, rounding):
    x = arguments[0][1]
    bits, bias = code(f"bitcast float {x} to i32"), {"rna": 4096, "rz": 0}.get(rounding)
    if rounding == "rn":
        odd = code(f"and i32 {code(f'lshr i32 {bits}, 13')}, 1")
        bias = code(f"add i32 {odd}, 4095")
    rounded = code(f"and i32 {code(f'add i32 {bits}, {bias}')}, -8192")
    return code(f"select i1 {code(f'fcmp uno float {x}, {x}')}, i32 {0x7FFFE000}, i32 {rounded}")


def _to_pair(code, arguments, element):
    """The first argument becomes the upper half."""
    kind, pair = {"f16": "half", "bf16": "bfloat"}[element], "poison"
    for lane, (_, value) in enumerate(reversed(arguments)):
        narrow = code(f"fptrunc float {value} to {kind}")
        pair = code(f"insertelement <2 x {kind}> {pair}, {kind} {narrow}, i32 {lane}")
    return pair


def _permute_bytes(code, arguments):
    (_, low), (_, high), (_, selectors) = arguments
    words = code(f"insertelement <2 x i32> poison, i32 {low}, i32 0")
    words = code(f"insertelement <2 x i32> {words}, i32 {high}, i32 1")
    source, result = code(f"bitcast <2 x i32> {words} to <8 x i8>"), "poison"
    for position in range(4):
        selector = code(f"lshr i32 {selectors}, {4 * position}")
        byte = code(f"extractelement <8 x i8> {source}, i32 {code(f'and i32 {selector}, 7')}")
        as_sign = code(f"trunc i32 {code(f'lshr i32 {selector}, 3')} to i1")
        byte = code(f"select i1 {as_sign}, i8 {code(f'ashr i8 {byte}, 7')}, i8 {byte}")
        result = code(f"insertelement <4 x i8> {result}, i8 {byte}, i32 {position}")
    return code(f"bitcast <4 x i8> {result} to i32")


def _calls(function):
    """An intrinsic that is a function of the `.ll` files."""
    return lambda code, arguments: code.do(
        f"call void @sim.{function}({', '.join(map(' '.join, arguments))})"
    )


#: Those at which a thread waits for others, by their names after `llvm.nvvm.`.
_COLLECTIVE = {
    r"barrier\.cta\.sync(?:\.aligned)?\.all": lambda code, _: code.do("call void @sim.barrier()"),
    r"bar\.warp\.sync": _calls("warp_barrier"),
    r"shfl\.sync\.(up|down|bfly|idx)\.[if]32(p)?": warps.shuffle,
    r"vote\.(all|any|uni|ballot)\.sync": warps.vote,
    r"redux\.sync\.(add|and|or|xor|u?min|u?max)": warps.reduce,
    r"ldmatrix\.sync\.aligned\.m8n8\.x([124])(\.trans)?\.b16(?:\.p[03])?": warps.load_matrices,
    r"mma\.m16n8k(4|8|16)\.row\.col\.(f32\.f32|bf16|tf32)": warps.multiply,
}
_SOLITARY = {
    r"read\.ptx\.sreg\.(n?tid|n?ctaid)\.([xyz])": _special_register,
    r"read\.ptx\.sreg\.laneid": lambda code, _: warps.lane_of(code),
    r"read\.ptx\.sreg\.warpsize": lambda code, _: "32",
    r"cp\.async\.c[ag]\.shared\.global\.(4|8|16)(?:\.s)?": _start_copy,
    r"cp\.async\.commit\.group": _calls("commit_copies"),
    r"cp\.async\.wait\.(?:group|all)": _await_copies,
    r"fence\.proxy\.async\.shared_cta": _calls("publish_writes"),
    r"wgmma\.commit_group\.sync\.aligned": _calls("commit_products"),
    r"griddepcontrol\.wait": _calls("await_predecessor"),
    r"griddepcontrol\.launch\.dependents|cp\.async\.bulk\.prefetch\.L2": lambda code, _: None,
    r"membar\.(?:cta|gl|sys)": lambda code, _: None,
    r"(ex2|lg2|rcp|rsqrt|sqrt|div|tanh)\.(approx|full|rn)(\.ftz)?(?:\.f|\.f32)?": _arithmetic,
    r"f2tf32\.(rna|rn|rz)": _to_tf32,
    r"ff2(f16|bf16)x2\.rn": _to_pair,
    r"prmt": _permute_bytes,
}


def synchronizes(name):
    return any(re.fullmatch(pattern, name) for pattern in _COLLECTIVE)


def provide(name, result_type, parameter_types):
    """Defines `sim.nvvm.<name>`, unless that has been done."""
    if f"sim.nvvm.{name}" in native():
        return
    for pattern, write in (_COLLECTIVE | _SOLITARY).items():
        if match := re.fullmatch(pattern, name):
            code = Code()
            arguments = [(kind, f"%a{number}") for number, kind in enumerate(parameter_types)]
            _return(code, result_type, write(code, arguments, *match.groups()))
            parameters = ", ".join(map(" ".join, arguments))
            native().define(f"define {result_type} @sim.nvvm.{name}({parameters}) {{\n{code}\n}}")
            return
    raise SimulatorError(f"the simulator does not know the intrinsic llvm.nvvm.{name}")


def _return(code, kind, result):
    if isinstance(result, list):
        fields, result = zip(split(kind.strip("{ }")), result, strict=True), "poison"
        for number, (field_type, field) in enumerate(fields):
            result = code(f"insertvalue {kind} {result}, {field_type} {field}, {number}")
    code.do(f"ret {kind} {result or ''}")
