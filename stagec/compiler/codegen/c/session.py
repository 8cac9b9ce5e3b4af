"""The four functions of a C library. A session provides what the program's entry asks for."""

from __future__ import annotations

import enum
import itertools
from functools import partial

from stagec.compiler.codegen.builder.pointers import CACHE_LINE, PointerTo, Ptr
from stagec.compiler.codegen.builder.values import Val
from stagec.compiler.codegen.c import arguments, failures, processor, weights
from stagec.compiler.codegen.c.arguments import TENSOR_WORDS, CTensor
from stagec.compiler.codegen.c.blocks import Block
from stagec.compiler.codegen.c.builder import WORDS, CBuilder, CUnit, is_set
from stagec.compiler.codegen.c.weights import Mapping, WeightsFile
from stagec.ir.dtypes import DType
from stagec.runtime.arrays.memory import PAGE
from stagec.runtime.cpu.interface import SCRATCH_GAP, Context, Failure
from stagec.runtime.cpu.thread_pool import POOL_ALIGNMENT
from stagec.runtime.function import UnboundFunction

#: The symbol of each function, by what follows the model's name in the header.
SYMBOLS = {verb: f"stagec_session_{verb}" for verb in ("open", "run", "error", "close")}
_SIG_SETMASK = 2


class _Field(enum.Enum):
    """The parts of a session, which is one array of words."""

    CONTEXT = enum.auto()
    MAPPING = enum.auto()
    #: The process that the pool's workers belong to. A forked child has none of them.
    PROCESS = enum.auto()
    ARENA = enum.auto()
    #: The block for the outputs, and the one that takes its place if it holds an input.
    OUTPUTS = enum.auto()
    SPARE_OUTPUTS = enum.auto()
    SIZES = enum.auto()
    #: The inputs and the outputs as the entry takes them, and where the data of each input ends.
    TENSORS = enum.auto()
    ENDS = enum.auto()
    #: What the caller has from the last run that succeeded: its shapes, and its late outputs.
    SHAPES = enum.auto()
    LATE = enum.auto()


