"""Temporaries without an allocation for each."""

import copy
import sys
import threading
import weakref

import numpy as np

from .._core.errors import DeviceError, require_instance
from .._core.extents import round_up
from .._core.memory_desc import MemoryDesc, layout_of
from .._core.transfer import Rectangle
from .engine import backend_of
from .interface import Buffer
from .memory import Memory, check_storable, memory_over, storage_bytes
from .stream import Stream, queue_of

_ALIGNMENT = 256
_MAX_OVERSIZE = 2
"""A buffer serves requests down to half its size, so that small ones tie up no large buffer."""
_MAX_HELD = 3.5
"""Times the peak in use."""


class MemoryPool:
    """Memories for use on one stream. When the last view of one is dropped, its buffer is reused.

    Work on a stream runs in order, so a memory may be dropped while work on it is still queued.
    The pool holds less than four times the most that was in use at once.
    """

    def __init__(self, stream: Stream) -> None:
        require_instance("stream", stream, Stream)
        self._engine, self._queue = stream.engine, queue_of(stream, backend_of(stream.engine))
        self._idle: list[Buffer] = []
        """The least recently used first."""
        self._lent: dict[Buffer, int] = {}
        """With the bytes that were asked for."""
        self._returned: list[Buffer] = []
        """The collector adds to it at any moment, so it is kept apart from the two above."""
        self._peak = 0
        self._lock = threading.Lock()

    @property
    def nbytes(self) -> int:
        """All that the pool has allocated, in use or not."""
        with self._lock:
            return sum(buffer.size for buffer in (*self._idle, *self._lent))

    def memory(self, desc: MemoryDesc) -> Memory:
        """Like `Memory(engine, desc)`: it holds arbitrary values, and zeros in any padding."""
        return self.memories(desc)[0]

    def memories(self, *descs: MemoryDesc) -> list[Memory]:
        """One memory for each of `descs`, side by side in one buffer and aligned for any kernel."""
        offsets, size = [], 0
        for desc in descs:
            check_storable(self._engine, desc)
            offsets.append(size)
            size += round_up(storage_bytes(desc), _ALIGNMENT)
        with self._lock:
            buffer = self._take(max(size, _ALIGNMENT))
        loan = copy.copy(buffer)
        weakref.finalize(loan, self._returned.append, buffer)
        if size and any(layout_of(desc).is_padded for desc in descs):
            self._queue.write(loan, np.zeros(size, np.uint8), [Rectangle(0, 0, size)], True)
        return [memory_over(self._engine, d, loan, o) for d, o in zip(descs, offsets, strict=True)]

    def release(self) -> None:
        """Frees the buffers that are not in use."""
        with self._lock:
            self._collect()
            self._idle.clear()
            self._peak = 0

    def _collect(self) -> None:
        for _ in range(len(self._returned)):
            buffer = self._returned.pop(0)
            # The caller may still hold `memory.buffer`, to which pyopencl allows no weak reference.
            if buffer.owner is not None and sys.getrefcount(buffer.owner) > 2:
                self._returned.append(buffer)
            else:
                self._idle.append(buffer)
                del self._lent[buffer]

    def _take(self, size: int) -> Buffer:
        self._collect()
        fitting = (buffer for buffer in self._idle if size <= buffer.size <= size * _MAX_OVERSIZE)
        if buffer := min(fitting, key=lambda buffer: buffer.size, default=None):
            self._idle.remove(buffer)
        else:
            buffer = self._grow(size)
        self._lent[buffer] = size
        return buffer

    def _grow(self, size: int) -> Buffer:
        backend = self._queue.backend
        # Sizes step by an eighth of a power of two, so that a slowly growing one is mostly reused.
        capacity = max(
            size, min(round_up(size, 1 << size.bit_length() - 4), backend.max_allocation)
        )
        peak = max(self._peak, sum(self._lent.values()) + size)
        held = capacity + sum(buffer.size for buffer in (*self._idle, *self._lent))
        while self._idle and held > peak * _MAX_HELD:
            held -= self._idle.pop(0).size
        try:
            buffer = backend.allocate(capacity, "a pool's memory")
        except DeviceError:
            self._idle.clear()
            buffer = backend.allocate(capacity, "a pool's memory")
        self._peak = peak
        return buffer


Pool = MemoryPool
