"""An OpenCL device in a context."""

import contextlib
import ctypes
import functools
import weakref
from collections.abc import MutableMapping, Sequence
from typing import Any

import numpy as np
import pyopencl as cl

from ..._core.dlpack import CPU, NotShareable
from ..._core.errors import DeviceError, InvalidArguments, require_instance
from ..._core.host_layout import Bytes
from ..._core.transfer import Rectangle
from ..interface import Backend, Buffer, Pending, Storage, queue_behind
from ..programs import ProgramText
from ..verbose import verbose
from .compiler import binary_of, build
from .devices import device_errors, facts_of, find_device, new_context
from .program import OpenClProgram
from .queue import OpenClQueue, copy_rectangles, is_complete

_PAGE = 4096
"""A CPU runtime may copy host memory that is aligned to less."""

_shared: MutableMapping[int, Buffer] = weakref.WeakValueDictionary()
"""Buffers by the host address that they have given out, so that they are known if it comes back."""


class OpenClBackend(Backend):
    runtime = "OpenCL"

    def __init__(self, context: cl.Context, device: cl.Device | None = None) -> None:
        require_instance("context", context, cl.Context)
        if device is not None and device not in context.devices:
            raise InvalidArguments(f"device={device} is not in the context")
        with device_errors("adopting a context"):
            device = device or context.devices[0]
            super().__init__(device, facts_of(device), context.int_ptr, device.max_mem_alloc_size)
            self.context = context
            self._transfers = cl.CommandQueue(context, device)
        self._over_pages = functools.lru_cache(maxsize=4096)(self._new_over_pages)

    @classmethod
    def on_new_context(cls, device: str | cl.Device) -> "OpenClBackend":
        if isinstance(device, str):
            device = find_device(device)
        cls.check_device(device)
        return cls(new_context(device, "creating a context"))

    @staticmethod
    def check_device(device: object) -> None:
        require_instance("device", device, cl.Device)

    def new_queue(self) -> OpenClQueue:
        profiling: Any = cl.command_queue_properties.PROFILING_ENABLE * verbose.profile_exec
        with device_errors("creating a queue"):
            return OpenClQueue(self, cl.CommandQueue(self.context, self.device, profiling))

    def adopt_queue(self, queue: cl.CommandQueue) -> OpenClQueue:
        require_instance("queue", queue, cl.CommandQueue)
        if queue.context != self.context or queue.device != self.device:
            raise InvalidArguments("queue is on another context or device than the engine")
        return OpenClQueue(self, queue)

    def adopt_buffer(self, given: Any) -> Buffer:
        require_instance("buffer", given, cl.MemoryObjectHolder)
        with device_errors("adopting a buffer"):
            if given.get_info(cl.mem_info.CONTEXT) != self.context:
                raise InvalidArguments("buffer belongs to another context than the engine")
            flags = given.get_info(cl.mem_info.FLAGS)
            parent = given.get_info(cl.mem_info.ASSOCIATED_MEMOBJECT)
            buffer = Buffer(
                # A reference of our own, so that the caller's `release()` cannot crash a launch.
                cl.MemoryObject.from_int_ptr(given.int_ptr),
                given.get_info(cl.mem_info.SIZE),
                Storage.of((given if parent is None else parent).int_ptr),
                0 if parent is None else given.get_info(cl.mem_info.OFFSET),
                owner=given,
                is_read_only=bool(flags & cl.mem_flags.READ_ONLY),
                is_borrowed=bool(flags & cl.mem_flags.USE_HOST_PTR),
            )
        require_instance("buffer", buffer.handle, cl.Buffer)
        if buffer.is_borrowed:
            weakref.finalize(buffer, _outlast_work, buffer.storage, given)
        return buffer

    def compile(self, text: ProgramText) -> OpenClProgram:
        program = build(self.context, self.device, text)
        if text.binary_edits:
            return self.load(text, text.edited(binary_of(program, self.device)))
        return OpenClProgram(program, self.device)

    def load(self, text: ProgramText, binary: bytes) -> OpenClProgram:
        return OpenClProgram(build(self.context, self.device, text, binary), self.device)

    def _new_buffer(self, nbytes: int, action: str) -> Buffer:
        with device_errors(action):
            made = cl.Buffer(self.context, cl.mem_flags.READ_WRITE, nbytes)
            handle = cl.MemoryObject.from_int_ptr(made.int_ptr)
        return Buffer(handle, nbytes, Storage.of(made.int_ptr), owner=made)

    def upload(self, buffer: Buffer, raw: Bytes) -> None:
        with device_errors("storing a memory"):
            # A blocking write may return once `raw` is staged, before other queues can see it.
            cl.enqueue_copy(self._transfers, buffer.handle, raw).wait()

    def clear(self, buffer: Buffer) -> None:
        with device_errors("clearing a buffer"):
            cl.enqueue_fill_buffer(self._transfers, buffer.handle, bytes(1), 0, buffer.size).wait()

    def read(self, buffer: Buffer, raw: Bytes, parts: Sequence[Rectangle]) -> None:
        with device_errors("reading a memory"):
            self.wait_for_writes(buffer.storage)
            cl.wait_for_events(copy_rectangles(self._transfers, buffer.handle, raw, parts, False))

    def check_event(self, event: object) -> None:
        if not isinstance(event, cl.Event):
            raise InvalidArguments(
                f"wait_for holds {event!r}: it takes pyopencl events and what bound calls return"
            )
        if event.get_info(cl.event_info.CONTEXT) != self.context:
            raise InvalidArguments("wait_for holds an event of another context")

    def _unfinished(self, write: cl.Event | Pending) -> cl.Event | None:
        event = queue_behind(write).mark() if isinstance(write, Pending) else write
        with device_errors("asking for an event's status"):
            return None if is_complete(event) else event

    @property
    def dlpack_device(self) -> tuple[int, int]:
        if self.facts.kind != "cpu":
            raise NotShareable(
                f"OpenCL's buffers on {self.facts.name} have no address that another library can "
                "use: take Engine(runtime='cuda') on an NVIDIA GPU, or copy through numpy"
            )
        return CPU, 0

    def address_of(self, buffer: Buffer) -> int:
        """On a CPU, mapping a buffer shows where it lies all the time."""
        with device_errors("mapping a buffer"):
            mapped: Any = cl.enqueue_map_buffer(
                self._transfers,
                buffer.handle,
                cl.map_flags.READ,
                0,
                (buffer.size,),
                np.dtype(np.uint8),
            )[0]
            mapped.base.release(self._transfers).wait()
        if not buffer.is_borrowed:
            _shared[mapped.ctypes.data] = buffer
        return int(mapped.ctypes.data)

    def borrow(
        self, address: int, nbytes: int, owner: object, is_immutable: bool
    ) -> tuple[Buffer, int]:
        handle, offset = self.locate(address, nbytes)
        # All borrowed host memory is one storage, counted by address.
        storage, origin = Storage.of(("host", self.context_id)), address - offset
        for start, ours in list(_shared.items()):
            if start <= address < start + ours.size:
                storage, origin = ours.storage, ours.origin + origin - start
        buffer = Buffer(
            handle, offset + nbytes, storage, origin, owner=handle,
            is_immutable=is_immutable, is_borrowed=True,
        )  # fmt: skip
        weakref.finalize(buffer, _outlast_work, storage, owner)
        return buffer, offset

    def locate(self, address: int, nbytes: int) -> tuple[cl.Buffer, int]:
        offset = address % _PAGE
        return self._over_pages(address - offset, offset + nbytes), offset

    def _new_over_pages(self, start: int, nbytes: int) -> cl.Buffer:
        """It holds no bytes of its own, so it serves whatever comes to lie there later."""
        flags = cl.mem_flags.READ_WRITE | cl.mem_flags.USE_HOST_PTR
        with device_errors("sharing host memory"):
            host: Any = (ctypes.c_char * nbytes).from_address(start)
            return cl.Buffer(self.context, flags, hostbuf=host)


def _outlast_work(storage: Storage, owner: object) -> None:
    """Holds `owner`, and so its host array, until the calls that use it are done."""
    with contextlib.suppress(DeviceError), device_errors("waiting for a memory's last use"):
        for call in list(storage.writes.values()):
            queue_behind(call).finish() if isinstance(call, Pending) else call.wait()
