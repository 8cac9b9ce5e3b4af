"""What a session asks the machine: whether it has the code's instructions, and how many cores."""

from __future__ import annotations

from typing import NamedTuple

from stagec.compiler.codegen.builder.pointers import Ptr
from stagec.compiler.codegen.builder.values import Val
from stagec.compiler.codegen.c.builder import CBuilder, is_set, literal
from stagec.ir.dtypes import DType
from stagec.runtime.target import CpuTarget, enabled_features
from stagec.support.amx import AMX_REQUEST
from stagec.support.hwcaps import DOT_FEATURES


class _Register(NamedTuple):
    """Where `cpuid` answers: its leaf and subleaf, and which of EAX, EBX, ECX and EDX."""

    leaf: int
    subleaf: int
    number: int


#: The features whose instructions LLVM may choose, by their bits. The others, such as those for
#: ciphers and for the system's own use, are in no generated code.
_X86_FEATURES = {
    _Register(1, 0, 2): {
        "sse3": 0,
        "pclmul": 1,
        "ssse3": 9,
        "fma": 12,
        "cx16": 13,
        "sse4.1": 19,
        "sse4.2": 20,
        "movbe": 22,
        "popcnt": 23,
        "avx": 28,
        "f16c": 29,
    },
    _Register(7, 0, 1): {
        "bmi": 3,
        "avx2": 5,
        "bmi2": 8,
        "avx512f": 16,
        "avx512dq": 17,
        "adx": 19,
        "avx512ifma": 21,
        "avx512cd": 28,
        "avx512bw": 30,
        "avx512vl": 31,
    },
    _Register(7, 0, 2): {
        "avx512vbmi": 1,
        "avx512vbmi2": 6,
        "gfni": 8,
        "vpclmulqdq": 10,
        "avx512vnni": 11,
        "avx512bitalg": 12,
        "avx512vpopcntdq": 14,
    },
    _Register(7, 0, 3): {"amx-bf16": 22, "avx512fp16": 23, "amx-tile": 24, "amx-int8": 25},
    _Register(7, 1, 0): {"avxvnni": 4, "avx512bf16": 5, "avxifma": 23},
    _Register(7, 1, 3): {
        "avxvnniint8": 4,
        "avxneconvert": 5,
        "avxvnniint16": 10,
        "avx10.1": 19,
        "egpr": 21,
    },
    _Register(0x80000001, 0, 2): {
        "sahf": 0,
        "lzcnt": 5,
        "sse4a": 6,
        "xop": 11,
        "fma4": 16,
        "tbm": 21,
    },
}
#: The registers that the system must save for a feature, as bits of what `xgetbv` gives.
_SAVED_REGISTERS = {"avx": 0x6, "avx512f": 0xE6, "amx-tile": 0x60000, "egpr": 0x80000}
_OSXSAVE = _Register(1, 0, 2), 27
#: The same for AArch64: the word that `getauxval` gives, and the bit in it.
_ARM_FEATURES = {
    "lse": (16, 8),
    "fullfp16": (16, 9),
    "sve": (16, 22),
    "sve2": (26, 1),
    **DOT_FEATURES,
}
_MOST_THREADS, _MOST_CPUS = 1024, 8192


def check_instructions(target: CpuTarget, b: CBuilder) -> int:
    """Gives 1 if this CPU can run code for `target`."""
    needed = enabled_features(target.features)
    found = (
        _x86_features(b, needed) if target.triple.startswith("x86") else _arm_features(b, needed)
    )
    missing = b.stack(DType.uint8, sum(len(name) + 2 for name in found) + 1)
    missing.store(0)
    for name, is_there in found.items():
        with b.when(~is_there):
            b.call_c("strcat", missing, f", {name}")
    b.require(
        missing.load().eq(0),
        f"the model cannot run on this CPU: it was compiled for {literal(target.cpu)}, and needs "
        "%s; export it with a target that this CPU meets",
        missing + len(", "),
    )
    if "amx-tile" in needed:
        is_granted = b.call_c("syscall", *AMX_REQUEST).eq(0)
        b.require(is_granted, "the model needs AMX, which the system does not grant: %m")
    return 1


def _x86_features(b: CBuilder, needed: set[str]) -> dict[str, Val]:
    def has(register: _Register, bit: int) -> Val:
        return (b.invoke("ask_cpu", _ask_cpu, *register) & (1 << bit)).ne(0)

    (saved,) = b.choose(
        has(*_OSXSAVE),
        lambda: [b.call_c("stagec_saved_registers", result=DType.int64)],
        lambda: [b.index(0)],
    )
    found = {}
    for register, bits in _X86_FEATURES.items():
        for name in filter(needed.__contains__, bits):
            kinds = _SAVED_REGISTERS.get(name, 0)
            found[name] = has(register, bits[name]) & (saved & kinds).eq(kinds)
    return found


def _ask_cpu(b: CBuilder, leaf: Val, subleaf: Val, number: Val) -> Val:
    """One register of `cpuid`, or 0 for a leaf that this CPU does not have."""
    registers = b.stack(DType.uint32, 4)
    b.call_c("stagec_cpuid", leaf & 0x80000000, 0, registers)
    b.go_on_if(leaf <= b.index(registers[0]))
    b.call_c("stagec_cpuid", leaf, subleaf, registers)
    return registers[number]


def _arm_features(b: CBuilder, needed: set[str]) -> dict[str, Val]:
    return {
        name: (b.call_c("getauxval", number, result=DType.int64) & (1 << bit)).ne(0)
        for name, (number, bit) in _ARM_FEATURES.items()
        if name in needed
    }


def count_cores(b: CBuilder) -> Val:
    """The cores that this thread may run on, or its container's CPU quota if that is smaller."""
    mask = b.stack(DType.uint8, _MOST_CPUS // 8)
    mask.clear(b.index(_MOST_CPUS // 8))
    b.call_c("sched_getaffinity", 0, _MOST_CPUS // 8, mask)
    cores = b.call_c("__sched_cpucount", _MOST_CPUS // 8, mask)
    quota = b.invoke("cpu_quota", _cpu_quota)
    return (quota > 0).select(cores.minimum(quota), cores).maximum(1).minimum(_MOST_THREADS)


def _cpu_quota(b: CBuilder) -> Val:
    """The whole cores that version 2 of control groups leaves to a container, or 0 for all."""
    file: Ptr = b.pointer_from_c("fopen", "/sys/fs/cgroup/cpu.max", "re")
    b.go_on_if(is_set(file))
    numbers = b.stack(DType.int64, 2)
    count = b.call_c("fscanf", file, "%ld %ld", numbers, numbers + 1)
    b.call_c("fclose", file)
    b.go_on_if(count.eq(2))
    return (numbers[0] // numbers[1].maximum(1)).maximum(1)
