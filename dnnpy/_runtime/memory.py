"""Memory: a descriptor over a device buffer."""

import contextlib
import math
import threading
import weakref
from collections.abc import MutableMapping, Sequence
from typing import Any, ClassVar

import numpy as np
import pyopencl as cl
from numpy.typing import NDArray

from .._core import host_layout
from .._core.dtypes import as_dtype, byte_count
from .._core.errors import DeviceError, InvalidArguments
from .._core.extents import as_integer
from .._core.memory_desc import VECTOR_BITS, MemoryDesc, layout_of, require_desc
from .engine import Engine, Stream, require_instance
from .opencl.devices import device_errors
from .opencl.launch import LAUNCH_LOCK, Pending


class Storage:
    """What all memories over one allocation share."""

    _by_address: ClassVar[MutableMapping[int, "Storage"]] = weakref.WeakValueDictionary()
    _lock = threading.Lock()

    def __init__(self) -> None:
        self.writes: dict[int, cl.Event | Pending] = {}
        """Per queue, the last write (or use, of a borrowed buffer). Changes need LAUNCH_LOCK."""

    @classmethod
    def of(cls, buffer: cl.MemoryObjectHolder) -> "Storage":
        with cls._lock:
            return cls._by_address.setdefault(buffer.int_ptr, cls())

    def unfinished_writes(self) -> list[cl.Event]:
        """Forgets the others: each keeps its queue alive, and a server may make many streams."""
        events = {}
        for queue, write in self.writes.items():
            event = write.event() if isinstance(write, Pending) else write
            if event.command_execution_status != cl.command_execution_status.COMPLETE:
                events[queue] = event
        self.writes.clear()
        self.writes.update(events)
        return list(events.values())


class _Region:
    """A buffer or sub-buffer, and what the driver says of it."""

    def __init__(self, buffer: Any) -> None:
        self.buffer = buffer
        self.handle: Any = cl.MemoryObject.from_int_ptr(buffer.int_ptr)
        """A reference of our own, so that the caller's `buffer.release()` cannot crash a launch."""
        require_instance("buffer", self.handle, cl.Buffer)
        self.size: int = buffer.size
        flags = buffer.get_info(cl.mem_info.FLAGS)
        self.is_read_only = bool(flags & cl.mem_flags.READ_ONLY)
        self.is_borrowed = bool(flags & cl.mem_flags.USE_HOST_PTR)
        """Its bytes belong to a host array, which the driver does not keep alive."""
        self.parent = buffer.get_info(cl.mem_info.ASSOCIATED_MEMOBJECT)
        self.origin: int = 0 if self.parent is None else buffer.get_info(cl.mem_info.OFFSET)
        """Where it starts in the allocation."""
        self.storage = Storage.of(buffer if self.parent is None else self.parent)
        if self.is_borrowed:
            weakref.finalize(self, _outlast_work, self.storage, buffer)


def _outlast_work(storage: Storage, buffer: object) -> None:
    """Holds `buffer`, and so its host array, until the calls that use it are done."""
    with contextlib.suppress(DeviceError), device_errors("waiting for a memory's last use"):
        for call in list(storage.writes.values()):
            call.wait()


