"""What happens between the steps of a compile: each is timed, dumped and checked."""

from __future__ import annotations

import itertools
import os
import re
import time
import warnings
from dataclasses import replace
from pathlib import Path

from stagec.compiler import STEP_NAMES
from stagec.compiler.passes.contracts import check_contract
from stagec.ir.graph import Graph, Module
from stagec.support import config
from stagec.support.process import importing

_dump_numbers = itertools.count()


class StepReached(Exception):
    """Ends the pipeline after the last step that was asked for."""

    def __init__(self, text: str) -> None:
        self.text = text


class StepLog:
    """Times, dumps and checks the steps of one compile, and stops it after `last_step`."""

    def __init__(self, module: Module, last_step: str | None = None) -> None:
        self.times: dict[str, float] = {}
        self._module, self._last_step = module, last_step
        self._folder = config.get_dump_dir()
        if self._folder is not None:  # Each compile gets a folder, such as `4711-000-model`.
            name = re.sub("[^A-Za-z0-9_]+", "_", module.entry.name)[:60].strip("_")
            self._folder /= f"{os.getpid()}-{next(_dump_numbers):03}-{name}"
        self._started = time.perf_counter()

    @property
    def needs_whole_results(self) -> bool:
        """Whether the result of a step may be shown, so that no later step may run ahead of it."""
        return self._folder is not None or self._last_step is not None

    def done(self, step: str, result: object, suffix: str = "mlir") -> None:
        """Ends a step. `result` is a graph, something printable, or a function that gives text."""
        self.times[step] = time.perf_counter() - self._started
        if self._folder is not None:
            self._dump(self._folder / f"{STEP_NAMES.index(step):02}-{step}.{suffix}", result)
        if isinstance(result, Graph):
            check_contract(step, result)
        if step == self._last_step:
            raise StepReached(self._text(result))
        self._started = time.perf_counter()

    def describe(self) -> str:
        """How far the compile has come."""
        current = min(len(self.times), len(STEP_NAMES) - 1)
        step = f"step {current + 1} of {len(STEP_NAMES)}, {STEP_NAMES[current]}"
        return f"compiling {self._module.entry.name[:24]}, {step}"

    def _text(self, result: object) -> str:
        if isinstance(result, Graph):
            with importing:
                from stagec.ir.mlir import to_mlir, to_text

            return to_text(to_mlir(replace(self._module, entry=result)))
        return str(result() if callable(result) else result)

    def _dump(self, path: Path, result: object) -> None:
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(self._text(result), encoding="utf-8", errors="backslashreplace")
        except OSError as error:
            warnings.warn(f"stagec cannot dump its IR to {path}: {error}", stacklevel=2)
            self._folder = None
