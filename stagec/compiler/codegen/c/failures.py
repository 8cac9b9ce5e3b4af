"""Puts into words why a program's entry has ended a run."""

from __future__ import annotations

from functools import partial

from stagec.compiler.codegen.builder.pointers import Ptr
from stagec.compiler.codegen.builder.values import Val
from stagec.compiler.codegen.c.arguments import DTYPES_BY_CODE, CTensor, input_name
from stagec.compiler.codegen.c.builder import CBuilder, literal
from stagec.compiler.codegen.c.header import describe_dim
from stagec.compiler.codegen.cpu.generators import load_dims
from stagec.ir import dims
from stagec.ir.dims import Size
from stagec.ir.dtypes import DType
from stagec.ir.locations import shareable
from stagec.runtime.calling.parameters import Parameters
from stagec.runtime.cpu.interface import DTYPE_CODES, Context, Failure
from stagec.runtime.function import UnboundFunction
from stagec.runtime.program import ArithmeticCheck, Fallible, IndexCheck, ReadCheck, SizeCheck

#: The text of each failure that needs at most the word `BAD_INDEX`.
_TEXTS = {
    Failure.OVERFLOW: "a size of the run is too large: it overflows 64 bits",
    Failure.ZERO_DIVISOR: "a size of the run is divided by zero",
    Failure.NO_MEMORY: "there is no memory for a value of the run: it takes %ld bytes",
}


def explain(program: UnboundFunction, b: CBuilder, context: Ptr, inputs: Ptr) -> None:
    """Sets the thread's message for the failure that `context` holds."""
    failure, value = context[Context.FAILED_CHECK], context[Context.BAD_INDEX]
    for kind, text in _TEXTS.items():
        with b.when(failure.eq(kind)):
            b.report(text, value)
    with b.when(failure.eq(Failure.BAD_ARGUMENT)):
        _explain_input(program.parameters, b, CTensor.at(inputs, value), value)
    # Like checks share their code, as a deep model may repeat one for each layer.
    checks, names = program.executable.linkage.checks, program.executable.program.all_dims
    distinct = {check: number for number, check in enumerate(dict.fromkeys(checks))}
    b.go_on_if(failure > 0)
    found = b.words([distinct[check] for check in checks])[failure - 1]
    for check, number in distinct.items():
        with b.when(found.eq(number)):
            b.invoke(f"explain_check{number}", partial(_explain_check, check, names), context)


def _explain_input(parameters: Parameters, b: CBuilder, given: CTensor, position: Val) -> None:
    types, dtype, rank = parameters.types, given.dtype, given.rank
    wanted = b.texts([str(type) for type in types], position)
    b.report("%s must be %s, but ", input_name(parameters, b, position), wanted)
    with b.attempt():
        is_known = (dtype >= 0) & (dtype < len(DTYPES_BY_CODE))
        with b.when(~is_known):
            b.report_more("its dtype is %ld, which is none of the header's", dtype)
        b.go_on_if(is_known)
        has_dtype = dtype.eq(b.words([DTYPE_CODES[type.dtype] for type in types])[position])
        with b.when(~has_dtype):
            b.report_more("its dtype is %s", b.texts(list(map(str, DTYPES_BY_CODE)), dtype))
        b.go_on_if(has_dtype)
        has_rank = rank.eq(b.words([type.rank for type in types])[position])
        with b.when(~has_rank):
            b.report_more("its rank is %ld", rank)
        b.go_on_if(has_rank)
        b.report_more("its shape is [")
        with b.loop(0, rank) as axis:
            b.report_more("%s%ld", b.texts(["", ", "], axis.minimum(1)), given.shape[axis])
        rules = [_rules_for(parameters, i) for i in range(len(types))]
        b.report_more("]%s", b.texts(rules, position))


def _rules_for(parameters: Parameters, position: int) -> str:
    """What the dims of an input may be, and which other axis gives each its value."""
    shape, rules = parameters.types[position].shape, ""
    for name, dim in dims.symbols(*shape).items():
        rules += f"; {describe_dim(dim)}"
        if (source := parameters.solution(name)).position != position:
            path = parameters.paths[source.position]
            rules += f", as axis {source.axis} of input {source.position} ({path}) sets it"
    return rules


def _explain_check(check: Fallible, names: tuple[str, ...], b: CBuilder, context: Ptr) -> None:
    sizes = (context + Context.SIZES).load_pointer(DType.int64)
    size, value = (
        load_dims(b, sizes, names, context + Context.THREADS).value,
        context[Context.BAD_INDEX],
    )

    def report_dims(opening: str, *named: Size) -> None:
        for position, (name, dim) in enumerate(dims.symbols(*named).items()):
            before = ", " if position else opening
            b.report_more(literal(f"{before}{name}") + " = %ld", size(dims.from_atom(dim)))

    match check:
        case IndexCheck(extent, span, is_length, is_signed):
            index = "%ld" if is_signed else "%lu"
            if is_length and span == 0:
                b.report(f"kv_length {index} is out of range for %ld keys", value, size(extent))
            else:
                b.branch(
                    size(span).eq(1),
                    lambda: b.report(f"index {index} is", value),
                    lambda: b.report(f"%ld elements from index {index} are", size(span), value),
                )
                b.report_more(" out of range for an axis of size %ld", size(extent))
        case SizeCheck(relation):
            b.report(literal(relation.reason))
            needed = f": {relation.left} {relation.relation} {relation.right} is needed, but "
            report_dims(needed, relation.left, relation.right)
        case ArithmeticCheck(computed, subject):
            faults = ["is too large: it overflows 64 bits", "is divided by zero"]
            fault = b.texts(faults, b.index(value.eq(Failure.ZERO_DIVISOR)))
            lack = f"there is no memory for {literal(subject)}: it takes %ld bytes"
            b.branch(
                value > 0,
                lambda: b.report(lack, value),
                lambda: b.report(f"{literal(subject)} %s", fault),
            )
            report_dims(", with ", computed)
        case ReadCheck(dim, reason):
            low, high = dims.bounds(dim)
            excess = b.texts([f"more than {high}", f"less than {low}"], b.index(value < low))
            b.report(f"{literal(reason)} (%ld is %s)", value, excess)
    if location := shareable(check.location):
        b.report_more(literal(f"\n  at {location}"))
