"""The inline PTX of `wgmma`, as calls of host functions that the PTX specification defines."""

import re

from tests.gpu.simulator import warps
from tests.gpu.simulator.faults import SimulatorError
from tests.gpu.simulator.native import native
from tests.gpu.simulator.text import Code, split, typed

_CALL = re.compile(r'  (\S+) = call (\{.*?\}) asm sideeffect "(.*?)", ".*?"\((.*)\)')
_FENCE, _WAIT = r"wgmma\.fence\.sync\.aligned;", r"wgmma\.wait_group\.sync\.aligned (\d);"
_PRODUCT = (
    r"wgmma\.mma_async\.sync\.aligned\.m64n(\d+)k16\.f32\.(b?f16)\.\2 "
    r"\{[^}]*\}, (?:\{[^}]*\}|\$\d+), \$\d+, 1, 1, 1, (?:([01]), )?([01]);"
)


def synchronizes(text):
    return "wgmma." in text


def rewrite(code, line):
    """Adds what the inline PTX in `line` does to `code`, and gives the line for its result."""
    call = _CALL.fullmatch(line)
    name, kind, text, operands = call.groups() if call else ("",) * 4
    operands = [typed(operand) for operand in split(operands)]
    count = kind.count(",") + 1
    results = operands[:count]
    if product := re.fullmatch(_PRODUCT, text):
        results = _multiply(code, results, operands[count:], *product.groups()[1:])
    elif wait := re.fullmatch(_WAIT, text):
        code.do(f"call void @sim.exchange(i32 {warps.ALL_LANES})")
        code.do(f"call void @sim.await_products(i64 {wait[1]})")
    elif not re.fullmatch(_FENCE, text):
        raise SimulatorError(f"the simulator does not know this inline PTX: {line.strip()}")
    struct = "poison"
    for number, field in enumerate(results):
        struct = code(f"insertvalue {kind} {struct}, {' '.join(field)}, {number}")
    return f"  {name} = freeze {kind} {struct}"


def _multiply(code, sums, operands, element, left_is_turned, right_is_turned):
    """Sum i of a lane lies in row `g + 8 * (i // 2 % 2)` and column `8 * (i // 4) + 2t + i % 2`."""
    (_, right), *left = operands
    code.do(f"call void @sim.begin_reading(i64 {right}, i1 {right_is_turned}, i64 {2 * len(sums)})")
    group, member = (code(f"zext i32 {x} to i64") for x in warps.group_and_member(code))
    if left_is_turned is None:
        rows = warps.rows_of_fragment(code, left)
    else:
        described = f"i64 {left[0][1]}, i1 {left_is_turned}"
        code.do(f"call void @sim.begin_reading({described}, i64 64)")
        in_group = code(f"and i64 {code('load i64, ptr @sim.thread')}, 96")
        row = code(f"add i64 {code(f'lshr i64 {in_group}, 1')}, {group}")
        lines = row, code(f"add i64 {row}, 8")
        rows = [code(f"call <16 x i16> @sim.operand_line({described}, i64 {i})") for i in lines]
    factors = ", ".join(f"<16 x i16> {row}" for row in rows)
    arguments = f"{factors}, i64 {right}, i1 {right_is_turned}"
    first, added = code(f"shl i64 {member}, 1"), {}
    for i in (i for i in range(len(sums)) if i % 4 < 2):
        column = code(f"add i64 {first}, {8 * (i // 4) + i % 2}")
        pair = code(f"call <2 x float> @{_dots(element)}({arguments}, i64 {column})")
        for half in range(2):
            product = code(f"extractelement <2 x float> {pair}, i32 {half}")
            added[i + 2 * half] = code(f"fadd float {sums[i + 2 * half][1]}, {product}")
    return [("float", added[i]) for i in range(len(sums))]


def _dots(element):
    """The function that multiplies two rows by one line of the right operand."""
    name, narrow = f"sim.dots.{element}", {"f16": "half", "bf16": "bfloat"}[element]
    if name in native():
        return name
    code, pair = Code(), "poison"

    def widened(bits):
        floats = code(f"bitcast <16 x i16> {bits} to <16 x {narrow}>")
        return code(f"fpext <16 x {narrow}> {floats} to <16 x float>")

    column = widened(code("call <16 x i16> @sim.operand_line(i64 %right, i1 %turned, i64 %line)"))
    for half, row in enumerate(("%upper", "%lower")):
        terms = code(f"fmul <16 x float> {widened(row)}, {column}")
        total = f"@llvm.vector.reduce.fadd.v16f32(float -0.0, <16 x float> {terms})"
        total = code(f"call reassoc float {total}")
        pair = code(f"insertelement <2 x float> {pair}, float {total}, i32 {half}")
    code.do(f"ret <2 x float> {pair}")
    parameters = "<16 x i16> %upper, <16 x i16> %lower, i64 %right, i1 %turned, i64 %line"
    native().define(f"define <2 x float> @{name}({parameters}) {{\n{code}\n}}")
    return name
