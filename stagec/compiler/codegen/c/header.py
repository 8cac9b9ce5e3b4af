"""The header of a C library. A user's name stands only in a comment or a string, and is escaped."""

from __future__ import annotations

import re
from collections.abc import Sequence
from string import Template

from stagec.ir import dims
from stagec.ir.limits import MAX_SIZE
from stagec.ir.types import BufferType, ShapedType
from stagec.runtime.cpu.interface import DTYPE_CODES
from stagec.runtime.function import UnboundFunction

_HEADER = Template("""\
/* The interface of ${name}.o, which stagec compiled for ${target}.
 *
 * Link it with `cc main.c ${name}.o -lpthread -lm`, and ship ${name}.weights with the program.
 *
${description} */

#ifndef STAGEC_HEADER_OF_${name}
#define STAGEC_HEADER_OF_${name}

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

/* The headers of all models share this part. */
#ifndef STAGEC_TENSOR_DEFINED
#define STAGEC_TENSOR_DEFINED

/* A bool is a byte, and a 16-bit float is its bits in a uint16_t. */
${dtypes}

/* Contiguous, row-major elements, at a multiple of their size. `shape` may be NULL if the rank is
 * 0, and `data` if there are no elements. */
typedef struct {
    int32_t dtype, rank;
    const int64_t *shape;
    void *data;
} stagec_tensor;

/* What a model takes or gives. A size that varies is -1. A run updates a buffer in place. */
typedef struct {
    const char *name;
    int32_t dtype, rank;
    const int64_t *shape;
    int32_t is_buffer;
} stagec_spec;

#endif

/* The memory and the threads of one run at a time. Sessions share their weights. */
typedef struct ${name}_session ${name}_session;

/* Checks the CPU and the weights file, and gives a new session, or NULL on failure. A run uses at
 * most `threads` threads, the caller's included. 0 stands for all cores. */
${name}_session *${name}_open(const char *weights_path, int threads);

/* Runs the model and fills in `outputs`. It gives 0 on success, and a failure leaves the session
 * usable. The outputs' shapes and data belong to the session until its next run, which may take
 * them as inputs. */
int ${name}_run(${name}_session *session, const stagec_tensor *inputs, stagec_tensor *outputs);

/* The cause of this thread's last failure, or "" if it has had none. */
const char *${name}_error(void);

/* Ends the session's threads, and frees its memory and its outputs. It ignores NULL. */
void ${name}_close(${name}_session *session);

enum { ${name}_input_count = ${input_count}, ${name}_output_count = ${output_count} };

/* These describe the inputs and the outputs in order. A last entry has NULL as its name. */
static inline const stagec_spec *${name}_input_specs(void) {
${input_specs}
}

static inline const stagec_spec *${name}_output_specs(void) {
${output_specs}
}

#ifdef __cplusplus
}
#endif

#endif
""")


def header_of(program: UnboundFunction, name: str, output_names: Sequence[str]) -> str:
    """The text of `name.h`, which is ASCII."""
    inputs = list(zip(program.parameters.paths, program.parameters.types, strict=True))
    outputs = list(zip(output_names, program.executable.program.results, strict=True))
    target = program.executable.code.target
    return _HEADER.substitute(
        name=name,
        target=_comment(f"{target.cpu} ({target.triple})"),
        description="".join(f" * {_comment(line)}\n" for line in _describe(inputs, outputs)),
        dtypes="\n".join(f"#define STAGEC_{d.name.upper()} {n}" for d, n in DTYPE_CODES.items()),
        input_count=len(inputs),
        output_count=len(outputs),
        input_specs=_specs(inputs),
        output_specs=_specs(outputs),
    )


def describe_dim(dim: dims.Atom) -> str:
    """The values that a dim may have, in words."""
    low, high = dim.bounds
    values = f"at least {low}" if high >= MAX_SIZE else f"from {low} to {high}"
    return f"{dim} is {values}"


def _describe(*lists: Sequence[tuple[str, ShapedType]]) -> list[str]:
    lines = []
    for kind, tensors in zip(("inputs", "outputs"), lists, strict=True):
        for position, (path, type) in enumerate(tensors):
            note = ", updated in place" if isinstance(type, BufferType) else ""
            lines.append(f"{kind}[{position}] is {path}: {type}{note}")
    named = dims.symbols(*(size for tensors in lists for _, t in tensors for size in t.shape))
    for dim in named.values():
        note = ", and depends on the data" if dims.is_late(dims.from_atom(dim)) else ""
        lines.append(f"The size {describe_dim(dim)}{note}")
    return [f"{line}." for line in lines]


def _specs(tensors: Sequence[tuple[str, ShapedType]]) -> str:
    """The body of a function that gives a table of `stagec_spec`."""
    shapes: dict[str, str] = {}
    rows = []
    for path, type in tensors:
        sizes = ", ".join(str(size) if isinstance(size, int) else "-1" for size in type.shape)
        shape = shapes.setdefault(sizes, f"shape{len(shapes)}") if sizes else "NULL"
        dtype, is_buffer = f"STAGEC_{type.dtype.name.upper()}", isinstance(type, BufferType)
        rows.append(f"    {{{_string(path)}, {dtype}, {type.rank}, {shape}, {is_buffer:d}}},")
    lines = [
        *(f"static const int64_t {shape}[] = {{{sizes}}};" for sizes, shape in shapes.items()),
        "static const stagec_spec specs[] = {",
        *rows,
        "    {NULL, 0, 0, NULL, 0},",
        "};",
        "return specs;",
    ]
    return "\n".join(f"    {line}" for line in lines)


def _comment(text: str) -> str:
    """`text` in one line of ASCII that neither opens nor ends a comment, and has no trigraph."""
    escaped = text.encode("unicode_escape").decode()
    return re.sub(r"(?<=\*)(?=/)|(?<=/)(?=\*)|(?<=\?)(?=\?)", " ", escaped)


def _string(text: str) -> str:
    """A literal with the UTF-8 of `text`."""
    data = text.encode(errors="backslashreplace")
    escaped = re.sub(rb'[^ -~]|["?\\]', lambda match: b"\\%03o" % match[0][0], data)
    return f'"{escaped.decode()}"'
