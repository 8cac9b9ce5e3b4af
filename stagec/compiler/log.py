"""Watches the steps of one compile: their times, dumps and contracts, and where to stop."""

from __future__ import annotations

import itertools
import os
import re
import time
import warnings
from dataclasses import replace
from typing import TypeVar

from stagec.compiler.contracts import check_contract
from stagec.compiler.steps import DUMP_SUFFIXES, STEP_NAMES
from stagec.ir.graph import Graph, Module
from stagec.ir.mlir import to_mlir, to_text
from stagec.ir.types import HOST
from stagec.support import config

T = TypeVar("T")

_dump_numbers = itertools.count()


class StepReached(Exception):
    """Ends the pipeline after the last step that was asked for."""

    def __init__(self, text: str) -> None:
        self.text = text


class StepLog:
    """Called after each step with what it has made: a graph, IR, or a function that gives text."""

    def __init__(self, module: Module, last_step: str | None = None) -> None:
        self.times: dict[str, float] = {}
        self._module, self._last_step = module, last_step
        self._folder = config.get_dump_dir()
        if self._folder is not None:
            name = re.sub("[^A-Za-z0-9_]+", "_", module.entry.name)[:60].strip("_")
            self._folder /= f"{os.getpid()}-{next(_dump_numbers):03}-{name}"
        self._started = time.perf_counter()

    def __call__(self, step: str, made: T) -> T:
        self.times[step] = time.perf_counter() - self._started
        self._dump(step, made)
        if isinstance(made, Graph):
            check_contract(step, made)
        if step == self._last_step:
            raise StepReached(self._text(made))
        self._started = time.perf_counter()
        return made

    def describe(self) -> str:
        """How far the compile has come."""
        done = min(len(self.times), len(STEP_NAMES) - 1)
        step = f"step {done + 1} of {len(STEP_NAMES)}, {STEP_NAMES[done]}"
        return f"compiling {self._module.entry.name[:24]}, {step}"

    def _text(self, made: object) -> str:
        if isinstance(made, Graph):
            return to_text(to_mlir(replace(self._module, entry=made)))
        return str(made() if callable(made) else made)

    def _dump(self, step: str, made: object) -> None:
        if self._folder is None:
            return
        is_ptx = step == "assembly" and self._module.device != HOST
        suffix = "ptx" if is_ptx else DUMP_SUFFIXES[step]
        path = self._folder / f"{STEP_NAMES.index(step):02}-{step}.{suffix}"
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            path.write_text(self._text(made), encoding="utf-8", errors="backslashreplace")
        except OSError as error:
            warnings.warn(f"stagec cannot dump its IR to {path}: {error}", stacklevel=2)
            self._folder = None