class Memory:
    """A tensor on the device. A new one holds arbitrary values, and zeros in any padding."""

    def __init__(self, engine: Engine, desc: MemoryDesc) -> None:
        self._allocate(engine, desc)
        if layout_of(desc).is_padded:
            self._upload(np.zeros(self.buffer.size, np.uint8))

    @classmethod
    def from_numpy(cls, engine: Engine, array: Any, desc: MemoryDesc | None = None) -> "Memory":
        """Stores logical values in `desc`'s type and layout (default: the array's, row-major).

        `array` is anything that numpy reads, or a host DLPack tensor.
        """
        values = host_layout.as_array(array)
        if desc is None:
            desc = MemoryDesc(values.shape, as_dtype(values.dtype))
        memory = cls.__new__(cls)
        memory._allocate(engine, desc)
        values = memory._fitted(values)
        if layout_of(desc).is_row_major and not desc.offset0 and values.size:
            memory._upload(host_layout.row_major_bytes(values))
            return memory
        raw = np.zeros(memory.buffer.size, np.uint8)
        if values.size:
            host_layout.scatter(values, desc, raw, desc.offset0)
        memory._upload(raw)
        return memory

    @classmethod
    def from_buffer(
        cls, engine: Engine, desc: MemoryDesc, buffer: cl.MemoryObjectHolder, offset: int = 0
    ) -> "Memory":
        """Lays `desc` over the caller's buffer, `offset` bytes in. Nothing is copied."""
        _check_storable(engine, desc)
        require_instance("buffer", buffer, cl.MemoryObjectHolder)
        with device_errors("adopting a buffer"):
            if buffer.get_info(cl.mem_info.CONTEXT) != engine.context:
                raise InvalidArguments(f"buffer belongs to another context than {engine}")
            return cls._over(engine, desc, _Region(buffer), as_integer("offset", offset))

    @classmethod
    def from_array(cls, array: Any, engine: Any = None) -> "Memory":
        """Views a pyopencl array, once the work pending on it is done. Nothing is copied.

        `engine` is optional, and may also come first, as in the other constructors.
        """
        import pyopencl.array  # Slow to import, and only needed here.

        if isinstance(array, Engine):
            array, engine = engine, array
        require_instance("array", array, pyopencl.array.Array)
        engine = engine or Engine.from_context(array.context, array.queue and array.queue.device)
        size = array.dtype.itemsize
        if any(stride % size for stride in array.strides):
            raise InvalidArguments(f"array strides {array.strides} are not whole elements")
        desc = MemoryDesc(array.shape, array.dtype, strides=[s // size for s in array.strides])
        if desc.dtype.bits == 4:
            raise InvalidArguments(f"an array of {array.dtype} is not packed: use from_buffer")
        if array.base_data is None:
            return cls(engine, desc)
        array.finish()
        return cls.from_buffer(engine, desc, array.base_data, array.offset)

    def view(self, desc: MemoryDesc, offset: int = 0) -> "Memory":
        """Lays `desc` over the same bytes: a reshape, a permutation or a submemory of `.desc`."""
        _check_storable(self._engine, desc)
        offset = self._offset + as_integer("offset", offset)
        return Memory._over(self._engine, desc, self._region, offset)

    def submemory(self, dims: Sequence[int], offsets: Sequence[int]) -> "Memory":
        """A view of the part with extents `dims` that starts at `offsets`."""
        part = Memory.__new__(Memory)
        part._attach(self._engine, self._desc.submemory(dims, offsets), self._region, self._offset)
        return part

    def numpy(self) -> NDArray[Any]:
        """The logical values, once the work that writes them is done."""
        desc = self._desc
        if not layout_of(desc).span:
            return np.zeros(desc.dims, desc.dtype.numpy)
        if layout_of(desc).is_row_major:
            return self._download().view(desc.dtype.numpy).reshape(desc.dims)
        return host_layout.gather(desc, self._download(), self._first_element())

    def write(self, stream: Stream, array: Any) -> cl.Event:
        """Replaces the logical values, after the work already on `stream`. It blocks till then."""
        require_instance("stream", stream, Stream)
        if stream.engine._context_id != self._engine._context_id:
            raise InvalidArguments("stream belongs to another context than the memory")
        desc, values = self._desc, self._fitted(host_layout.as_array(array))
        begin, end = self._byte_range()
        with device_errors("writing a memory"):
            if not layout_of(desc).span:
                return cl.enqueue_marker(stream.queue)
            if stream._out_of_order:
                stream.wait()
            if layout_of(desc).is_row_major:
                raw = host_layout.row_major_bytes(values)
            else:
                if (
                    layout_of(desc).is_dense
                    and (end - begin) * 8 == layout_of(desc).span * desc.dtype.bits
                ):
                    raw = np.empty(end - begin, np.uint8)
                else:
                    stream.wait()
                    raw = self._download()
                host_layout.scatter(values, desc, raw, self._first_element())
            return self._upload(raw, stream.queue, begin)

    @property
    def engine(self) -> Engine:
        return self._engine

    @property
    def desc(self) -> MemoryDesc:
        return self._desc

    @property
    def buffer(self) -> cl.Buffer:
        buffer: cl.Buffer = self._region.buffer
        return buffer

    @property
    def offset(self) -> int:
        """The bytes of `buffer` before the place where `desc` counts from."""
        return self._offset

    def __repr__(self) -> str:
        return f"<Memory {self.desc}>"

    def _allocate(self, engine: Engine, desc: MemoryDesc) -> None:
        _check_storable(engine, desc)
        size = desc.nbytes + byte_count(desc.dtype, desc.offset0)
        self._attach(engine, desc, _Region(engine._allocate(size, desc)), 0)

    @classmethod
    def _over(cls, engine: Engine, desc: MemoryDesc, region: _Region, offset: int) -> "Memory":
        if offset < 0 or offset * 8 % desc.dtype.bits:
            raise InvalidArguments(
                f"offset={offset} must be a byte count of at least 0 that is a multiple of the "
                f"size of {desc.dtype}"
            )
        memory = cls.__new__(cls)
        memory._attach(engine, desc, region, offset)
        end = memory._byte_range()[1]
        if end > region.size and (layout_of(desc).span or offset > region.size):
            raise InvalidArguments(
                f"buffer has {region.size} bytes, but {desc} at offset={offset} needs {end}"
            )
        return memory

    def _attach(self, engine: Engine, desc: MemoryDesc, region: _Region, offset: int) -> None:
        self._engine, self._desc, self._region, self._offset = engine, desc, region, offset
        self._storage = region.storage
        bits = desc.dtype.bits
        self._base = base = offset * 8 // bits + desc.offset0
        """The index of the first element in `buffer`."""
        self._handle = region.handle
        start = region.origin * 2 + base * bits // 4
        self._nibbles = (start, start + layout_of(desc).span * bits // 4)
        """Where it starts and ends in the allocation, in half bytes."""
        self._aligned = base * bits % VECTOR_BITS == 0
        flags = self._aligned + 2 * region.is_read_only + 4 * region.is_borrowed
        self._key = f"{layout_of(desc).key}:{flags}:{engine._context_id}"
        """Memories with one key take the same launches."""

    def _fitted(self, values: NDArray[Any]) -> NDArray[Any]:
        dims, shape = self._desc.dims, values.shape
        if shape != dims and [n for n in shape if n != 1] != [n for n in dims if n != 1]:
            advice = f": pass np.reshape(array, {dims})" * (shape == (math.prod(dims),))
            raise InvalidArguments(f"array has shape {shape}, but the memory's is {dims}{advice}")
        return host_layout.convert(values, self._desc.dtype).reshape(dims)

    def _byte_range(self) -> tuple[int, int]:
        dtype = self._desc.dtype
        return self._base * dtype.bits // 8, byte_count(
            dtype, self._base + layout_of(self._desc).span
        )

    def _first_element(self) -> int:
        """1 when a 4-bit tensor starts in the high half of its first byte, else 0."""
        return self._base * self.desc.dtype.bits % 8 // 4

    def _download(self) -> host_layout.Bytes:
        begin, end = self._byte_range()
        raw = np.empty(end - begin, np.uint8)
        with device_errors("reading a memory"):
            with LAUNCH_LOCK:
                writes = self._storage.unfinished_writes()
            for event in writes:
                event.wait()
            queue = self._engine._transfer_queue
            cl.enqueue_copy(queue, raw, self._handle, src_offset=begin)
        return raw

    def _upload(
        self, raw: host_layout.Bytes, queue: cl.CommandQueue | None = None, begin: int = 0
    ) -> cl.Event:
        queue = queue or self._engine._transfer_queue
        with device_errors("storing a memory"):
            event: cl.Event = cl.enqueue_copy(queue, self._handle, raw, dst_offset=begin)
            # A blocking write may return once `raw` is staged, before other queues can see it.
            event.wait()
        return event


def _check_storable(engine: Engine, desc: MemoryDesc) -> None:
    require_instance("engine", engine, Engine)
    require_desc("desc", desc)
    if desc.is_any:
        raise InvalidArguments(f"{desc} has no layout yet: take it from the descriptor's .args")
    if layout_of(desc).is_runtime:
        raise InvalidArguments(f"{desc} has RUNTIME values: a memory needs the real ones")
