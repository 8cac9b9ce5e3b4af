"""Streams whose work runs as late as it may, so that a missing wait gives a wrong value."""

import threading
from collections import deque
from functools import partial

from tests.gpu.simulator.faults import SimulatorError

#: A launch waits for the device once this much work is queued.
QUEUE_LENGTH = 1024


class Mark:
    """A place in a stream's work."""

    def __init__(self, stream):
        self.stream, self.graph = stream, stream.graph
        #: When the stream came here.
        self.time = None


class CapturedGraph:
    """The work that a stream has recorded."""

    def __init__(self):
        self.steps, self.is_destroyed = [], False
        #: What is to be called when it is destroyed.
        self.watchers = []

    def destroy(self):
        self.is_destroyed = True
        while self.watchers:
            self.watchers.pop()()


class Stream:
    def __init__(self, lock: threading.RLock):
        self._steps, self._lock = deque(), lock
        #: The graph that it is capturing, if any.
        self.graph = None

    def put(self, step):
        if self.graph is not None:
            self.graph.steps.append(step)
            return
        self._steps.append(step)
        if len(self._steps) > QUEUE_LENGTH:
            self.run()

    def follow(self, mark):
        if mark.graph is not self.graph:
            raise SimulatorError("a wait crosses the border of a capture")
        if self.graph is None:
            self.put(partial(mark.stream.run, mark))

    def run(self, until=None):
        """Runs all that is due, so that a fault leaves nothing behind for the next test."""
        faults = []
        with self._lock:
            while self._steps and (until is None or until.time is None):
                try:
                    self._steps.popleft()()
                except SimulatorError as fault:
                    faults.append(fault)
        if faults:
            raise faults[0]
