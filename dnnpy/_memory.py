"""Memory: a descriptor over a device buffer."""

import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyopencl as cl
from numpy.typing import NDArray

from . import _host_layout
from ._dtypes import as_dtype, byte_count
from ._engine import Engine, Stream, device_errors, require_instance
from ._errors import InvalidArguments
from ._extents import as_integer
from ._memory_desc import MemoryDesc, require_desc

VECTOR_BITS = 128


class Storage:
    """What all memories over one allocation share."""

    def __init__(self, buffer: cl.MemoryObjectHolder) -> None:
        self._buffer = buffer  # While it lives, no other buffer gets its address.
        self.writes: dict[int, cl.Event] = {}
        """The last write from each queue."""

    @classmethod
    def of(cls, buffer: cl.MemoryObjectHolder) -> "Storage":
        return _storages.setdefault(buffer.int_ptr, cls(buffer))


_storages: weakref.WeakValueDictionary[int, Storage] = weakref.WeakValueDictionary()


class Memory:
    """A tensor on the device. A new one holds arbitrary values, and zeros in any padding."""

    def __init__(self, engine: Engine, desc: MemoryDesc) -> None:
        self._allocate(engine, desc)
        if desc._is_padded:
            self._upload(np.zeros(self.buffer.size, np.uint8))

    @classmethod
    def from_numpy(cls, engine: Engine, array: Any, desc: MemoryDesc | None = None) -> "Memory":
        """Stores logical values in `desc`'s type and layout (default: the array's, row-major).

        `array` is anything that numpy reads, or a host DLPack tensor.
        """
        values = _host_layout.as_array(array)
        if desc is None:
            desc = MemoryDesc(values.shape, as_dtype(values.dtype))
        memory = cls.__new__(cls)
        memory._allocate(engine, desc)
        raw = np.zeros(memory.buffer.size, np.uint8)
        values = memory._fitted(values)
        if values.size:
            _host_layout.scatter(values, desc, raw, desc.offset0)
        memory._upload(raw)
        return memory

    @classmethod
    def from_buffer(
        cls, engine: Engine, desc: MemoryDesc, buffer: cl.MemoryObjectHolder, offset: int = 0
    ) -> "Memory":
        """Lays `desc` over the caller's buffer, `offset` bytes in. Nothing is copied."""
        _check_storable(engine, desc)
        require_instance("buffer", buffer, cl.MemoryObjectHolder)
        offset = as_integer("offset", offset)
        if offset < 0 or offset * 8 % desc.dtype.bits:
            raise InvalidArguments(
                f"offset={offset} must be a byte count of at least 0 that is a multiple of the "
                f"size of {desc.dtype}"
            )
        if buffer.get_info(cl.mem_info.CONTEXT) != engine.context:
            raise InvalidArguments(f"buffer belongs to another context than {engine}")
        memory = cls.__new__(cls)
        memory._attach(engine, desc, buffer, offset)
        end, size = memory._byte_range()[1], buffer.size
        if desc._span and end > size:
            raise InvalidArguments(
                f"buffer has {size} bytes, but {desc} at offset={offset} needs {end}"
            )
        return memory

    @classmethod
    def from_array(cls, array: Any, engine: Engine | None = None) -> "Memory":
        """Views a pyopencl array, once the work pending on it is done. Nothing is copied."""
        import pyopencl.array  # Slow to import, and only needed here.

        require_instance("array", array, pyopencl.array.Array)
        engine = engine or Engine.from_context(array.context)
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
        return Memory.from_buffer(self.engine, desc, self.buffer, self.offset + offset)

    def submemory(self, dims: Sequence[int], offsets: Sequence[int]) -> "Memory":
        """A view of the part with extents `dims` that starts at `offsets`."""
        part = Memory.__new__(Memory)
        part._attach(
            self.engine, self.desc.submemory(dims, offsets), self.buffer, self.offset, self
        )
        return part

    def numpy(self) -> NDArray[Any]:
        """The logical values, once the work that writes them is done."""
        if not self.desc._span:
            return np.zeros(self.desc.dims, self.desc.dtype.numpy)
        return _host_layout.gather(self.desc, self._download(), self._first_element())

    def write(self, stream: Stream, array: Any) -> cl.Event:
        """Replaces the logical values, after the work already on `stream`. It blocks till then."""
        require_instance("stream", stream, Stream)
        if stream.engine._context_id != self.engine._context_id:
            raise InvalidArguments("stream belongs to another context than the memory")
        values = self._fitted(_host_layout.as_array(array))
        begin, end = self._byte_range()
        with device_errors("writing a memory"):
            if not self.desc._span:
                return cl.enqueue_marker(stream.queue)
            whole_bytes = (end - begin) * 8 == self.desc._span * self.desc.dtype.bits
            if self.desc._is_dense and whole_bytes and not stream._out_of_order:
                raw = np.empty(end - begin, np.uint8)
            else:
                stream.wait()
                raw = self._download()
            _host_layout.scatter(values, self.desc, raw, self._first_element())
            event: cl.Event = cl.enqueue_copy(stream.queue, self.buffer, raw, dst_offset=begin)
        return event

    @property
    def engine(self) -> Engine:
        return self._engine

    @property
    def desc(self) -> MemoryDesc:
        return self._desc

    @property
    def buffer(self) -> cl.Buffer:
        return self._buffer

    @property
    def offset(self) -> int:
        """The bytes of `buffer` before the place where `desc` counts from."""
        return self._offset

    def __repr__(self) -> str:
        return f"<Memory {self.desc}>"

    def _allocate(self, engine: Engine, desc: MemoryDesc) -> None:
        _check_storable(engine, desc)
        size = desc.nbytes + byte_count(desc.dtype, desc.offset0)
        self._attach(engine, desc, engine._allocate(size, desc), 0)

    def _attach(
        self, engine: Engine, desc: MemoryDesc, buffer: Any, offset: int, sibling: Any = None
    ) -> None:
        self._engine, self._desc, self._offset = engine, desc, offset
        self._buffer: cl.Buffer = buffer
        self._storage: Storage
        self._origin: int
        """Where `buffer` starts in the allocation: above 0 only for a sub-buffer."""
        if sibling is not None:
            self._storage, self._origin = sibling._storage, sibling._origin
        else:
            parent = buffer.get_info(cl.mem_info.ASSOCIATED_MEMOBJECT)
            self._storage = Storage.of(buffer if parent is None else parent)
            self._origin = 0 if parent is None else buffer.get_info(cl.mem_info.OFFSET)
        self._base = offset * 8 // desc.dtype.bits + desc.offset0
        """The index of the first element in `buffer`."""
        self._slot = (buffer, self._base)
        self._aligned = self._base * desc.dtype.bits % VECTOR_BITS == 0
        self._key = f"{desc._layout_key}{self._aligned}{engine._context_id}"
        """Memories with one key take the same launches."""

    def _fitted(self, values: NDArray[Any]) -> NDArray[Any]:
        dims = self.desc.dims
        if [n for n in values.shape if n != 1] != [n for n in dims if n != 1]:
            raise InvalidArguments(f"array has shape {values.shape}, but the memory's is {dims}")
        return _host_layout.convert(values, self.desc.dtype).reshape(dims)

    def _byte_range(self) -> tuple[int, int]:
        dtype = self.desc.dtype
        return self._base * dtype.bits // 8, byte_count(dtype, self._base + self.desc._span)

    def _first_element(self) -> int:
        """1 when a 4-bit tensor starts in the high half of its first byte, else 0."""
        return self._base * self.desc.dtype.bits % 8 // 4

    def _download(self) -> _host_layout.Bytes:
        begin, end = self._byte_range()
        raw = np.empty(end - begin, np.uint8)
        with device_errors("reading a memory"):
            for event in list(self._storage.writes.values()):
                event.wait()
            cl.enqueue_copy(self.engine._transfer_queue, raw, self.buffer, src_offset=begin)
        return raw

    def _upload(self, raw: _host_layout.Bytes) -> None:
        with device_errors(f"storing {self.desc}"):
            cl.enqueue_copy(self.engine._transfer_queue, self.buffer, raw)
            # A blocking write may return once `raw` is staged, before other queues can see it.
            self.engine._transfer_queue.finish()


def _check_storable(engine: Engine, desc: MemoryDesc) -> None:
    require_instance("engine", engine, Engine)
    require_desc("desc", desc)
    if desc.is_any:
        raise InvalidArguments(f"{desc} has no layout yet: take it from the descriptor's .args")
    if desc._is_runtime:
        raise InvalidArguments(f"{desc} has RUNTIME values: a memory needs the real ones")
