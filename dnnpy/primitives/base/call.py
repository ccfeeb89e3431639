"""The launches for one set of shapes, and how they are queued."""

import pickle
import sqlite3
import struct
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyopencl as cl

from ..._codegen.kernel import MAILBOX
from ..._core.dtypes import DType
from ..._core.errors import DeviceError, InvalidArguments
from ..._core.extents import Dims
from ..._runtime.engine import Stream
from ..._runtime.opencl.devices import driver_error
from ..._runtime.opencl.launch import Pending, launch_failure
from ..._runtime.programs import BuildError
from ..._runtime.verbose import verbose, warn
from .arguments import Slot

Events = Sequence[cl.Event | Pending] | None
Ready = tuple[cl.Kernel, Dims, Dims]
"""A kernel with its arguments set, and its global and local size."""


class KernelPool:
    """Kernel objects for one entry point. pyopencl takes 250 µs to make one, so they are reused."""

    def __init__(self, program: cl.Program, entry: str) -> None:
        self._program, self._entry = program, entry
        self._spare: list[cl.Kernel] = []
        self.give_back = self._spare.append
        try:
            self.shared = self.take()
            """The one that `execute` uses, under LAUNCH_LOCK."""
        except cl.LogicError as error:
            raise BuildError(f"the driver cannot load {entry}: {error}") from None

    def take(self) -> cl.Kernel:
        if self._spare:
            return self._spare.pop()
        try:
            return self._make()
        except (OSError, sqlite3.Error, pickle.UnpicklingError, EOFError) as error:
            # pyopencl keeps its argument setters in a database, and stops if it cannot use that.
            warn(f"pyopencl's cache cannot be used, so it is turned off: {error}")
            cl._PYOPENCL_NO_CACHE = True
            return self._make()

    def _make(self) -> cl.Kernel:
        kernel = cl.Kernel(self._program, self._entry)
        # Told that the last argument is raw bytes, pyopencl sets the arguments ten times as fast.
        kernel.set_scalar_arg_dtypes([*[None] * (kernel.num_args - 1), np.dtype("V8")])
        return kernel


class SizedLaunch(NamedTuple):
    kernels: KernelPool
    global_size: Dims
    local_size: Dims
    eventless: tuple[Any, ...]
    """The shared kernel and the sizes, as `Stream._launch` takes them."""
    names: tuple[str, ...]
    pack: Callable[..., bytes]
    values: tuple[int, ...]
    scratch: Mapping[str, tuple[int, int]]
    """For each buffer in the scratchpad: its byte offset, and its elements' bits."""

    def set_arguments(self, kernel: cl.Kernel, slots: Mapping[str, Any]) -> None:
        buffers, bases = [], []
        for name in self.names:
            slot = slots[name]
            buffers.append(slot._handle)
            bases.append(slot._base)
        kernel.set_args(*buffers, self.pack(*bases, *self.values))


def packer(count: int) -> Callable[..., bytes]:
    return struct.Struct(f"={count}q").pack


class Call(NamedTuple):
    """Its methods run under LAUNCH_LOCK, and add the stream's buffers to `slots`."""

    launches: tuple[SizedLaunch, ...]
    scratch_bytes: int
    uses_stream_memory: bool
    numbers: tuple[tuple[str, DType], ...]
    """The arguments that are given as numbers."""
    recorded: tuple[str, ...]
    """The arguments whose storage must remember the call."""
    log: Callable[[float], None]

    def enqueue(
        self, stream: Stream, slots: dict[str, Any], scratchpad: Any, events: list[cl.Event] | None
    ) -> cl.Event:
        """The short way, for an in-order queue. Only the last launch makes an event."""
        assert stream._launch
        last = self.launches[-1]
        for launch in self.launches:
            if self.uses_stream_memory:
                slots.update(self._stream_slots(stream, launch, scratchpad))
            kernel = launch.kernels.shared
            launch.set_arguments(kernel, slots)
            if launch is last or events:
                event = cl.enqueue_nd_range_kernel(
                    stream.queue, kernel, launch.global_size, launch.local_size, None, events
                )
                events = None
            elif status := stream._launch(*launch.eventless):
                raise launch_failure(status)
        return event

    def set_up(
        self, stream: Stream, slots: dict[str, Any], scratchpad: Any, own: Sequence[cl.Kernel] = ()
    ) -> Iterator[Ready]:
        """Sets the arguments of the `own` kernels, or else of the shared ones, one at a time."""
        for index, launch in enumerate(self.launches):
            if self.uses_stream_memory:
                slots.update(self._stream_slots(stream, launch, scratchpad))
            kernel = own[index] if own else launch.kernels.shared
            launch.set_arguments(kernel, slots)
            yield kernel, launch.global_size, launch.local_size

    def enqueue_carefully(
        self, stream: Stream, launches: Iterable[Ready], wait_for: list[cl.Event] | None
    ) -> cl.Event:
        """Queues `launches` on any kind of queue, and logs their time if that is asked for."""
        queue, is_timed = stream.queue, verbose.profile_exec
        if is_timed:
            queue.finish()
        start = time.perf_counter()
        events = []
        for kernel, global_size, local_size in launches:
            if stream._out_of_order:
                cl.enqueue_barrier(queue)
            events.append(
                cl.enqueue_nd_range_kernel(queue, kernel, global_size, local_size, None, wait_for)
            )
            wait_for = None
        last = events[-1] if events else cl.enqueue_marker(queue, wait_for=wait_for)
        if is_timed:
            last.wait()
            seconds = time.perf_counter() - start
            if stream._profiles:
                seconds = sum(event.profile.end - event.profile.start for event in events) * 1e-9
            self.log(seconds * 1000)
        return last

    def _stream_slots(
        self, stream: Stream, launch: SizedLaunch, scratchpad: Any
    ) -> dict[str, Slot]:
        """The scratchpad is the caller's if it suffices, and else the stream's."""
        slots = {}
        if MAILBOX in launch.names:
            slots[MAILBOX] = Slot(stream._mailbox_buffer(), 0)
        if launch.scratch:
            if scratchpad and scratchpad._aligned and scratchpad.desc.nbytes >= self.scratch_bytes:
                buffer, start = scratchpad._handle, scratchpad._byte_range()[0]
            else:
                buffer, start = stream._scratch_buffer(self.scratch_bytes), 0
            for name, (offset, bits) in launch.scratch.items():
                slots[name] = Slot(buffer, (start + offset) * 8 // bits)
        return slots


def as_events(wait_for: Events, context: cl.Context) -> list[cl.Event]:
    if not isinstance(wait_for, Iterable):
        raise InvalidArguments(f"wait_for={wait_for!r} must be a list of events")
    events = [each.event() if isinstance(each, Pending) else each for each in wait_for]
    for event in events:
        if not isinstance(event, cl.Event):
            raise InvalidArguments(
                f"wait_for holds {event!r}: it takes pyopencl events and what bound calls return"
            )
        if event.get_info(cl.event_info.CONTEXT) != context:
            raise InvalidArguments("wait_for holds an event of another context")
    return events


def launch_error(error: cl.Error) -> DeviceError:
    return driver_error("a launch", error, isinstance(error, cl.MemoryError))
