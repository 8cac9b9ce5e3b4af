"""The instructions in which a warp's lanes exchange values, as the PTX specification defines them.

Each function writes the body of an intrinsic. It takes the code to add to, the arguments as pairs
of a type and a name, and the parts of the intrinsic's name. It returns the result or its fields.
"""

ALL_LANES = -1


def lane_of(code):
    return code(f"trunc i64 {code('call i64 @sim.lane()')} to i32")


def _slot(code, box, kind, index):
    return code(f"getelementptr {kind}, ptr @sim.{box}, i32 {index}")


def _post(code, kind, value, index):
    code.do(f"store {kind} {value}, ptr {_slot(code, 'outbox', kind, index)}")


def _collect(code, kind, index):
    return code(f"load {kind}, ptr {_slot(code, 'inbox', kind, index)}")


def _linear(code, constant, *terms):
    """`constant`, plus the product of each pair."""
    for value, factor in terms:
        constant = code(f"add i32 {constant}, {code(f'mul i32 {value}, {factor}')}")
    return constant


def shuffle(code, arguments, mode, with_predicate):
    (_, mask), (kind, value), (_, b), (_, c) = arguments
    lane = lane_of(code)
    _post(code, kind, value, lane)
    code.do(f"call void @sim.exchange(i32 {mask})")

    b = code(f"and i32 {b}, 31")
    segment = code(f"and i32 {code(f'lshr i32 {c}, 8')}, 31")
    within = code(f"xor i32 {segment}, 31")
    min_lane = code(f"and i32 {lane}, {segment}")
    max_lane = code(f"or i32 {min_lane}, {code(f'and i32 {c}, {within}')}")
    if mode == "idx":
        source = code(f"or i32 {min_lane}, {code(f'and i32 {b}, {within}')}")
    else:
        operation = {"up": "sub", "down": "add", "bfly": "xor"}[mode]
        source = code(f"{operation} i32 {lane}, {b}")
    in_range = code(f"icmp {'sge' if mode == 'up' else 'sle'} i32 {source}, {max_lane}")
    source = code(f"select i1 {in_range}, i32 {source}, i32 {lane}")

    present = code(f"trunc i32 {code(f'lshr i32 {mask}, {source}')} to i1")
    absent, site = code(f"xor i1 {present}, true"), code("load i64, ptr @sim.site")
    code.do(f"call void @sim.forbid(i1 {absent}, i64 ABSENT_LANE, i64 {site})")
    result = _collect(code, kind, source)
    return [result, in_range] if with_predicate else result


def _gather(code, mask, value, neutral):
    """The i32 of every lane, with `neutral` for those outside the mask."""
    _post(code, "i32", value, lane_of(code))
    code.do(f"call void @sim.exchange(i32 {mask})")
    values, members = _collect(code, "<32 x i32>", 0), code(f"bitcast i32 {mask} to <32 x i1>")
    return code(
        f"select <32 x i1> {members}, <32 x i32> {values}, <32 x i32> splat (i32 {neutral})"
    )


def vote(code, arguments, mode):
    (_, mask), (_, predicate) = arguments
    votes = _gather(code, mask, code(f"zext i1 {predicate} to i32"), 0)
    ballot = code(f"bitcast <32 x i1> {code(f'trunc <32 x i32> {votes} to <32 x i1>')} to i32")
    every, some = code(f"icmp eq i32 {ballot}, {mask}"), code(f"icmp ne i32 {ballot}, 0")
    uniform = code(f"icmp eq i1 {every}, {some}")
    return {"ballot": ballot, "all": every, "any": some, "uni": uniform}[mode]


def reduce(code, arguments, operation):
    (_, value), (_, mask) = arguments
    operation = {"min": "smin", "max": "smax"}.get(operation, operation)
    neutral = {"smin": 2**31 - 1, "smax": -(2**31), "umin": -1, "and": -1}.get(operation, 0)
    values = _gather(code, mask, value, neutral)
    return code(f"call i32 @llvm.vector.reduce.{operation}.v32i32(<32 x i32> {values})")


def group_and_member(code):
    """The specification's `groupID` and `threadID_in_group`."""
    lane = lane_of(code)
    return code(f"lshr i32 {lane}, 2"), code(f"and i32 {lane}, 3")


