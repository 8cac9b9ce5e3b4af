"""Runs the real machine code of AMX on a CPU that lacks it, by the rules of Intel's manual.

Such a CPU raises SIGILL at each instruction of AMX. The handler decodes it, checks all that the
hardware would check, carries it out, and goes on after it. Where AMX is real, nothing is trapped.
"""

import ctypes
import signal
from collections import Counter
from contextlib import contextmanager
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest

from stagec.compiler.codegen.cpu import dots as generator
from stagec.compiler.passes import dots as choice
from stagec.runtime import target as targets
from stagec.runtime.cpu import machine_code
from stagec.support import config
from stagec.support.llvm import llvm
from tests.kernels import emulated_dots

FEATURES = "+amx-tile,+amx-int8,+amx-bf16"
_LIBC = ctypes.CDLL(None)
_Handler = ctypes.CFUNCTYPE(None, ctypes.c_int, ctypes.c_void_p, ctypes.c_void_p)
_SA_SIGINFO = 4
#: Where a signal's context has the registers, and the place there of each by its number in code.
_REGISTERS_AT, _PLACES, _RIP = 40, [13, 14, 12, 11, 15, 10, 9, 8, *range(8)], 16
#: By the opcode, and the prefix that VEX implies: none, 66, F3 or F2.
_NAMES = {
    (0x49, 0): "ldtilecfg", (0x49, 3): "tilezero", (0x5C, 2): "tdpbf16ps",
    (0x4B, 1): "tileloaddt1", (0x4B, 2): "tilestored", (0x4B, 3): "tileloadd",
    (0x5E, 0): "tdpbuud", (0x5E, 1): "tdpbusd", (0x5E, 2): "tdpbsud", (0x5E, 3): "tdpbssd",
}  # fmt: skip


class _Action(ctypes.Structure):
    _fields_ = (
        ("handler", ctypes.c_void_p),
        ("mask", ctypes.c_ulong * 16),
        ("flags", ctypes.c_int),
        ("restorer", ctypes.c_void_p),
    )


def _flushed(x):
    return np.where(abs(x) < np.finfo(np.float32).tiny, x * 0, x).astype(np.float32)


class Unit:
    """The state of AMX in one thread. `counts` has how often each instruction ran."""

    def __init__(self, is_emulated):
        self.is_emulated, self.tiles = is_emulated, None
        self.counts, self.configurations, self.faults = Counter(), [], []

    def ldtilecfg(self, address):
        data = np.frombuffer(ctypes.string_at(address, 64), np.uint8)
        self.configurations.append(data.tobytes())
        assert data[0] == 1, "the palette is not 1"
        assert not (data[1:16].any() or data[32:48].any() or data[56:].any()), "reserved bytes"
        shapes = list(zip(data[48:56].tolist(), data[16:32].view("<u2").tolist(), strict=True))
        assert all(rows <= 16 and size <= 64 and bool(rows) == bool(size) for rows, size in shapes)
        self.tiles = [np.zeros(shape, np.uint8) for shape in shapes]

    def tile(self, number):
        assert self.tiles is not None, "the unit is not configured"
        assert self.tiles[number].size, f"tmm{number} is not configured"
        assert self.tiles[number].shape[1] % 4 == 0, "a row is no whole number of words"
        return self.tiles[number]

    def move(self, name, number, address, stride):
        tile = self.tile(number)
        span = (len(tile) - 1) * stride + tile.shape[1]
        assert stride >= tile.shape[1], "the rows overlap"
        block = (ctypes.c_char * span).from_address(address)
        memory = np.ndarray(tile.shape, np.uint8, block, strides=(stride, 1))
        if name == "tilestored":
            memory[...] = tile
        else:
            tile[...] = memory

    def multiply(self, name, *numbers):
        assert len(set(numbers)) == 3, "a register is named twice"
        sums, left, right = map(self.tile, numbers)
        assert sums.shape == (len(left), right.shape[1]) and left.shape[1] == 4 * len(right)
        if name == "tdpbf16ps":
            x, y = (_flushed((t.view("<u2").astype("u4") << 16).view("f4")) for t in (left, right))
            # The even and the odd terms have sums of their own, each rounded at every step.
            x, y = x.reshape(len(x), -1, 1, 2).astype(float), y.reshape(len(y), -1, 2)
            halves = np.zeros((len(x), 1, 2), np.float32)
            for step, row in enumerate(y):
                halves = _flushed(halves + x[:, step] * row)
            sums.view("f4")[...] = _flushed(sums.view("f4") + _flushed(halves.sum(-1)))
            return
        x, y = (t.view("i1" if s == "s" else "u1") for t, s in [(left, name[4]), (right, name[5])])
        y = y.reshape(len(y), -1, 4).transpose(0, 2, 1).reshape(4 * len(y), -1)
        sums.view("i4")[...] += x.astype("i4") @ y.astype("i4")

    def trap(self, _signal, _info, context):
        saved = (ctypes.c_int64 * (_RIP + 1)).from_address(context + _REGISTERS_AT)
        code = ctypes.string_at(saved[_RIP], 10)
        if code[0] != 0xC4 or code[1] & 31 != 2 or (code[3], code[2] & 0x87) not in _NAMES:
            signal.signal(signal.SIGILL, signal.SIG_DFL)  # It is not ours, and stays illegal.
            return
        name, mode, first = _NAMES[code[3], code[2] & 3], code[4] >> 6, code[4] >> 3 & 7
        name = "tilerelease" if name == "ldtilecfg" and mode == 3 else name
        length, address, stride = _operand(code, [saved[place] for place in _PLACES])
        saved[_RIP] += length
        self.counts[name] += 1
        try:
            if name == "tilerelease":
                self.tiles = None
            elif name == "ldtilecfg":
                self.ldtilecfg(address + stride)
            elif name == "tilezero":
                self.tile(first)[...] = 0
            elif mode == 3:
                with np.errstate(all="ignore"):
                    self.multiply(name, first, code[4] & 7, ~code[2] >> 3 & 15)
            else:
                self.move(name, first, address, stride)
        except Exception as fault:  # It cannot pass through the kernel.
            self.faults.append(f"{name}: {fault!r}")


