"""A request to store the weights of matmuls in fewer bits, and perhaps to round activations."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase

from stagec.errors import InvalidTypeError, InvalidValueError

FORMATS = ("float16", "bfloat16", "int8", "int4")
GROUP_SIZES = (16, 32, 64, 128)
#: A matrix with fewer rows or columns, such as a router's or a low-rank factor, saves too little.
SMALLEST_SIDE = 32


@dataclass(frozen=True)
class Quantization:
    """How `compile` stores the weights on the right of matmuls, in fewer bits.

    Binding converts the weights. A weight becomes:

    - with "float16" or "bfloat16", the nearest value. One that is 16-bit already stays as it is;
    - with "int8", `code * scale`, where each output channel has a scale: its largest magnitude
      over 127;
    - with "int4", `code * scale`, where 32 inputs of a channel share a scale. Most codes have
      4 bits, and those of sensitive matrices 5 or 6, in no more bytes than llama.cpp's Q4_K_M. The
      embeddings of a vocabulary are stored in this way too;
    - with "int4" and a `group_size`, `code * scale + offset` with 4 bits in every matrix. Each
      group shares a bfloat16 scale and offset, which makes `4 + 32 / group_size` bits a weight.

    A weight in one of GGUF's common block formats keeps that format.

    The activations keep their dtype unless `activations` is set, which lets a CPU multiply with
    its dot-product instructions. Then:

    - with "bfloat16", the operands of all matmuls, convolutions and attention are rounded to
      bfloat16. Sums and all else stay float32;
    - with "int8" or "int4", what a quantized weight multiplies is rounded to 8 bits as the program
      runs, with scales that no two rows of a matmul and no two images of a batch share. Attention
      may multiply in bfloat16.

    No format uses calibration data. "int4" costs a small model some accuracy, so measure yours. An
    unknown format or group size raises a `ValueError`.
    """

    #: One of "float16", "bfloat16", "int8" and "int4".
    format: str
    #: For "int4" only: 16, 32, 64 or 128. Without it, each matrix gets the bits that it needs.
    group_size: int | None = None
    #: Glob patterns for the full names of weights that stay as they are. `compile` refuses a
    #: pattern that matches no weight.
    skip: Sequence[str] = ()
    #: Whether the activations are rounded too. It is refused with "float16".
    activations: bool = False

    def __post_init__(self) -> None:
        if not isinstance(self.format, str) or self.format not in FORMATS:
            raise InvalidValueError(
                f"{self.format!r} is no format for weights; the formats are {', '.join(FORMATS)}"
            )
        if (group_size := self.group_size) is not None:
            if self.format != "int4":
                raise InvalidValueError(f"only int4 has a group_size; {self.format} has none")
            if group_size not in GROUP_SIZES:
                raise InvalidValueError(f"group_size is one of {GROUP_SIZES}, not {group_size!r}")
            object.__setattr__(self, "group_size", int(group_size))
        object.__setattr__(self, "skip", _checked_patterns(self.skip))
        if not isinstance(self.activations, bool):
            raise InvalidTypeError(f"activations is True or False, not {self.activations!r}")
        if self.activations and self.format == "float16":
            raise InvalidValueError(
                "activations=True needs bfloat16, int8 or int4; float16 is for weights only"
            )

    @property
    def _rounds_to_bfloat16(self) -> bool:
        """Whether all operands of products are rounded, be they weights or not."""
        return self.activations and self.format == "bfloat16"

    @property
    def _rounds_to_int8(self) -> bool:
        """Whether what a quantized weight multiplies is rounded to 8 bits."""
        return self.activations and self.format != "bfloat16"


def as_quantization(request: object) -> Quantization | None:
    """What a `quantize` argument asks for."""
    if request is None or isinstance(request, Quantization):
        return request
    if isinstance(request, str):
        return Quantization(request)
    raise InvalidTypeError(
        f"quantize is a format's name, a Quantization or None, not {type(request).__name__}"
    )


def check_patterns(quantization: Quantization, names: Collection[str]) -> None:
    """Refuses a pattern that skips none of a program's weights: it must be misspelled."""
    for pattern in quantization.skip:
        if not any(fnmatchcase(name, pattern) for name in names):
            example = f"; one is named {next(iter(names))!r}" if names else ""
            raise InvalidValueError(f"the pattern {pattern!r} matches no weight{example}")


def is_skipped(quantization: Quantization, name: str) -> bool:
    """Whether the weight of this full name stays as it is."""
    return any(fnmatchcase(name, pattern) for pattern in quantization.skip)


def _checked_patterns(skip: object) -> tuple[str, ...]:
    if isinstance(skip, Iterable) and not isinstance(skip, str):
        patterns = tuple(skip)
        if all(isinstance(pattern, str) for pattern in patterns):
            return patterns
    raise InvalidTypeError(f"skip is a list of glob patterns, not {skip!r}")
