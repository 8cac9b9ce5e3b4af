"""Turns the kernels of an NVPTX module into host functions, and launches them."""

import ctypes
import math
import re
import threading
import time
from dataclasses import dataclass
from functools import cache, cached_property

from stagec.support.llvm import llvm
from tests.gpu.simulator import intrinsics, warp_groups
from tests.gpu.simulator.checks import add_checks
from tests.gpu.simulator.faults import Fault, SimulatorError
from tests.gpu.simulator.memory import OWNER_ANY, address_space
from tests.gpu.simulator.native import native, size_of
from tests.gpu.simulator.text import Code, bytes_of, lanes_of, typed

_SYMBOL = re.compile(r'@(?:[-\w.$]+|"[^"]*")')
_NOTES = re.compile(r"(, ![\w.]+ !\d+| #\d+)+$", re.MULTILINE)
_NVVM_CALL = re.compile(r"@llvm\.nvvm\.([\w.]+)")
_TO_BFLOAT = re.compile(r"  (\S+) = fptrunc (.*) to (bfloat|<\d+ x bfloat>)")
#: A kernel is compiled quickly at first, and well once it has run this long for each of its lines.
_SECONDS_PER_LINE = 1e-4

_running = threading.RLock()


@dataclass(frozen=True)
class Variable:
    symbol: str
    definition: str
    size: int
    alignment: int

    @property
    def is_shared(self):
        return "addrspace(3)" in self.definition


class Module:
    """The kernels of one text of LLVM IR. Each is compiled when it is first launched."""

    def __init__(self, llvm_ir):
        self._functions, self._intrinsics, self._variables, self._kernels = {}, {}, {}, {}
        with llvm.create_context() as context, llvm.parse_assembly(llvm_ir, context) as module:
            text = str(module)
            for variable in module.global_variables:
                self._read_variable(variable)
            for function in module.functions:
                self._read_function(function)
        for head, body in re.findall(r"^(define .*) \{\n((?:.*\n)*?)\}", text, re.MULTILINE):
            self._functions[_SYMBOL.search(head)[0]] = (head, _NOTES.sub("", body))

    def _read_variable(self, variable):
        definition = str(variable).strip()
        alignment = re.search(r", align (\d+)", definition)
        element = re.search(r"x (\w+)\]", definition)
        alignment = int(alignment[1]) if alignment else bytes_of(element[1]) if element else 8
        symbol, size = _SYMBOL.match(definition)[0], size_of(variable.global_value_type)
        self._variables[symbol] = Variable(symbol, definition, size, alignment)

    def _read_function(self, function):
        parameters = tuple(str(argument.type) for argument in function.arguments)
        if function.name.startswith("llvm.nvvm."):
            result = str(function.global_value_type).partition(" (")[0]
            self._intrinsics[function.name.removeprefix("llvm.nvvm.")] = (result, parameters)
        elif not function.is_declaration:
            self._kernels[function.name] = (parameters, b" ".join(function.attributes).decode())
        elif not function.name.startswith("llvm."):
            raise SimulatorError(f"a GPU has no library that provides {function.name}")

    def kernel(self, name):
        """The kernel, or None. Equal kernels of different modules are one object."""
        head, body = self._functions.get(f"@{name}", ("", ""))
        if "ptx_kernel" not in head:
            return None
        parameters, attributes = self._kernels[name]
        functions, symbols = [(head.replace(f"@{name}(", "@kernel("), body)], {}
        for _, body in functions:
            for symbol in _SYMBOL.findall(body):
                if symbol in self._functions and symbol not in symbols:
                    functions.append(self._functions[symbol])
                symbols[symbol] = None
        text = "\n".join(f"{_host_head(head)} {{\n{body}}}" for head, body in functions)
        for intrinsic in set(_NVVM_CALL.findall(text)):
            intrinsics.provide(intrinsic, *self._intrinsics[intrinsic])
        variables = tuple(self._variables[s] for s in symbols if s in self._variables)
        return _kernel(text, parameters, variables, attributes)


def _host_head(head):
    head = re.sub(r"\b(ptx_kernel|ptx_device|internal|private|dso_local) ", "", head)
    return re.sub(r"\)[^)]*$", ")", head).replace("define ", "define internal ")


def _round_by_calls(code, name, operand, result):
    """LLVM's x86 back end aborts on some uses of a bfloat that comes straight from `fptrunc`."""
    kind, value = typed(operand)
    lanes, element = lanes_of(kind)
    words, bits = f"<{lanes or 1} x i16>", "poison"
    for lane in range(lanes or 1):
        wide = code(f"extractelement {kind} {value}, i32 {lane}") if lanes else value
        narrow = code(f"call i16 @sim.{element}_to_bfloat({element} {wide})")
        bits = code(f"insertelement {words} {bits}, i16 {narrow}, i32 {lane}")
    return f"  {name} = bitcast {words} {bits} to {result}"


