"""Temporaries without an allocation for each."""

import functools
import threading
from typing import Any

import pyopencl as cl

from .._core.dtypes import byte_count
from .._core.extents import round_up
from .._core.memory_desc import MemoryDesc, layout_of
from .engine import Stream, require_instance
from .memory import Memory, _check_storable
from .opencl.devices import device_errors

_ALIGNMENT = 256
_MAX_OVERSIZE = 2
"""A buffer serves requests down to half its size, so that small ones tie up no large buffer."""
_MAX_HELD = 3.5
"""Times the peak in use."""


class _Bin:
    """The buffers of one size. pyopencl's pool takes each back when its last user drops it."""

    def __init__(self, buffers: Any, capacity: int) -> None:
        self.buffers, self.capacity = buffers, capacity
        self.least_request = capacity


class MemoryPool:
    """Memories for use on one stream. When the last view of one is dropped, its buffer is reused.

    Work on a stream runs in order, so a memory may be dropped while work on it is still queued.
    The pool holds less than four times the most that was in use at once.
    """

    def __init__(self, stream: Stream) -> None:
        import pyopencl.tools  # Slow to import, and only needed here.

        require_instance("stream", stream, Stream)
        self._stream = stream
        allocator = pyopencl.tools.ImmediateAllocator(stream.queue)
        self._new_buffers = functools.partial(pyopencl.tools.MemoryPool, allocator)
        self._bins: dict[int, _Bin] = {}  # by capacity, the least recently used first
        self._peak = 0
        self._lock = threading.RLock()

    @property
    def nbytes(self) -> int:
        """All that the pool has allocated, in use or not."""
        with self._lock:
            return sum(each.buffers.managed_bytes for each in self._bins.values())

    def memory(self, desc: MemoryDesc) -> Memory:
        """Like `Memory(engine, desc)`: it holds arbitrary values, and zeros in any padding."""
        return self.memories(desc)[0]

    def memories(self, *descs: MemoryDesc) -> list[Memory]:
        """One memory for each of `descs`, side by side in one buffer and aligned for any kernel."""
        stream, offsets, size = self._stream, [], 0
        for desc in descs:
            _check_storable(stream.engine, desc)
            offsets.append(size)
            size += round_up(desc.nbytes + byte_count(desc.dtype, desc.offset0), _ALIGNMENT)
        with device_errors(f"taking {size} bytes from a pool"), self._lock:
            buffer = self._take(max(size, _ALIGNMENT))
            memories = [
                Memory.from_buffer(stream.engine, desc, buffer, offset)
                for desc, offset in zip(descs, offsets, strict=True)
            ]
            if size and any(layout_of(desc).is_padded for desc in descs):
                if stream._out_of_order:
                    cl.enqueue_barrier(stream.queue)
                cl.enqueue_fill_buffer(stream.queue, buffer, bytes(4), 0, size).wait()
        return memories

    def release(self) -> None:
        """Frees the buffers that are not in use."""
        with self._lock:
            self._peak = 0
            self._shrink_to(0)

    def _take(self, size: int) -> Any:
        fits = (c for c in self._bins if size <= c <= size * _MAX_OVERSIZE)
        if not (capacity := min((c for c in fits if self._bins[c].buffers.held_blocks), default=0)):
            capacity = self._grow(size)
        chosen = self._bins[capacity] = self._bins.pop(capacity)
        chosen.least_request = min(chosen.least_request, size)
        return chosen.buffers.allocate(capacity)

    def _grow(self, size: int) -> int:
        """Makes room under the limit, adds an idle buffer, and returns its size."""
        buffers = self._new_buffers()
        capacity: int = buffers.alloc_size(buffers.bin_number(size))
        in_use = sum(b.buffers.active_blocks * b.least_request for b in self._bins.values())
        peak = max(self._peak, in_use + size)
        self._shrink_to(int(peak * _MAX_HELD) - capacity)
        chosen = self._bins.setdefault(capacity, _Bin(buffers, capacity))
        try:
            chosen.buffers.allocate(capacity)
        except cl.MemoryError:
            for each in self._bins.values():
                each.buffers.free_held()
            chosen.buffers.allocate(capacity)
        self._peak = peak
        return capacity

    def _shrink_to(self, nbytes: int) -> None:
        for capacity, each in list(self._bins.items()):
            if self.nbytes <= nbytes:
                break
            each.buffers.free_held()
            if not each.buffers.active_blocks:
                del self._bins[capacity]


Pool = MemoryPool
