"""The interface of a program's native entry, which Python and a C library both call.

    void entry(int64_t *context, struct tensor *tensors, int64_t run);

`tensors` has the inputs and then the outputs. The entry checks the inputs. If their shapes are new
to the context, it lays out the run, describes the outputs and clears `Context.ARENA`. While that
word is 0 it goes no further, and reports `Failure.NEEDS_MEMORY`: the caller provides the arena, the
scratch memory and the data of the outputs, and calls again. With a `run` of 0, no step runs.

A recipe is `void recipe(context, arguments)`. Each argument is the address of a word that holds the
address of the data, and the caller lays out the run. All of this is part of the artifact format.
"""

from __future__ import annotations

import enum

from stagec.ir.dtypes import DType


class Context(enum.IntEnum):
    """The 64-bit words of the block that host code gets for a run. They start as zeros."""

    #: 0, one more than the number of the check that failed, or a `Failure`. No step runs after it.
    FAILED_CHECK = 0
    #: The number that the failure is about, such as an index that is out of range.
    BAD_INDEX = 1
    POOL_ENTRY = 2
    POOL_STATE = 3
    SCRATCH = 4
    SCRATCH_STRIDE = 5
    ARENA = 6
    WEIGHTS = 7
    #: The table of sizes. It has `Linkage.size_words` words, and begins with `Program.all_dims`.
    SIZES = 8
    #: Null, or a function that is called around each launch.
    OBSERVER = 9
    #: `host(check, data)` makes that `HostCall`, and clears `FAILED_CHECK` if it succeeds.
    HOST = 10
    #: Null, or a function that a long run calls now and then. It may fail the run with `STOPPED`.
    POLL = 11
    #: The code's own: the launches until it reads the clock, and when it last polled.
    COUNTDOWN = 12
    POLLED_AT = 13
    #: The threads of the pool. A kernel may cut its work by this, but never a sum.
    THREADS = 14
    #: What the entry asks for: the bytes of the arena, and of each thread's scratch memory.
    ARENA_BYTES = 15
    SCRATCH_BYTES = 16
    #: Null, or `room(nbytes, context)`, which may refuse a large block with `NO_MEMORY`.
    ROOM = 17
    #: The code's own: whether the table of sizes suits the inputs, and where its constants are.
    IS_LAID_OUT = 18
    CONSTANTS = 19


class Failure(enum.IntEnum):
    """What ends a run, besides the checks in `Linkage.checks`."""

    #: A callback has ended it.
    STOPPED = -1
    NEEDS_MEMORY = -2
    #: The input whose position is in `BAD_INDEX` does not have its parameter's type.
    BAD_ARGUMENT = -3
    #: A size does not fit in 64 bits, or is more than any memory.
    OVERFLOW = -4
    ZERO_DIVISOR = -5
    #: The system has no block of the bytes in `BAD_INDEX`.
    NO_MEMORY = -6


class TensorWord(enum.IntEnum):
    """The words of a `struct tensor {int32_t dtype, rank; int64_t *shape; void *data;}`."""

    KIND = 0
    SHAPE = 1
    #: For a late result the entry sets this. The caller frees the address in the word before it.
    DATA = 2


_DTYPES = "bool int8 int16 int32 int64 uint8 uint16 uint32 uint64 float16 bfloat16 float32 float64"
DTYPE_CODES = {DType[name]: code for code, name in enumerate(_DTYPES.split())}

#: A core that strides to the end of its scratch memory prefetches far beyond it, and would take the
#: next thread's lines. So parts of more than a page lie this far apart, in memory that is not used.
SCRATCH_GAP = 128 << 10


def kind_word(code: int, rank: int) -> int:
    """The code of a dtype and a rank, as `TensorWord.KIND` holds them."""
    return code | rank << 32


def word_of(position: int, field: TensorWord) -> int:
    """Where the array of tensors has a field of the tensor at `position`."""
    return position * len(TensorWord) + field
