"""An NVIDIA GPU under the CUDA driver."""

import contextlib
import weakref
from collections.abc import MutableMapping, Sequence
from typing import Any

import attrs

from ..._core.dlpack import CUDA
from ..._core.errors import DeviceError, InvalidArguments
from ..._core.extents import as_integer
from ..._core.host_layout import Bytes
from ..._core.lru import LruCache
from ..._core.transfer import Rectangle
from ..interface import LAUNCH_LOCK, Backend, Buffer, Pending, Storage, queue_behind
from ..opencl.compiler import compile_to_binary
from ..opencl.devices import facts_of, nvidia_device, parse_selector
from ..programs import ProgramText
from .context import checked, driver, gpu_names, primary_context
from .program import CudaProgram
from .queue import (
    LEGACY_STREAM,
    CudaEvent,
    CudaQueue,
    copy_rectangle,
    hold_back,
    hold_until,
    release_retired,
)

_PER_THREAD_STREAM = 2
_ALIGNMENT = 256
_REMEMBERED_STREAMS = 64


class CudaBackend(Backend):
    runtime = "CUDA"

    def __init__(self, selector: str) -> None:
        names = gpu_names()
        ordinal = _find_gpu(selector, names)
        self._context = context = primary_context(ordinal)
        device = nvidia_device(names[ordinal], context.attribute("PCI_BUS_ID"))
        facts = attrs.evolve(
            facts_of(device),
            compute_units=context.attribute("MULTIPROCESSOR_COUNT"),
            dynamic_shared=context.attribute("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN"),
        )
        size = checked("a query", driver.cuDeviceTotalMem(ordinal))
        super().__init__(device, facts, context.id, size)
        self._transfers = CudaQueue(self, context)
        self._queues: MutableMapping[int, CudaQueue] = weakref.WeakValueDictionary()
        self._adopted: LruCache[CudaQueue] = LruCache(_REMEMBERED_STREAMS)
        """A caller may adopt its stream anew for each call; the workspace must outlive that."""
        self._reserved = (0, 0)

    def new_queue(self) -> CudaQueue:
        return self._register(CudaQueue(self, self._context))

    def adopt_queue(self, stream: Any) -> CudaQueue:
        handle = stream_handle(stream)
        queue = self._queues.get(handle)
        if queue is None:
            if handle != LEGACY_STREAM:
                context = self._context.call("adopting a stream", driver.cuStreamGetCtx, handle)
                if int(context) != self._context.id:
                    raise InvalidArguments(
                        f"stream is not in the primary context of gpu:{self._context.ordinal}, "
                        "which is the engine's"
                    )
            queue = self._register(CudaQueue(self, self._context, handle, owner=stream))
        return self._adopted.put(handle, queue)

    def reserve(self, scratch_bytes: int, split_k_bytes: int) -> None:
        """A bound call may first meet a stream during a capture, and must not allocate then."""
        with LAUNCH_LOCK:
            needs = max(scratch_bytes, self._reserved[0]), max(split_k_bytes, self._reserved[1])
            if needs != self._reserved:
                for queue in list(self._queues.values()):
                    queue.workspace(*needs)
                self._reserved = needs

    def is_capturing(self) -> bool:
        with LAUNCH_LOCK:
            return any(queue.is_capturing() for queue in list(self._queues.values()))

    def _register(self, queue: CudaQueue) -> CudaQueue:
        with LAUNCH_LOCK:
            queue.workspace(*self._reserved)
            return self._queues.setdefault(queue.id, queue)

    def compile(self, text: ProgramText) -> CudaProgram:
        return self.load(text, compile_to_binary(self.device, text))

    def load(self, text: ProgramText, binary: bytes) -> CudaProgram:
        return CudaProgram(self._context, binary, self.facts.nvidia_sm)

    def _new_buffer(self, nbytes: int, action: str) -> Buffer:
        release_retired()
        address = int(self._context.call(action, driver.cuMemAlloc, nbytes))
        buffer = Buffer(address, nbytes, Storage.of((CUDA, address)), address)
        # The driver waits for the device before it frees.
        self._context.destroy_with(buffer, driver.cuMemFree, address)
        return buffer

    def upload(self, buffer: Buffer, raw: Bytes) -> None:
        self._transfers.write(buffer, raw, [Rectangle(0, 0, raw.size)], blocks=True)

    def clear(self, buffer: Buffer) -> None:
        arguments = buffer.handle, 0, buffer.size, self._transfers.id
        self._context.call("clearing a buffer", driver.cuMemsetD8Async, *arguments)
        self._transfers.finish()

    def read(self, buffer: Buffer, raw: Bytes, parts: Sequence[Rectangle]) -> None:
        """Like cudaMemcpy, it follows the default stream, where torch works and replays graphs."""
        self.wait_for_writes(buffer.storage)
        with self._context.current():
            for part in parts:
                copy_rectangle(LEGACY_STREAM, buffer.handle, raw.ctypes.data, part, False)
            checked("reading a memory", driver.cuStreamSynchronize(LEGACY_STREAM))

    def check_event(self, event: object) -> None:
        if not isinstance(event, CudaEvent):
            raise InvalidArguments(
                f"wait_for holds {event!r}: under CUDA it takes what dnnpy's calls return there"
            )

    def _unfinished(self, write: Pending) -> Pending | None:
        return None if _queue(write).is_idle() else write

    @property
    def dlpack_device(self) -> tuple[int, int]:
        return CUDA, self._context.ordinal

    def address_of(self, buffer: Buffer) -> int:
        return int(buffer.handle)

    def hand_over(self, storage: Storage, stream: int) -> None:
        """Makes another library's stream wait for the work that writes `storage`."""
        with LAUNCH_LOCK:
            writers = [_queue(write) for write in self.unfinished_writes(storage)]
        hold_back(self._context, stream, [queue.mark() for queue in writers if queue.id != stream])

    def borrow(
        self, address: int, nbytes: int, owner: object, is_immutable: bool
    ) -> tuple[Buffer, int]:
        release_retired()
        which = driver.CUpointer_attribute.CU_POINTER_ATTRIBUTE_RANGE_START_ADDR
        start = self._context.call("finding a tensor", driver.cuPointerGetAttribute, which, address)
        offset = address % _ALIGNMENT
        buffer = Buffer(
            address - offset, offset + nbytes, Storage.of((CUDA, int(start))), address - offset,
            is_immutable=is_immutable, is_borrowed=True,
        )  # fmt: skip
        weakref.finalize(buffer, _outlast_work, buffer.storage, owner).atexit = False
        return buffer, offset

    def locate(self, address: int, nbytes: int) -> tuple[int, int]:
        return address, 0


