"""Compiles LLVM IR for the host, and links it to the simulator's own native code."""

import ctypes
import itertools
import re
from functools import cache
from pathlib import Path

from stagec.support.llvm import llvm
from tests.gpu.simulator import memory
from tests.gpu.simulator.faults import FAULT_CODES

#: The names that stand for numbers in the simulator's IR.
CONSTANTS = {
    **FAULT_CODES,
    "READ": 0,
    "WRITE": 1,
    "ATOMIC": 2,
    "GRANULE_BITS": memory.GRANULE_BITS,
    "GRANULES": memory.GRANULES,
    "OWNER_BLOCK": memory.OWNER_BLOCK,
    "OWNER_ANY": memory.OWNER_ANY,
    "POISON": memory.POISON,
}
_CONSTANT = re.compile(rf"(?<= )({'|'.join(CONSTANTS)})\b")
_SOURCES = ("threads.ll", "accesses.ll", "copies.ll", "products.ll", "rounding.ll")
_FUNCTION = re.compile(r"^define (?!internal)(.*?@([\w.]+)\(.*\))", re.MULTILINE)
_VARIABLE = re.compile(r"^@([\w.]+) = global", re.MULTILINE)

# Not a power of two, or the tops of all stacks would compete for the same cache lines.
_STACK_BYTES = (2 << 20) + 4096 + 320


@cache
def _machine(optimize):
    # Without optimization, LLVM 22 encodes some loads of the upper 16 vector registers wrongly.
    features = llvm.get_host_cpu_features().flatten() + ("" if optimize else ",-avx512f")
    return llvm.Target.from_default_triple().create_target_machine(
        llvm.get_host_cpu_name(),
        features,
        opt=2 if optimize else 0,
        reloc="pic",
        codemodel="small",
    )


def size_of(llvm_type):
    return _machine(False).target_data.get_abi_size(llvm_type)


def _object_code(text, optimize, inline):
    machine = _machine(optimize)
    text = _CONSTANT.sub(lambda name: str(CONSTANTS[name[0]]), text)
    with llvm.create_context() as context, llvm.parse_assembly(text, context) as module:
        module.triple, module.data_layout = machine.triple, str(machine.target_data)
        module.verify()
        if inline:
            passes = llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options(2))
            passes.getModulePassManager().run(module, passes)
        return machine.emit_object(module)


class Native:
    """The code of the `.ll` files, and all that has been linked to it since."""

    def __init__(self):
        self._jit = llvm.create_lljit_compiler(use_jit_link=True)
        self._numbers = itertools.count()
        self._libraries = []
        #: The address and the declaration of each symbol that other modules can use.
        self._symbols = {}
        self.define("\n".join(Path(__file__).with_name(name).read_text() for name in _SOURCES))
        self.launch = ctypes.CFUNCTYPE(None)(self._symbols["sim.launch"][0])
        self._connect(memory.address_space())

    def _connect(self, space):
        self._stamps = [memory.reserve(4 * memory.SHARED_GRANULES * memory.GRANULE) for _ in "wr"]
        self.set(
            base=space.base,
            granules=space.table.ctypes.data,
            stacks=space.allocate(1025 * _STACK_BYTES, memory.OWNER_ANY, poisoned=False),
            stack_bytes=_STACK_BYTES,
            writes=memory.address_of(self._stamps[0]),
            reads=memory.address_of(self._stamps[1]),
        )

    def __contains__(self, symbol):
        return symbol in self._symbols

    def define(self, text):
        """Adds the functions and variables of `text` to those that later modules can use."""
        declarations = {name: f"declare {head}" for head, name in _FUNCTION.findall(text)}
        declarations |= {name: f"@{name} = external global i8" for name in _VARIABLE.findall(text)}
        addresses = self.link(text, declarations, optimize=True, inline=True)
        self._symbols |= {name: (addresses[name], line) for name, line in declarations.items()}

    def link(self, text, exports, optimize, inline=False):
        """The addresses of `exports`. The text need not declare what it uses."""
        used = self._symbols.keys() & set(re.findall(r"@(sim\.[\w.]+)", text))
        text = "\n".join([text, *(self._symbols[name][1] for name in used)])
        builder = llvm.JITLibraryBuilder().add_object_img(_object_code(text, optimize, inline))
        for name, (address, _) in self._symbols.items():
            if name in used or name.startswith("__"):
                builder.import_symbol(name, address)
        for name in exports:
            builder.export_symbol(name)
        library = builder.add_current_process().link(self._jit, f"sim{next(self._numbers)}")
        self._libraries.append(library)
        return {name: library[name] for name in exports}

    def words(self, name, count=1):
        """The variable `sim.<name>`, as an array of int64."""
        return (ctypes.c_int64 * count).from_address(self._symbols[f"sim.{name}"][0])

    def set(self, **values):
        for name, value in values.items():
            words = value if isinstance(value, tuple) else (value,)
            self.words(name, len(words))[:] = words


native = cache(Native)
