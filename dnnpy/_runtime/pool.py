"""Temporaries without an allocation for each."""

import pyopencl as cl

from .._core.dtypes import byte_count
from .._core.extents import round_up
from .._core.memory_desc import MemoryDesc, layout_of
from .engine import Stream, require_instance
from .memory import Memory, _check_storable
from .opencl.devices import device_errors

_ALIGNMENT = 256


class Pool:
    """Memories for use on one stream. When the last view of one is dropped, its buffer is reused.

    Work on a stream runs in order, so a memory may be dropped while work on it is still queued.
    """

    def __init__(self, stream: Stream) -> None:
        import pyopencl.tools  # Slow to import, and only needed here.

        require_instance("stream", stream, Stream)
        self._stream = stream
        self._buffers = pyopencl.tools.MemoryPool(pyopencl.tools.ImmediateAllocator(stream.queue))

    @property
    def nbytes(self) -> int:
        """All that the pool has allocated, in use or not."""
        return self._buffers.managed_bytes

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
        with device_errors(f"taking {size} bytes from a pool"):
            buffer = self._buffers.allocate(max(size, _ALIGNMENT))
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
        self._buffers.free_held()