def stream_handle(stream: Any) -> int:
    """Of a torch, CuPy or cuda.core stream, or of a handle as it is."""
    if hasattr(stream, "__cuda_stream__"):
        stream = stream.__cuda_stream__()[1]
    stream = getattr(stream, "cuda_stream", getattr(stream, "ptr", stream))
    handle = as_integer("stream", int(stream) if isinstance(stream, driver.CUstream) else stream)
    if handle == _PER_THREAD_STREAM:
        raise InvalidArguments(
            "stream=2 is another stream in each thread, and they cannot share a workspace: "
            "pass a stream of your own"
        )
    if not 0 <= handle < 2**64 or _PER_THREAD_STREAM < handle < 4096:
        raise InvalidArguments(f"stream={handle} is not the handle of a CUDA stream")
    return handle or LEGACY_STREAM


def _find_gpu(selector: str, names: Sequence[str]) -> int:
    word, index = parse_selector(selector)
    found = [i for i, name in enumerate(names) if word in ("gpu", "cuda") or word in name.lower()]
    if index >= len(found):
        known = ", ".join(f"gpu:{ordinal} ({name})" for ordinal, name in enumerate(names))
        raise DeviceError(f"device={selector!r} matches no CUDA device. There are: {known}")
    return found[index]


def _queue(write: Pending) -> CudaQueue:
    queue = queue_behind(write)
    assert isinstance(queue, CudaQueue)
    return queue


def _outlast_work(storage: Storage, owner: object) -> None:
    """A framework would give the bytes to its next tensor while our streams still use them."""
    with contextlib.suppress(DeviceError):
        queues = [_queue(write) for write in list(storage.writes.values())]
        hold_until([q.mark() for q in queues if not (q.is_idle() or q.is_capturing())], owner)
