"""Memory: a descriptor over a device buffer."""

import math
import operator
import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._core import dlpack, host_layout
from .._core.dtypes import as_dtype, byte_count
from .._core.errors import InvalidArguments, require_instance
from .._core.extents import as_integer
from .._core.memory_desc import VECTOR_BITS, MemoryDesc, layout_of, require_desc, with_axes
from .._core.transfer import Transfer
from .engine import Engine, backend_of, cuda_backend, engine_on, opencl_backend
from .interface import LAUNCH_LOCK, Buffer, Event, Pending
from .opencl.arrays import describe_array
from .stream import Stream, queue_of

_NO_STREAM = -1
"""With which DLPack's consumer asks for no ordering."""


class Placement:
    """Where a memory's elements lie, in the forms that a call needs."""

    __slots__ = ("aligned", "base", "buffer", "key", "nibbles", "slot", "storage")

    def __init__(self, desc: MemoryDesc, buffer: Buffer, offset: int, context_id: int) -> None:
        self.buffer, self.storage = buffer, buffer.storage
        bits, layout = desc.dtype.bits, layout_of(desc)
        self.base = base = offset * 8 // bits + desc.offset0
        """The index of the first element in the buffer."""
        self.slot = (buffer.handle, base)
        start = buffer.origin * 2 + base * bits // 4
        self.nibbles = (start, start + layout.span * bits // 4)
        """Where it starts and ends in the storage, in half bytes."""
        self.aligned = base * bits % VECTOR_BITS == 0
        flags = self.aligned + 2 * buffer.is_read_only + 4 * buffer.is_borrowed
        self.key = f"{layout.key}:{flags}:{context_id}"
        """Memories with one key take the same launches."""


class Memory:
    """A tensor on the device. A new one holds arbitrary values, and zeros in any padding."""

    def __init__(self, engine: Engine, desc: MemoryDesc) -> None:
        buffer = self._allocate(engine, desc)
        if layout_of(desc).is_padded:
            backend_of(engine).clear(buffer)

    @classmethod
    def from_numpy(cls, engine: Engine, array: Any, desc: MemoryDesc | None = None) -> "Memory":
        """Stores logical values in `desc`'s type and layout (default: the array's, row-major).

        `array` is anything that numpy reads, or a host DLPack tensor.
        """
        values = host_layout.as_array(array)
        if desc is None:
            desc = MemoryDesc(values.shape, as_dtype(values.dtype))
        memory = cls.__new__(cls)
        buffer = memory._allocate(engine, desc)
        values = memory._fitted(values)
        if layout_of(desc).is_row_major and not desc.offset0 and values.size:
            raw = host_layout.row_major_bytes(values)
        else:
            raw = np.zeros(buffer.size, np.uint8)
            if values.size:
                host_layout.scatter(values, desc, raw, desc.offset0)
        backend_of(engine).upload(buffer, raw)
        return memory

    @classmethod
    def from_buffer(
        cls, engine: Engine, desc: MemoryDesc, buffer: Any, offset: int = 0
    ) -> "Memory":
        """Lays `desc` over the caller's pyopencl buffer, `offset` bytes in. Nothing is copied."""
        check_storable(engine, desc)
        adopted = opencl_backend(engine, "Memory.from_buffer").adopt_buffer(buffer)
        return memory_over(engine, desc, adopted, as_integer("offset", offset))

    @classmethod
    def from_array(cls, array: Any, engine: Any = None) -> "Memory":
        """Views a pyopencl array, once the work pending on it is done. Nothing is copied.

        `engine` is optional, and may also come first, as in the other constructors.
        """
        if isinstance(array, Engine):
            array, engine = engine, array
        desc = describe_array(array)
        engine = engine or engine_on(array.context, array.queue and array.queue.device)
        if array.base_data is None:
            return cls(engine, desc)
        array.finish()
        return cls.from_buffer(engine, desc, array.base_data, array.offset)

    @classmethod
    def from_dlpack(cls, engine: Engine, tensor: Any, *, stream: Stream | None = None) -> "Memory":
        """Views a CUDA tensor, or on a CPU device a host tensor. Nothing is copied.

        It waits for the work that writes the tensor. Given `stream`, only that stream waits.
        """
        require_instance("engine", engine, Engine)
        backend = backend_of(engine)
        ours, theirs = backend.dlpack_device, dlpack.device_of(tensor)
        if theirs != ours:
            raise dlpack.NotShareable(
                f"tensor is on {dlpack.device_name(theirs)}, but the engine works on "
                f"{dlpack.device_name(ours)}: move it, or copy it with Memory.from_numpy"
            )
        torch = sys.modules.get("torch")
        if is_torch := torch is not None and isinstance(tensor, torch.Tensor):
            if tensor.is_neg():
                raise dlpack.NotShareable("tensor is negated lazily: pass tensor.resolve_neg()")
            tensor = tensor.detach()
        queue = None if stream is None else queue_of(stream, backend)
        if ours[0] == dlpack.CPU:
            borrowed = dlpack.borrow(tensor, None)
        elif queue:
            borrowed = dlpack.borrow(tensor, queue.id)
        else:
            # On torch's own stream, which it may be capturing, nothing has to cross over.
            meeting = torch.cuda.current_stream(ours[1]) if torch and is_torch else 0
            cuda_queue = cuda_backend(engine, "a CUDA tensor").adopt_queue(meeting)
            borrowed = dlpack.borrow(tensor, cuda_queue.id)
            if not cuda_queue.is_capturing():
                cuda_queue.finish()
        desc = borrowed.desc
        if not (nbytes := byte_count(desc.dtype, layout_of(desc).span)):
            return cls(engine, desc)
        if borrowed.address * 8 % desc.dtype.bits:
            raise dlpack.NotShareable(f"tensor's address is not a multiple of {desc.dtype}'s size")
        place = backend.borrow(borrowed.address, nbytes, borrowed.capsule, borrowed.is_read_only)
        return memory_over(engine, desc, *place)

    def view(self, desc: MemoryDesc, offset: int = 0) -> "Memory":
        """Lays `desc` over the same bytes, `offset` bytes after this memory's first element.

        A `desc` with an `offset0` is taken to come from `.desc`, and counts from where that does.
        """
        check_storable(self._engine, desc)
        offset = self._offset + as_integer("offset", offset)
        if not desc.offset0 and layout_of(desc).span:
            skipped, odd_bits = divmod(self._desc.offset0 * self._desc.dtype.bits, 8)
            offset += skipped
            if odd_bits and desc.dtype.bits > 4:
                raise InvalidArguments(f"{self} starts inside a byte, where {desc.dtype} cannot")
            if odd_bits:
                desc = with_axes(desc, layout_of(desc).axes, offset0=1)
        return memory_over(self._engine, desc, self._placement.buffer, offset)

    def submemory(self, dims: Sequence[int], offsets: Sequence[int]) -> "Memory":
        """A view of the part with extents `dims` that starts at `offsets`."""
        part, desc = Memory.__new__(Memory), self._desc.submemory(dims, offsets)
        part._attach(self._engine, desc, self._placement.buffer, self._offset)
        return part

    def numpy(self) -> NDArray[Any]:
        """The logical values, once the work that writes them is done."""
        desc = self._desc
        if not layout_of(desc).span:
            return np.zeros(desc.dims, desc.dtype.numpy)
        transfer = Transfer(desc, self._placement.base)
        return transfer.unpack(self._read(transfer))

    def write(self, stream: Stream, array: Any, *, blocking: bool = True) -> Event:
        """Replaces the logical values, after the work already on `stream`.

        With `blocking=False` it returns at once, and `array` may be changed straight away.
        """
        require_instance("stream", stream, Stream)
        if not isinstance(blocking, bool | np.bool_):
            raise InvalidArguments(f"blocking={blocking!r} must be True or False")
        backend = backend_of(stream.engine)
        if backend.context_id != backend_of(self._engine).context_id:
            raise InvalidArguments("stream belongs to another context than the memory")
        queue, place = queue_of(stream, backend), self._placement
        queue.refuse_while_recording("a write from the host")
        if place.buffer.is_immutable:
            raise InvalidArguments(f"{self} is over a tensor that its owner keeps read-only")
        values = self._fitted(host_layout.as_array(array))
        if not layout_of(self._desc).span:
            return queue.mark()
        transfer, old = Transfer(self._desc, place.base), None
        if transfer.shares_bytes:
            queue.finish()
            old = self._read(transfer)
        raw = transfer.pack(values, old)
        if blocking:
            return queue.write(place.buffer, raw, transfer.parts, True)
        if np.may_share_memory(raw, values):
            raw = raw.copy()
        with LAUNCH_LOCK:
            done = queue.write(place.buffer, raw, transfer.parts, False)
            if queue.id not in place.storage.writes:
                backend.unfinished_writes(place.storage)
            place.storage.writes[queue.id] = Pending(queue)
        return done

    @property
    def engine(self) -> Engine:
        return self._engine

    @property
    def desc(self) -> MemoryDesc:
        return self._desc

    @property
    def buffer(self) -> Any:
        """pyopencl's buffer."""
        opencl_backend(self._engine, "memory.buffer")
        return self._placement.buffer.owner

    @property
    def offset(self) -> int:
        """The bytes of `buffer` before the place where `desc` counts from."""
        return self._offset

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        if copy is False:
            raise InvalidArguments("numpy gets a memory's values only as a copy")
        return np.asarray(self.numpy(), dtype)

    def __dlpack_device__(self) -> tuple[int, int]:
        return backend_of(self._engine).dlpack_device

    def __dlpack__(
        self,
        *,
        stream: int | None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any:
        backend, place = backend_of(self._engine), self._placement
        device = backend.dlpack_device
        if copy or (dl_device is not None and tuple(dl_device) != device):
            raise dlpack.NotShareable("a memory is shared only where it lies: numpy() makes a copy")
        if device[0] == dlpack.CPU:
            backend.wait_for_writes(place.storage)
        elif stream != _NO_STREAM:
            cuda_backend(self._engine, "a stream").hand_over(place.storage, stream or 1)
        address = backend.address_of(place.buffer) + place.base * self._desc.dtype.bits // 8
        return dlpack.lend(
            self, self._desc, address, device, place.buffer.is_immutable, max_version
        )

    def __repr__(self) -> str:
        return f"<Memory {self.desc}>"

    def _allocate(self, engine: Engine, desc: MemoryDesc) -> Buffer:
        check_storable(engine, desc)
        buffer = backend_of(engine).allocate(storage_bytes(desc), desc)
        self._attach(engine, desc, buffer, 0)
        return buffer

    def _attach(self, engine: Engine, desc: MemoryDesc, buffer: Buffer, offset: int) -> None:
        self._engine, self._desc, self._offset = engine, desc, offset
        self._placement = Placement(desc, buffer, offset, backend_of(engine).context_id)

    def _fitted(self, values: NDArray[Any]) -> NDArray[Any]:
        dims, shape = self._desc.dims, values.shape
        if shape != dims and [n for n in shape if n != 1] != [n for n in dims if n != 1]:
            advice = f": pass np.reshape(array, {dims})" * (shape == (math.prod(dims),))
            raise InvalidArguments(f"array has shape {shape}, but the memory's is {dims}{advice}")
        return host_layout.convert(values, self._desc.dtype).reshape(dims)

    def _read(self, transfer: Transfer) -> host_layout.Bytes:
        raw = np.empty(transfer.nbytes, np.uint8)
        backend_of(self._engine).read(self._placement.buffer, raw, transfer.parts)
        return raw


placement_of: Callable[[Memory], Placement] = operator.attrgetter("_placement")


def memory_over(engine: Engine, desc: MemoryDesc, buffer: Buffer, offset: int) -> Memory:
    if offset < 0 or offset * 8 % desc.dtype.bits:
        raise InvalidArguments(
            f"offset={offset} must be a byte count of at least 0 that is a multiple of the "
            f"size of {desc.dtype}"
        )
    memory = Memory.__new__(Memory)
    memory._attach(engine, desc, buffer, offset)
    span = layout_of(desc).span
    end = byte_count(desc.dtype, memory._placement.base + span)
    if end > buffer.size and (span or offset > buffer.size):
        raise InvalidArguments(
            f"buffer has {buffer.size} bytes, but {desc} at offset={offset} needs {end}"
        )
    return memory


def storage_bytes(desc: MemoryDesc) -> int:
    return desc.nbytes + byte_count(desc.dtype, desc.offset0)


def check_storable(engine: Engine, desc: MemoryDesc) -> None:
    if isinstance(engine, MemoryDesc):
        raise InvalidArguments("the engine comes first, unlike in oneDNN: Memory(engine, desc)")
    require_instance("engine", engine, Engine)
    require_desc("desc", desc)
    if desc.is_any:
        raise InvalidArguments(f"{desc} has no layout yet: take it from the descriptor's .args")
    if layout_of(desc).is_runtime:
        raise InvalidArguments(f"{desc} has RUNTIME values: a memory needs the real ones")