def load_matrices(code, arguments, count, transposed):
    """Lane 8m + r names row r of matrix m. A group of four lanes gets a row, or else a column."""
    [(kind, pointer)], count, lane = arguments, int(count), lane_of(code)
    size = code(f"select i1 {code(f'icmp ult i32 {lane}, {8 * count}')}, i64 16, i64 0")
    address, site = code(f"ptrtoint {kind} {pointer} to i64"), code("load i64, ptr @sim.site")
    code.do(f"call void @sim.check(i64 {address}, i64 {size}, i64 16, i64 3, i64 READ, i64 {site})")
    row, source = _slot(code, "outbox", "i128", lane), code(f"inttoptr i64 {address} to ptr")
    code.do(f"call void @llvm.memcpy.p0.p0.i64(ptr {row}, ptr {source}, i64 {size}, i1 false)")
    code.do(f"call void @sim.exchange(i32 {ALL_LANES})")

    group, member = group_and_member(code)
    group_step, element_step = (1, 8) if transposed else (8, 1)
    first = _linear(code, 0, (group, group_step), (member, 2 * element_step))
    registers = []
    for matrix in range(count):
        pair = "poison"
        for i in range(2):
            element = _collect(
                code, "i16", _linear(code, 64 * matrix, (first, 1), (i, element_step))
            )
            pair = code(f"insertelement <2 x i16> {pair}, i16 {element}, i32 {i}")
        registers.append(code(f"bitcast <2 x i16> {pair} to i32"))
    return registers if count > 1 else registers[0]


def rows_of_fragment(code, registers):
    """The rows g and g + 8 of a left operand of 16 x 16 halves, each as a vector of their bits."""
    group, member = group_and_member(code)
    for i, (_, register) in enumerate(registers):
        place = _linear(code, 64 * (i % 2) + 4 * (i // 2), (group, 8), (member, 1))
        _post(code, "i32", register, place)
    code.do(f"call void @sim.exchange(i32 {ALL_LANES})")
    return [_collect(code, "<16 x i16>", _linear(code, down, (group, 1))) for down in (0, 8)]


def _elements(code, registers, element):
    """The floats in a fragment's registers, from low to high."""
    for kind, register in registers:
        if element == "f32":
            yield register
        elif element == "tf32":  # The unit ignores the low bits.
            yield code(f"bitcast i32 {code(f'and i32 {register}, -8192')} to float")
        else:
            narrow = {"f16": "half", "bf16": "bfloat"}[element]
            pair = code(f"bitcast {kind} {register} to <2 x {narrow}>")
            for i in range(2):
                value = code(f"extractelement <2 x {narrow}> {pair}, i32 {i}")
                yield code(f"fpext {narrow} {value} to float")


def multiply(code, arguments, depth, types):
    """`mma.m16n8k<depth>.row.col` with float32 accumulators.

    Element i of a lane's fragment lies as follows, where g is its group and t its place there:

        16 bits  A[g + 8 * (i // 2 % 2), 2t + i % 2 + 8 * (i // 4)]
                 B[2t + i % 2 + 8 * (i // 2), g]
        tf32     A[g + 8 * (i % 2), t + 4 * (i // 2)]
                 B[t + 4i, g]
        C and D  [g + 8 * (i // 2), 2t + i % 2]
    """
    element, depth = {"f32.f32": "f16"}.get(types, types), int(depth)
    packed = 1 if element == "tf32" else 2
    a_registers = depth // (2 * packed)
    group, member = group_and_member(code)

    # The boxes hold the 16 rows of A, then the 8 columns of B.
    first = _linear(code, 0, (group, depth), (member, packed))
    for i, value in enumerate(_elements(code, arguments[:a_registers], element)):
        row, k = (i // 2 % 2, i % 2 + 8 * (i // 4)) if packed == 2 else (i % 2, 4 * (i // 2))
        _post(code, "float", value, _linear(code, 8 * row * depth + k, (first, 1)))
    for i, value in enumerate(_elements(code, arguments[a_registers:-4], element)):
        k = i % 2 + 8 * (i // 2) if packed == 2 else 4 * i
        _post(code, "float", value, _linear(code, 16 * depth + k, (first, 1)))
    code.do(f"call void @sim.exchange(i32 {ALL_LANES})")

    vector, results = f"<{depth} x float>", []
    for i, (_, addend) in enumerate(arguments[-4:]):
        row = _collect(code, vector, _linear(code, 8 * (i // 2), (group, 1)))
        column = _collect(code, vector, _linear(code, 16 + i % 2, (member, 2)))
        products = code(f"fmul {vector} {row}, {column}")
        total = f"@llvm.vector.reduce.fadd.v{depth}f32(float {addend}, {vector} {products})"
        results.append(code(f"call reassoc float {total}"))
    return results
