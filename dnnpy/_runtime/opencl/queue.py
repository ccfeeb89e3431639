"""An OpenCL command queue.

An event costs an H200 2 µs of device time per launch, and pyopencl always asks for one. So most
launches call the driver's clEnqueueNDRangeKernel through ctypes.
"""

import collections
import ctypes
import functools
import time
from collections.abc import Callable, Sequence
from typing import Any

import pyopencl as cl

from ..._core.errors import DeviceError
from ..._core.host_layout import Bytes
from ..._core.transfer import Rectangle
from ..failures import driver_error
from ..interface import Backend, Buffer, Launch, Queue, Workspace
from .devices import device_errors
from .program import SizedKernel

_ENQUEUE_ND_RANGE_KERNEL = 59
"""Its place in the cl_khr_icd dispatch table, to which the first word of every handle points."""

_never_released: dict[int, cl.CommandQueue] = {}
"""Intel's CPU runtime deadlocks if its worker thread is the last to hold an out-of-order queue."""


class OpenClQueue(Queue):
    def __init__(self, backend: Backend, queue: cl.CommandQueue) -> None:
        super().__init__(backend, queue.int_ptr)
        self.given = queue
        # A reference of our own, since the driver is handed the bare address.
        self._queue = cl.CommandQueue.from_int_ptr(queue.int_ptr)
        properties = cl.command_queue_properties
        self._out_of_order = bool(queue.properties & properties.OUT_OF_ORDER_EXEC_MODE_ENABLE)
        if self._out_of_order and backend.facts.kind == "cpu" and "Intel" in backend.facts.platform:
            _never_released[queue.int_ptr] = self._queue
        self._profiles = bool(queue.properties & properties.PROFILING_ENABLE)
        self.launch_eventless = None if self._out_of_order else _launcher(queue)
        """Takes `launch_arguments`, and returns OpenCL's status."""
        self._writes: collections.deque[cl.Event] = collections.deque()
        """pyopencl's event holds the host array, and blocks if it is dropped too soon."""

    def run(
        self, launches: Sequence[Launch], workspace: Workspace | None, wait_for: Sequence[cl.Event]
    ) -> cl.Event:
        try:
            if not (launches and self.launch_eventless):
                return self._run_with_events(launches, wait_for)[-1]
            last = launches[-1]
            for launch in launches:
                sized, handles, values = launch
                kernel = sized.kernels.shared
                kernel.set_args(*handles, values)
                if launch is last or wait_for:
                    event = cl.enqueue_nd_range_kernel(
                        self._queue, kernel, sized.global_size, sized.local_size, None, wait_for
                    )
                    wait_for = ()
                elif status := self.launch_eventless(*sized.eventless):
                    raise launch_failure(status)
            return event
        except cl.Error as error:
            raise _launch_error(error) from error

    def prepare(
        self, launches: Sequence[Launch], workspace: Workspace | None, is_step: bool
    ) -> Callable[[], None]:
        if not self.launch_eventless:
            return functools.partial(self.run, launches, workspace, ())  # type: ignore[return-value]
        try:
            return _OwnKernels(launches, self.launch_eventless).enqueue
        except cl.Error as error:
            raise _launch_error(error) from error

    def time(self, launches: Sequence[Launch], workspace: Workspace | None) -> float:
        with device_errors("a launch"):
            self._queue.finish()
            start = time.perf_counter()
            events = self._run_with_events(launches, ())
            events[-1].wait()
            if self._profiles and launches:
                return sum(event.profile.end - event.profile.start for event in events) * 1e-9
            return time.perf_counter() - start

    def wait_for(self, events: Sequence[cl.Event]) -> None:
        with device_errors("waiting for events"):
            cl.enqueue_barrier(self._queue, wait_for=events)

    def mark(self) -> cl.Event:
        with device_errors("queuing a marker"):
            marker = cl.enqueue_marker(self._queue)
            self._queue.flush()
        return marker

    def finish(self) -> None:
        with device_errors("waiting for the stream"):
            self._queue.finish()

    def write(
        self, buffer: Buffer, raw: Bytes, parts: Sequence[Rectangle], blocks: bool
    ) -> cl.Event:
        with device_errors("writing a memory"):
            self._keep_order()
            events = copy_rectangles(self._queue, buffer.handle, raw, parts, to_device=True)
            done = events[0] if len(events) == 1 else cl.enqueue_marker(self._queue)
            if blocks:
                done.wait()
                return done
            while self._writes and is_complete(self._writes[0]):
                self._writes.popleft()
            self._writes += events
            self._queue.flush()
            return cl.Event.from_int_ptr(done.int_ptr)

    def _run_with_events(
        self, launches: Sequence[Launch], wait_for: Sequence[cl.Event]
    ) -> list[cl.Event]:
        """The last event covers the earlier work on the queue too, even with no launches."""
        if wait_for:
            cl.enqueue_barrier(self._queue, wait_for=wait_for)
        events = []
        for sized, handles, values in launches:
            self._keep_order()
            kernel = sized.kernels.shared
            kernel.set_args(*handles, values)
            sizes = sized.global_size, sized.local_size
            events.append(cl.enqueue_nd_range_kernel(self._queue, kernel, *sizes))
        return events or [cl.enqueue_marker(self._queue)]

    def _keep_order(self) -> None:
        if self._out_of_order:
            cl.enqueue_barrier(self._queue)