class Session:
    """Generates the functions for one program and its weights file."""

    def __init__(self, program: UnboundFunction, file: WeightsFile) -> None:
        self._program, self._file, executable = program, file, program.executable
        self._linkage, self._results = executable.linkage, executable.program.results
        self._entry = self._linkage.entries[len(executable.program.frames) - 1]
        self._late = list(executable.program.late_results)
        self._early = [i for i in range(len(self._results)) if i not in self._late]
        self._inputs = len(program.parameters.types)
        assert self._linkage.size_words is not None
        words = dict.fromkeys(_Field, 1) | {
            _Field.CONTEXT: len(Context),
            _Field.ARENA: Block.WORDS,
            _Field.OUTPUTS: Block.WORDS,
            _Field.SPARE_OUTPUTS: Block.WORDS,
            _Field.SIZES: self._linkage.size_words,
            _Field.TENSORS: TENSOR_WORDS * (self._inputs + len(self._results)),
            _Field.ENDS: self._inputs,
            _Field.SHAPES: sum(result.rank for result in self._results),
            _Field.LATE: len(self._late),
        }
        *starts, self._words = itertools.accumulate(words.values(), initial=0)
        self._starts = dict(zip(words, starts, strict=True))

    def emit(self, unit: CUnit) -> None:
        """Defines the functions of `SYMBOLS`."""
        unit.routine(SYMBOLS["close"], [WORDS], self._close, exported=True)
        unit.routine(SYMBOLS["open"], [PointerTo(), DType.int32], self._open, exported=True)
        unit.routine(SYMBOLS["run"], [WORDS, WORDS, WORDS], self._status_of_run, exported=True)
        unit.routine(SYMBOLS["error"], [], lambda b: b.message, exported=True)

    def _field(self, session: Ptr, field: _Field) -> Ptr:
        return session + self._starts[field]

    # Opening and closing

    def _open(self, b: CBuilder, path: Ptr, most_threads: Val) -> Ptr:
        b.require(is_set(path), "the path of the weights file is NULL")
        asked = b.index(most_threads)
        b.require(asked >= 0, "the number of threads is %ld, but must be 0 or more", asked)
        target = self._program.executable.code.target
        b.go_on_if(b.invoke("check_cpu", partial(processor.check_instructions, target)).ne(0))
        threads = b.index(1)
        if self._linkage.is_parallel:
            cores = processor.count_cores(b)
            threads = (asked > 0).select(asked.minimum(cores), cores)

        # The pool follows the session's own words, at the alignment that it needs.
        pool_bytes = b.call_c("stagec_pool_size", threads, result=DType.int64)
        session = b.pointer_from_c("calloc", 8 * self._words + POOL_ALIGNMENT + pool_bytes, 1)
        b.require(is_set(session), "there is no memory for a session")
        context, end = self._field(session, _Field.CONTEXT), (session + self._words).to_integer()
        context[Context.POOL_STATE] = (end + POOL_ALIGNMENT).round_down(POOL_ALIGNMENT)
        context[Context.THREADS] = threads
        (context + Context.POOL_ENTRY).store_pointer(b.address_of("stagec_parallel"))
        (context + Context.SIZES).store_pointer(self._field(session, _Field.SIZES))
        b.invoke("renew_pool", self._renew_pool, session)

        is_sound = b.invoke("attach_weights", self._attach_weights, session, path).ne(0)
        with b.when(~is_sound):
            b.call_c(SYMBOLS["close"], session, result=DType.int64)
        b.go_on_if(is_sound)
        return session

    def _renew_pool(self, b: CBuilder, session: Ptr) -> None:
        """Gives the session a pool without workers yet, unless this process has made it one."""
        process, owner = b.call_c("getpid"), self._field(session, _Field.PROCESS)
        b.go_on_if(owner.load().ne(process))
        owner.store(process)
        pool, threads = self._pool(session), self._field(session, _Field.CONTEXT)[Context.THREADS]
        pool.clear(b.call_c("stagec_pool_size", threads, result=DType.int64))
        b.call_c("stagec_pool_open", pool, threads, _SIG_SETMASK)

    def _pool(self, session: Ptr) -> Ptr:
        return (self._field(session, _Field.CONTEXT) + Context.POOL_STATE).load_pointer()

    def _attach_weights(self, b: CBuilder, session: Ptr, path: Ptr) -> Val:
        mapping = b.pointer(b.invoke("acquire", partial(weights.acquire, self._file), path))
        b.go_on_if(is_set(mapping))
        self._field(session, _Field.MAPPING).store_pointer(mapping)
        table = self._field(session, _Field.CONTEXT) + Context.WEIGHTS
        table.store_pointer(mapping + Mapping.TABLE)
        return self._check_weights(b, session)

    def _check_weights(self, b: CBuilder, session: Ptr) -> Val:
        mapping = self._field(session, _Field.MAPPING).load_pointer(DType.int64)
        check = partial(weights.check, self._file)
        return b.invoke("check_weights", check, mapping, self._pool(session))

    def _close(self, b: CBuilder, session: Ptr) -> None:
        b.go_on_if(is_set(session))
        with b.when(self._field(session, _Field.PROCESS).load().eq(b.call_c("getpid"))):
            b.call_c("stagec_pool_close", self._pool(session))
        mapping = self._field(session, _Field.MAPPING).load_pointer(DType.int64)
        with b.when(is_set(mapping)):
            weights.release(self._file, b, mapping)
        for field in (_Field.ARENA, _Field.OUTPUTS, _Field.SPARE_OUTPUTS):
            Block(self._field(session, field)).release(b)
        self._free_late_outputs(b, session)
        b.call_c("free", session)

    def _free_late_outputs(self, b: CBuilder, session: Ptr) -> None:
        with b.loop(0, len(self._late)) as position:
            data = (self._field(session, _Field.LATE) + position).load_pointer(DType.int64)
            with b.when(is_set(data)):
                b.call_c("free", (data + -1).load_pointer())

    # Running

    def _status_of_run(self, b: CBuilder, *pointers: Ptr) -> Val:
        return 1 - b.invoke("run", self._run, *pointers)

    def _run(self, b: CBuilder, session: Ptr, inputs: Ptr, outputs: Ptr) -> int:
        b.require(is_set(session), "the session is NULL")
        if self._inputs:
            b.require(is_set(inputs), f"the inputs are NULL, but the model takes {self._inputs}")
        if count := len(self._results):
            b.require(is_set(outputs), f"the outputs are NULL, but the model gives {count}")
        if self._linkage.is_parallel:
            b.invoke("renew_pool", self._renew_pool, session)
        b.go_on_if(self._check_weights(b, session).ne(0))

        parameters, tensors = self._program.parameters, self._field(session, _Field.TENSORS)
        b.copy_words(tensors, inputs, TENSOR_WORDS * self._inputs)
        arguments.check_shape_pointers(parameters, b, tensors)
        self._enter(b, session, runs=False)
        arguments.check_data(parameters, b, tensors, self._field(session, _Field.ENDS))
        self._provide_arena(b, session)
        self._provide_outputs(b, session)
        self._enter(b, session, runs=True)
        self._hand_over(b, session, outputs)
        return 1

    def _enter(self, b: CBuilder, session: Ptr, runs: bool) -> None:
        """Calls the entry, and ends the attempt if that fails. Unless it `runs`, it only plans."""
        context, tensors = (self._field(session, f) for f in (_Field.CONTEXT, _Field.TENSORS))
        b.call_c(self._entry, context, tensors, int(runs))
        failure = context[Context.FAILED_CHECK]
        succeeds = failure.eq(0) | failure.eq(Failure.NEEDS_MEMORY)
        with b.when(~succeeds):
            b.invoke("explain", partial(failures.explain, self._program), context, tensors)
        b.go_on_if(succeeds)

    def _provide_arena(self, b: CBuilder, session: Ptr) -> None:
        context, arena = (
            self._field(session, _Field.CONTEXT),
            Block(self._field(session, _Field.ARENA)),
        )
        frames, scratch = context[Context.ARENA_BYTES], context[Context.SCRATCH_BYTES]
        stride = scratch + (scratch > PAGE).select(SCRATCH_GAP, 0)
        nbytes = Block.within_reach(frames) + Block.within_reach(stride) * context[Context.THREADS]
        start = arena.reserve(b, nbytes, "the working memory of a run")
        context[Context.ARENA], context[Context.SCRATCH] = start, start + frames
        context[Context.SCRATCH_STRIDE] = stride

    def _provide_outputs(self, b: CBuilder, session: Ptr) -> None:
        """Places the outputs whose sizes are known, in a block that holds no input."""
        tensors = self._field(session, _Field.TENSORS)
        block, spare = (
            Block(self._field(session, f)) for f in (_Field.OUTPUTS, _Field.SPARE_OUTPUTS)
        )

        def holds_input(position: Val, found: list[Val]) -> list[Val]:
            start = CTensor.at(tensors, position).data.to_integer()
            has_elements = start < self._field(session, _Field.ENDS)[position]
            return [found[0] | (has_elements & block.holds(start))]

        with b.when(b.fold(0, self._inputs, [b.constant(0, DType.bool)], holds_input)[0]):
            block.swap(spare)

        def lay_out(start: Val) -> Val:
            def place(number: Val, ends: list[Val]) -> list[Val]:
                output = CTensor.at(tensors, b.words(self._early)[number] + self._inputs)
                output.set_data(b.pointer(start + ends[0]))
                nbytes = output.nbytes(b).ceil_divide(CACHE_LINE) * CACHE_LINE
                return [Block.within_reach(ends[0] + nbytes)]

            return b.fold(0, len(self._early), [b.index(0)], place)[0]

        lay_out(block.reserve(b, lay_out(b.index(0)), "the outputs of a run"))

    def _hand_over(self, b: CBuilder, session: Ptr, outputs: Ptr) -> None:
        """Gives the caller the new outputs. Until now, the last ones may have served as inputs."""
        results = self._field(session, _Field.TENSORS) + TENSOR_WORDS * self._inputs
        self._free_late_outputs(b, session)
        with b.loop(0, len(self._late)) as number:
            late = CTensor.at(results, b.words(self._late)[number])
            (self._field(session, _Field.LATE) + number).store_pointer(late.data)
        b.copy_words(outputs, results, TENSOR_WORDS * len(self._results))

        def keep_shape(position: Val, shapes: list[Ptr]) -> list[Ptr]:
            output = CTensor.at(outputs, position)
            b.copy_words(shapes[0], output.shape, output.rank)
            output.set_shape(shapes[0])
            return [shapes[0] + output.rank]

        b.fold(0, len(self._results), [self._field(session, _Field.SHAPES)], keep_shape)
