"""Hand-written modules are read, and wrong or damaged ones are refused at their line."""

import random

import pytest

from stagec.errors import InvalidTypeError, ParseError
from stagec.ir.mlir import from_mlir, to_bytecode, to_mlir, to_text
from tests.dialect.programs import control_flow, shared_bodies

T, N, M = "tensor<4xf32>", 'tensor<?xf32, ["n"]>', "memref<4xf32>"


def main(*lines, parameters=f"%x: {T}", header="", after=""):
    """A module whose entry has `lines`, from line 3 on."""
    body = "\n".join(lines)
    return (
        f"module attributes {{{header}}} {{\nfunc.func @main({parameters}) {{\n"
        f"{body}\nreturn }}\n{after} }}"
    )


def unary(name, attributes="", result=T):
    return main(f'%y = "stage.{name}"(%x) {{{attributes}}} : ({T}) -> {result}')


def taking(type, header=""):
    return main(parameters=f"%x: {type}", header=header)


def calling(attributes):
    callee = "func.func private @f() { return }"
    return main(f"func.call @f() {{{attributes}}} : () -> ()", after=callee)


def call_chain(length, order):
    chain = [
        f"func.func private @f{i + 1}() {{ call @f{i}() : () -> ()\nreturn }}"
        for i in range(length)
    ]
    calls = [f"func.call @f{i}() : () -> ()" for i in order]
    return main(*calls, after="\n".join(["func.func private @f0() { return }", *chain]))


def nested_branches(depth):
    predicate = '%p = "stage.predicate"(%x) : (tensor<i1>) -> i1'
    return main(predicate, "scf.if %p {" * depth + "}" * depth, parameters="%x: tensor<i1>")