class _OwnKernels:
    """Kernel objects whose arguments stay set."""

    def __init__(self, launches: Sequence[Launch], launch_eventless: Callable[..., int]) -> None:
        self._taken: list[tuple[SizedKernel, cl.Kernel]] = []
        self._enqueues = []
        for sized, handles, values in launches:
            self._taken.append((sized, kernel := sized.kernels.take()))
            kernel.set_args(*handles, values)
            handle = ctypes.c_void_p.from_param(kernel.int_ptr)
            self._enqueues.append(functools.partial(launch_eventless, handle, *sized.eventless[1:]))

    def enqueue(self) -> None:
        for enqueue in self._enqueues:
            if status := enqueue():
                raise launch_failure(status)

    def __del__(self) -> None:
        for sized, kernel in self._taken:
            sized.kernels.give_back(kernel)


def copy_rectangles(
    queue: cl.CommandQueue,
    buffer: cl.Buffer,
    raw: Bytes,
    parts: Sequence[Rectangle],
    to_device: bool,
) -> list[cl.Event]:
    events, size = [], buffer.size
    for part in parts:
        # NVIDIA's driver wants the gap after the last row inside the buffer too.
        overhangs = part.start + part.rows * part.pitch > size
        for piece in part.split_off_last_row() if overhangs else [part]:
            events.append(_copy_rectangle(queue, buffer, raw, piece, to_device))
    return events


def _copy_rectangle(
    queue: cl.CommandQueue, buffer: cl.Buffer, raw: Bytes, part: Rectangle, to_device: bool
) -> cl.Event:
    where: dict[str, Any]
    if part.rows == 1:
        raw = raw[part.host_start : part.host_start + part.width]
        where = {"dst_offset" if to_device else "src_offset": part.start}
    else:
        where = {
            "buffer_origin": (part.start, 0),
            "host_origin": (part.host_start, 0),
            "region": (part.width, part.rows),
            "buffer_pitches": (part.pitch,),
            "host_pitches": (part.host_pitch,),
        }
    ends: Any = (buffer, raw) if to_device else (raw, buffer)
    event: cl.Event = cl.enqueue_copy(queue, *ends, is_blocking=False, **where)
    return event


def is_complete(event: cl.Event) -> bool:
    return event.command_execution_status == cl.command_execution_status.COMPLETE


def launch_failure(status: int) -> DeviceError:
    name = cl.status_code.to_string(status, "status %d")  # type: ignore[operator]
    is_memory = status == cl.status_code.MEM_OBJECT_ALLOCATION_FAILURE
    return driver_error("a launch", f"clEnqueueNDRangeKernel failed: {name}", is_memory)


def _launcher(queue: cl.CommandQueue) -> Callable[..., int] | None:
    """None for a driver with no dispatch table, such as Apple's."""
    if "cl_khr_icd" not in queue.device.platform.extensions:
        return None
    table = ctypes.cast(queue.int_ptr, ctypes.POINTER(ctypes.POINTER(ctypes.c_void_p)))[0]
    # It keeps the GIL, as pyopencl's does. Declared argument types would double its cost.
    function = ctypes.PYFUNCTYPE(ctypes.c_int)(table[_ENQUEUE_ND_RANGE_KERNEL])
    return functools.partial(function, ctypes.c_void_p.from_param(queue.int_ptr))


def _launch_error(error: cl.Error) -> DeviceError:
    return driver_error("a launch", error, isinstance(error, cl.MemoryError))
