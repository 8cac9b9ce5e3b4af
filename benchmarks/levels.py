"""Holds the peers to the vector instructions that `STAGEC_CPU_LEVEL` allows stagec."""

from __future__ import annotations

import os

from stagec.runtime.target import detected_target, named_target
from stagec.support import config

#: NumPy needs the second level, so the peers cannot be held to the first.
LEVELS = ("x86-64-v2", "x86-64-v3", "x86-64-v4")

#: Each variable, with its value at each of `LEVELS`.
_VARIABLES = {
    # NumPy's own loops, and its matmuls.
    "NPY_DISABLE_CPU_FEATURES": (
        "X86_V3 X86_V4 AVX512_ICL AVX512_SPR",
        "X86_V4 AVX512_ICL AVX512_SPR",
        "AVX512_ICL AVX512_SPR",
    ),
    "OPENBLAS_CORETYPE": ("Nehalem", "Haswell", "SkylakeX"),
    # PyTorch's own loops, and its matmuls.
    "ATEN_CPU_CAPABILITY": ("default", "avx2", "avx512"),
    "MKL_ENABLE_INSTRUCTIONS": ("SSE4_2", "AVX2", "AVX512"),
    # OpenVINO, and PyTorch's convolutions.
    "ONEDNN_MAX_CPU_ISA": ("SSE41", "AVX2", "AVX512_CORE"),
    # JAX.
    "XLA_FLAGS": tuple(f"--xla_cpu_max_isa={isa}" for isa in ("SSE4_2", "AVX2", "AVX512")),
}


def chosen_level() -> str:
    """The level of stagec. Raises `ValueError` if the peers cannot be held to it."""
    level = config.get_cpu_level()
    if level is None or level not in LEVELS:
        raise ValueError(f"--cap-peers needs STAGEC_CPU_LEVEL to be one of {', '.join(LEVELS)}")
    # Some of the variables force their instructions, and would crash a CPU that lacks them.
    if named_target(level).obstacle_on(detected_target()) is not None:
        raise ValueError(f"this CPU does not reach {level}")
    return level


def cap_peers(level: str) -> str:
    """Caps the processes that this one starts. Gives a note on which peers that reaches."""
    values = {name: choices[LEVELS.index(level)] for name, choices in _VARIABLES.items()}
    values["XLA_FLAGS"] = f"{os.environ.get('XLA_FLAGS', '')} {values['XLA_FLAGS']}".strip()
    os.environ.update(values)
    return (
        f"stagec, NumPy, PyTorch, OpenVINO and JAX are capped to {level}. ONNX Runtime has no such "
        "setting, and MAX is given none: they use every instruction of this CPU. "
        "PyTorch's matmuls come from MKL, whose setting is for Intel's CPUs only."
    )