REFUSED = {
    "syntax": (main("what is this"), "custom op 'what' is unknown", 3),
    "unknown stage op": (unary("frobnicate"), "unregistered operation", 3),
    "foreign op": (main(f"%y = arith.addf %x, %x : {T}"), "arith.addf is no op of a stage", 3),
    "wrong result": (unary("cast", "dtype = i8"), r"gives \(int8\[4\]\), not the declared", 3),
    "type rule": (unary("softmax", "axis = 1"), "not distinct axes", 3),
    "dtype rule": (unary("bitwise_invert"), "not defined for float32", 3),
    "missing attribute": (unary("softmax"), "axis", 3),
    "extra attribute": (unary("relu", "slope = 0.1"), "no attribute 'slope'", 3),
    "optional attribute": (
        main(f'%y = "stage.matmul"(%x, %x) {{accumulator = 1}} : ({T}, {T}) -> {T}'),
        "'accumulator'.*an element type is needed",
        3,
    ),
    "bool for int": (unary("softmax", "axis = false"), "'axis'.*i64 integer is needed", 3),
    "entry kind": (unary("permute", 'axes = ["0"]'), "'axes'.*i64 integer is needed", 3),
    "choice": (unary("gelu", 'approximate = "fast"'), "fast", 3),
    "code as a size": (unary("reshape", "shape = [\"len('abcd')\"]"), "is no size", 3),
    "division by zero": (unary("reshape", 'shape = ["4 // 0"]'), "divided by zero", 3),
    "retyped dtype": (unary("retype", result="tensor<4xi32>"), "may change only sizes", 3),
    "cast as a bundle": (
        main(f"%y = builtin.unrealized_conversion_cast %x : {T} to tensor<4xi32>"),
        "may only bundle",
        3,
    ),
    "constant's type": (
        main(f'%y = "stage.constant"() {{data = dense<1> : tensor<4xi32>}} : () -> {T}'),
        r"gives \(int32\[4\]\), not the declared",
        3,
    ),
    "unbound dim": (
        main('%y = "stage.dim"() {size = "n + 1"} : () -> tensor<i64>'),
        "no parameter of main mentions dim 'n'",
        3,
    ),
    "unnamed size": (taking("tensor<?xf32>"), "has no name", 2),
    "unnamed buffer size": (taking("memref<?xf32>"), "has no name", 2),
    "two shapes": (taking('tensor<?x3xf32, ["n", 4]>'), "two shapes", 2),
    "unranked": (taking("tensor<*xf32>"), "neither a ranked tensor nor a memref", 2),
    "element type": (taking("tensor<4xi7>"), "i7 is no element type", 2),
    "layout": (taking("memref<4xf32, strided<[2]>>"), "row-major", 2),
    "memory space": (taking("memref<4xf32, 1>"), "memory space", 2),
    "two bounds": (taking(N, "stage.dims = {n = [1], \"'n'\" = [2]}"), "two sets of bounds", 1),
    "empty bounds": (taking(N, "stage.dims = {n = [5, 2]}"), "min <= max", 1),
    "bounds of a sum": (taking(N, 'stage.dims = {"n + 1" = [1]}'), "only a named dim", 1),
    "three bounds": (taking(N, "stage.dims = {n = [1, 2, 3]}"), r"are \[min\] or", 1),
    "list of bounds": (taking(N, "stage.dims = [1]"), "'stage.dims'.*dictionary is needed", 1),
    "snapshot's name": (main(header="stage.snapshots = {w}"), "starts with '#snapshot.'", 1),
    "snapshot's type": (
        main(
            '%w = "stage.weight"() {weight_name = "#snapshot.0", is_placeholder = false}',
            f": () -> {T}",
            header='stage.snapshots = {"#snapshot.0" = dense<1> : tensor<4xi32>}',
        ),
        r"holds int32\[4\], not float32",
        3,
    ),
    "misspelled header": (main(header='stage.devise = "cpu"'), "no attribute 'stage.devise'", 1),
    "function's attribute": (
        main(after="func.func private @f() attributes {stage.role} { return }"),
        "func.func has no attribute 'stage.role'",
        5,
    ),
    "op outside a function": (main(after="module {}"), "holds only functions", 5),
    "newer version": (main(header="stage.version = 2, stage.new"), "format version 2", 1),
    "device": (main(header='stage.device = "tpu"'), "a device is spelled", 1),
    "signature": (main(header='stage.signature = "{"'), "not JSON", 1),
    "misspelled prefix": (calling('stage.prefx = "a."'), "no attribute 'stage.prefx'", 3),
    "role": (calling('stage.role = "loop"'), "a role is one of", 3),
    "short tie": (calling('stage.ties = [["a", "b"]]'), "placeholder, target", 3),
    "recursion": (main(f"func.call @main(%x) : ({T}) -> ()"), "main -> main", 3),
    "declaration": (main(after="func.func private @f()"), "one block, not 0", 5),
    "buffer twice": (
        main(
            f"func.call @f(%x, %x) : ({M}, {M}) -> ()",
            parameters=f"%x: {M}",
            after=f"func.func private @f(%a: {M}, %b: {M}) {{ return }}",
        ),
        "buffer is passed twice",
        3,
    ),
    "returned buffer": (
        f"func.func @main(%x: {M}) -> {M} {{ return %x : {M} }}",
        "returns a buffer",
        1,
    ),
    "no entry": ("module {}", "one public function, its entry, but has 0", 1),
    "two entries": (main(after="func.func @f() { return }"), "but has 2", 1),
    "deep branches": (nested_branches(100), "nest more than 64 deep", 4),
    "deep calls": (call_chain(2000, [2000]), "nest more than 64 deep", None),
    "deep calls, innermost first": (call_chain(100, range(100)), "nest more than 64 deep", None),
    "deep size": (unary("reshape", f'shape = ["{"-" * 2000}4"]'), "too deeply|no size", None),
    "deep attribute": (main(header="a.b = " + "[" * 10**6), "damaged", None),
    "vast constant": (
        main(
            '%y = "stage.constant"() {data = dense<1> : tensor<1000000x1000000xi8>}',
            ": () -> tensor<1000000x1000000xi8>",
        ),
        "too much memory",
        None,
    ),
    "empty": ("", "one public function", None),
}


