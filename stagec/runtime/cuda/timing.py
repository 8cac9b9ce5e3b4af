"""Times the kernels of a run on the GPU's own clock, for a profile."""

from __future__ import annotations

import ctypes
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from stagec.runtime.cuda.interface import Handle
from stagec.runtime.cuda.lifetime import release_with
from stagec.runtime.cuda.work import Work
from stagec.runtime.profile import Recorder


class Timer:
    """Puts an event before and after each kernel."""

    def __init__(self, work: Work, recorder: Recorder) -> None:
        self._work, self._driver, self._recorder = work, work.driver, recorder
        self._timed: list[tuple[int, int, Handle, Handle]] = []

    @contextmanager
    def timing(self, launch: int | None, operands: Sequence[int]) -> Iterator[None]:
        """Surrounds the calls of one of `Linkage.launches`. A check, with None, is not timed."""
        if launch is None:
            yield
            return
        keys = self._recorder.mean_length(launch, lambda i, nbytes: self._read(operands[i], nbytes))
        start = self._event()
        yield
        self._timed.append((launch, keys, start, self._event()))

    def report(self) -> None:
        """Waits for the kernels, and gives the recorder their times."""
        between = self._driver.seconds_between
        for launch, keys, start, end in self._timed:
            began = round(1e9 * between(self._timed[0][2], start))
            self._recorder.add(launch, keys, began, began + round(1e9 * between(start, end)))

    def _event(self) -> Handle:
        event = self._driver.create_event(is_timed=True)
        release_with(self, self._driver.destroy_event, event)
        self._driver.record(event, self._work.stream)
        return event

    def _read(self, address: int, nbytes: int) -> bytes:
        data = ctypes.create_string_buffer(nbytes)
        self._work.download(ctypes.addressof(data), address, nbytes)
        return data.raw
