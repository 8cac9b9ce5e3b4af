"""A flag that a thread of the driver sets without entering Python, which could deadlock there."""

from __future__ import annotations

import ctypes

_SEMAPHORE_BYTES = 32

_libc = ctypes.CDLL(None)
_libc.malloc.restype = ctypes.c_void_p


class Signal:
    """The native call `setter(address)` sets it, at most once.

    It is a semaphore outside Python's heap, since that call may come after Python has ended.
    """

    setter = ctypes.cast(_libc.sem_post, ctypes.c_void_p).value

    def __init__(self) -> None:
        self.address: int = _libc.malloc(ctypes.c_size_t(_SEMAPHORE_BYTES))
        self._semaphore, self._is_set = ctypes.c_void_p(self.address), False
        _libc.sem_init(self._semaphore, 0, 0)

    def is_set(self) -> bool:
        if _libc.sem_trywait(self._semaphore) == 0:
            self._is_set = True
        return self._is_set

    def __del__(self) -> None:
        if self._is_set:
            _libc.free(self._semaphore)