@pytest.mark.parametrize("case", REFUSED)
def test_a_wrong_module_is_refused(case):
    text, message, line = REFUSED[case]
    with pytest.raises(ParseError, match=message) as refusal:
        from_mlir(text, file_name="wrong.mlir")
    assert type(refusal.value) is ParseError
    if line is not None:
        assert refusal.value.location == ("wrong.mlir", line)


def test_an_error_names_the_line_of_the_text_though_the_op_has_a_location():
    text = to_text(to_mlir(shared_bodies())).replace("stage.relu", "stage.bitwise_invert")
    with pytest.raises(ParseError, match="not defined for float32") as refusal:
        from_mlir(text)
    assert "bitwise_invert" in text.splitlines()[refusal.value.location.line - 1]


def test_an_error_with_no_line_names_the_caller():
    with pytest.raises(ParseError) as refusal:
        from_mlir(b"ML\xefR")
    assert refusal.value.location.file == __file__


def test_only_mlir_is_taken():
    with pytest.raises(InvalidTypeError, match="not int"):
        from_mlir(3)


def test_a_module_that_edits_left_invalid_is_refused():
    module = to_mlir(shared_bodies())
    module.body.operations[1].erase()
    with pytest.raises(ParseError, match="does not reference a valid function"):
        from_mlir(module)


def test_regions_may_use_outer_values_without_captures():
    module = from_mlir(
        f"""func.func @main(%x: {N}, %flag: tensor<i1>) -> {N} {{
          %y = scf.while (%carried = %x) : ({N}) -> {N} {{
            %p = "stage.predicate"(%flag) : (tensor<i1>) -> i1
            scf.condition(%p) %carried : {N}
          }} do {{
          ^bb0(%carried: {N}):
            %p = "stage.predicate"(%flag) : (tensor<i1>) -> i1
            %next = scf.if %p -> {N} {{
              scf.yield %carried : {N}
            }} else {{
              scf.yield %x : {N}
            }}
            scf.yield %next : {N}
          }}
          return %y : {N}
        }}""",
        file_name="loop.mlir",
    )
    x, flag = module.entry.parameters
    (loop,) = module.entry.nodes
    assert (loop.inputs, loop.location) == ((x, flag, x), ("loop.mlir", 2))
    carried, inner_flag, inner_x = loop.op.step.parameters
    (branch,) = loop.op.step.nodes
    assert branch.inputs == (inner_flag, carried, inner_x)
    assert [g.parameters.index(g.results[0]) for g in branch.op.graphs] == [0, 1]


def mutate(data, generator):
    start = generator.randrange(len(data))
    other = generator.randrange(len(data))
    length = generator.choice([1, 1, 1, 2, 8])
    filling = generator.choice([b"", generator.randbytes(length), data[other : other + length]])
    return data[:start] + filling + data[start + length :]


@pytest.mark.parametrize("write", [lambda module: to_text(module).encode(), to_bytecode])
@pytest.mark.sweep
def test_damaged_input_never_ends_the_process(write):
    generator, data, refused = random.Random(0), write(to_mlir(control_flow())), 0
    for _ in range(60):
        try:
            to_mlir(from_mlir(mutate(data, generator)))
        except ParseError:
            refused += 1
    assert refused > 30


def test_attributes_of_other_dialects_are_ignored():
    for text in (unary("relu", "my.note = 1"), calling("my.note = 1"), main(header="my.note = 1")):
        assert "my.note" not in to_text(to_mlir(from_mlir(text)))


def test_text_as_windows_saves_it():
    text = unary("relu").replace("\n", "\r\n")
    (node,) = from_mlir(text.encode("utf-8-sig")).entry.nodes
    assert (node.op.name, node.location.line) == ("relu", 3)