def _operand(code, registers):
    """An instruction's length, and of its memory the base plus the displacement, and the index."""
    mode, base, length, index = code[4] >> 6, code[4] & 7, 5, 0
    if mode == 3:
        return length, None, None
    if base == 4:
        number, base, length = code[5] >> 3 & 7 | ~code[1] >> 3 & 8, code[5] & 7, 6
        index = 0 if number == 4 else registers[number] << (code[5] >> 6)
    size = (0, 1, 4)[mode]
    displacement = int.from_bytes(code[length : length + size], "little", signed=True)
    return length + size, registers[base | ~code[1] >> 2 & 8] + displacement, index


def _instruction_for(target, left, right, choose=choice.instruction_for):
    """A CPU with AMX has the dot products of AVX-512 too. LLVM must not hear of those."""
    if FEATURES in getattr(target, "features", ""):
        target = replace(target, features="+avx512vnni,+avx512bf16")
    return choose(target, left, right)


@contextmanager
def with_amx():
    """Makes this CPU one with AMX, and gives the `Unit`. In the end that must be released.

    Programs must run on one thread, since the pool's workers block all signals.
    """
    host = targets.detected_target()
    unit = Unit("amx-tile" not in targets.enabled_features(host.features))
    if not unit.is_emulated:
        with mock.patch.object(config, "get_cpu_level", lambda: None):
            yield unit
        return
    if llvm.get_host_cpu_features().get("amx-tile"):
        pytest.skip("the system withholds this CPU's AMX, so only some instructions would trap")
    features = [name for name in host.features.split(",") if name and "amx" not in name]
    target = replace(host, features=",".join([*features, FEATURES])).with_vectors_of("avx512")
    handler, before = _Handler(unit.trap), _Action()
    action = _Action(ctypes.cast(handler, ctypes.c_void_p), flags=_SA_SIGINFO)
    assert _LIBC.sigaction(signal.SIGILL, ctypes.byref(action), ctypes.byref(before)) == 0
    try:
        with (
            mock.patch.object(targets, "detected_target", lambda: target),
            mock.patch.object(machine_code, "detected_target", lambda: target),
            mock.patch.object(config, "get_cpu_level", lambda: None),
            mock.patch.object(config, "threads_for_a_run", lambda: 1),
            mock.patch.object(choice, "instruction_for", _instruction_for),
            mock.patch.object(generator, "add_products", emulated_dots.add_products),
        ):
            yield unit
    finally:
        _LIBC.sigaction(signal.SIGILL, ctypes.byref(before), None)
    assert not unit.faults, unit.faults[:3]
    assert unit.tiles is None, "the unit was not released"