class Kernel:
    def __init__(self, text, parameters, variables, attributes):
        self._lines = text.splitlines()
        self._variables = variables
        self._synchronizes = any(map(intrinsics.synchronizes, set(_NVVM_CALL.findall(text))))
        self._synchronizes |= warp_groups.synchronizes(text)
        self.overlaps = "griddepcontrol" in text
        self._seconds, self._optimized, self._entry = 0.0, False, None
        self.parameter_types = parameters
        self.static_shared_bytes = sum(v.size for v in variables if v.is_shared)
        bounds = dict(re.findall(r'"nvvm\.(maxntid|reqntid)"="([\d,]+)"', attributes))
        bounds = {name: [*map(int, sizes.split(",")), 1, 1][:3] for name, sizes in bounds.items()}
        self.max_threads = min(1024, math.prod(bounds.get("maxntid", [1024])))
        self.required_block = tuple(bounds["reqntid"]) if "reqntid" in bounds else None

    @cached_property
    def parameter_offsets(self):
        """Where each parameter lies, and then where the last one ends."""
        offsets, end = [], 0
        for size in map(bytes_of, self.parameter_types):
            offsets.append(end + -end % size)
            end = offsets[-1] + size
        return [*offsets, end]

    def pack(self, arguments):
        """The parameters, each from the low bytes of its 64-bit word."""
        packed = b""
        layout = zip(arguments, self.parameter_types, self.parameter_offsets, strict=False)
        for word, kind, offset in layout:
            packed = packed.ljust(offset) + (word % 2**64).to_bytes(8, "little")[: bytes_of(kind)]
        return packed

    @cached_property
    def _addresses(self):
        """Arrays of no size are the dynamic shared memory, which is the first shared array."""
        space, addresses, count = address_space(), {}, 0
        for variable in self._variables:
            if not variable.is_shared:
                addresses[variable] = space.allocate(variable.size, OWNER_ANY)
            elif variable.size:
                count += 1
                addresses[variable] = space.shared_address(count, variable.alignment)
            else:
                addresses[variable] = space.shared_address(0, self._dynamic_alignment)
        return addresses

    @cached_property
    def _dynamic_alignment(self):
        return max([1, *(v.alignment for v in self._variables if v.is_shared and not v.size)])

    def _host_text(self):
        code = Code()
        for site, line in enumerate(self._lines):
            if re.search(r"\bcall\b.* asm ", line):
                code.do(f"store i64 {site}, ptr @sim.site")
                line = warp_groups.rewrite(code, line)
            if re.match(r"  [%a-z]", line):
                add_checks(code, line, site)
            if "@llvm.nvvm." in line:
                code.do(f"store i64 {site}, ptr @sim.site")
            if narrowing := _TO_BFLOAT.fullmatch(line):
                line = _round_by_calls(code, *narrowing.groups())
            code.lines.append(line.replace("@llvm.nvvm.", "@sim.nvvm."))

        code.lines.append("define void @entry(ptr %parameters) {")
        arguments = []
        for kind, offset in zip(self.parameter_types, self.parameter_offsets, strict=False):
            place = code(f"getelementptr i8, ptr %parameters, i64 {offset}")
            arguments.append(f"{kind} {code(f'load {kind}, ptr {place}')}")
        code.lines += [f"  call void @kernel({', '.join(arguments)})", "  ret void", "}"]
        return self._with_variables(str(code))

    def _with_variables(self, text):
        """Moves the variables to where accesses can be checked."""
        pointers = {}
        for variable, address in self._addresses.items():
            space = re.search(r" addrspace\(\d+\)|$", variable.definition)[0]
            pointers[variable.symbol] = f"inttoptr (i64 {address} to ptr{space})"
            if not variable.is_shared:
                value = re.search(r"\b(constant|global) .*", variable.definition.partition("=")[2])
                copy = native().link(f"@value = {value[0]}", ["value"], optimize=False)
                ctypes.memmove(address, copy["value"], variable.size)
        return _SYMBOL.sub(lambda symbol: pointers.get(symbol[0], symbol[0]), text)

    def _compiled(self):
        hot = self._seconds > _SECONDS_PER_LINE * len(self._lines) + 0.02
        if self._entry is None or hot != self._optimized:
            self._entry = native().link(self._host_text(), ["entry"], optimize=hot)["entry"]
            self._optimized = hot
        return self._entry

    def run(self, name, device, grid, block, shared_bytes, parameters, backwards):
        """Runs the whole grid. `parameters` come from `pack`."""
        space, parameters = address_space(), ctypes.create_string_buffer(parameters)
        with _running:
            shared = [(space.shared_address(0, self._dynamic_alignment), shared_bytes)]
            shared += [(at, v.size) for v, at in self._addresses.items() if v.is_shared and v.size]
            space.map_shared(shared)
            native().set(
                entry=self._compiled(),
                parameters=ctypes.addressof(parameters),
                device=device,
                grid=tuple(grid),
                block=tuple(block),
                blocks=math.prod(grid),
                threads=math.prod(block),
                shared_arrays=len(shared),
                synchronizes=self._synchronizes,
                overlaps=self.overlaps,
                backwards=backwards,
            )
            start = time.thread_time()
            native().launch()
            self._seconds += time.thread_time() - start
            if native().words("fault")[0]:
                raise SimulatorError(f"{name}, grid {grid}, block {block}: {self._fault()}")

    def _fault(self):
        code, site, first, second = native().words("fault", 4)
        fault = list(Fault)[code - 1]
        what = fault.value.format(place=address_space().describe(first), second=second)
        [block], [thread] = native().words("block_index"), native().words("thread")
        return f"in thread {thread} of block {block}, {what}\n{self._lines[site]}"


_kernel = cache(Kernel)
