"""The checks that go before a kernel's instructions."""

import math
import re

from tests.gpu.simulator.faults import SimulatorError
from tests.gpu.simulator.text import bytes_of, lanes_of, split, typed

_INSTRUCTION = re.compile(r"  (?:\S+ = )?(?:tail )?(\w+) ?(?:atomic |volatile |weak |exact )*(.*)")
_ORDERING = re.compile(r'( syncscope\("\w*"\))?( (monotonic|acquire|release|acq_rel|seq_cst))+')
_MEMORY_INTRINSIC = re.compile(r"@llvm\.(masked\.\w+|memcpy|memmove|memset|trap)[\w.]*\((.*)\)")


def add_checks(code, line, site):
    """Adds to `code` what must hold for the instruction `line` to be safe."""
    opcode, rest = _INSTRUCTION.match(line).groups()
    if opcode in ("load", "store", "atomicrmw", "cmpxchg"):
        _check_plain(code, opcode, split(_ORDERING.sub("", rest)), site)
    elif opcode in ("sdiv", "udiv", "srem", "urem"):
        _check_division(code, opcode, split(rest), site)
    elif opcode == "frem":
        raise SimulatorError("a GPU computes frem as x - trunc(x / y) * y, which is not exact")
    elif opcode == "unreachable":
        code.do(f"call void @sim.forbid(i1 true, i64 TRAP, i64 {site})")
    elif opcode == "call" and (call := _MEMORY_INTRINSIC.search(rest)):
        _check_intrinsic(code, call[1], split(call[2]), site)


def _check(code, pointer, size, alignment, effect, site, offset=0):
    kind, value = typed(pointer)
    space = re.sub(r"\D", "", kind) or 0
    address = code(f"ptrtoint {kind} {value} to i64")
    if offset:
        address = code(f"add i64 {address}, {offset}")
    arguments = ", ".join(f"i64 {x}" for x in (address, size, alignment, space, effect, site))
    code.do(f"call void @sim.check({arguments})")


def _check_plain(code, opcode, operands, site):
    if opcode in ("load", "store"):
        value, pointer = operands[:2]
    else:
        pointer, value = operands[:2]
        pointer = pointer[pointer.index("ptr") :]
    effect = {"load": "READ", "store": "WRITE"}.get(opcode, "ATOMIC")
    alignment = operands[-1].removeprefix("align ")
    _check(code, pointer, bytes_of(typed(value)[0]), alignment, effect, site)


def _stated_alignment(pointer):
    stated = re.search(r" align (\d+) ", pointer)
    return int(stated[1]) if stated else 1


def _check_intrinsic(code, name, operands, site):
    if name == "trap":
        code.do(f"call void @sim.forbid(i1 true, i64 TRAP, i64 {site})")
    elif name in ("masked.load", "masked.gather"):
        pointer, mask, value = operands
        _check_lanes(code, pointer, mask, value, "READ", site)
    elif name in ("masked.store", "masked.scatter"):
        value, pointer, mask = operands
        _check_lanes(code, pointer, mask, value, "WRITE", site)
    elif name.startswith("masked"):
        raise SimulatorError(f"the simulator does not know llvm.{name}")
    else:
        kind, size = typed(operands[2])
        size = size if kind == "i64" else code(f"zext {kind} {size} to i64")
        for pointer, effect in zip(operands, ("WRITE", "READ"), strict=False):
            if pointer.startswith("ptr"):
                _check(code, pointer, size, _stated_alignment(pointer), effect, site)


def _check_lanes(code, pointer, mask, value, effect, site):
    lanes, element = lanes_of(typed(value)[0])
    width, alignment = bytes_of(element), _stated_alignment(pointer)
    kind, pointers = typed(pointer)
    for lane in range(lanes):
        active = code(f"extractelement {' '.join(typed(mask))}, i32 {lane}")
        size = code(f"select i1 {active}, i64 {width}, i64 0")
        if kind.startswith("<"):
            own = code(f"extractelement {kind} {pointers}, i32 {lane}")
            _check(code, f"{lanes_of(kind)[1]} {own}", size, alignment, effect, site)
        else:
            offset = lane * width
            _check(code, pointer, size, math.gcd(alignment, offset), effect, site, offset)


def _check_division(code, opcode, operands, site):
    """The host would trap on these, and LLVM may assume that they never happen."""
    (kind, dividend), divisor = typed(operands[0]), operands[1]
    if re.fullmatch(r"[1-9]\d*|splat \(i\d+ [1-9]\d*\)", divisor):
        return
    lanes, element = lanes_of(kind)
    flags = f"<{lanes} x i1>" if lanes else "i1"

    def equals(value, number):
        return code(f"icmp eq {kind} {value}, {f'splat ({element} {number})' if lanes else number}")

    bad = equals(divisor, 0)
    if opcode.startswith("s"):
        least = equals(dividend, -(1 << int(element[1:]) - 1))
        overflows = code(f"and {flags} {least}, {equals(divisor, -1)}")
        bad = code(f"or {flags} {bad}, {overflows}")
    if lanes:
        bad = code(f"icmp ne i{lanes} {code(f'bitcast {flags} {bad} to i{lanes}')}, 0")
    code.do(f"call void @sim.forbid(i1 {bad}, i64 BAD_DIVISION, i64 {site})")
