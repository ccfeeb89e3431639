"""Launches that make no event, and the handle that stands in for one.

An event costs an H200 2 µs of device time per launch, and pyopencl always asks for one. So these
launches call the driver's clEnqueueNDRangeKernel through ctypes.
"""

import ctypes
import functools
import threading
from collections.abc import Callable
from typing import Any

import pyopencl as cl

from ..._core.errors import DeviceError
from ..._core.extents import Dims
from .devices import device_errors, driver_error

_ENQUEUE_ND_RANGE_KERNEL = 59
"""Its place in the cl_khr_icd dispatch table, to which the first word of every handle points."""

Enqueue = Callable[[], int]
"""Queues one launch, and returns OpenCL's status."""

LAUNCH_LOCK = threading.Lock()
"""Held from setting a kernel's arguments until a call's last launch is queued and recorded, because
threads share kernels, and the calls on a stream share its scratchpad."""


class Pending:
    """What a bound call returns: the work on its stream, up to the time when it is asked."""

    def __init__(self, queue: cl.CommandQueue) -> None:
        # A reference of our own, since the driver is handed the bare address.
        self._queue = cl.CommandQueue.from_int_ptr(queue.int_ptr)

    def wait(self) -> None:
        """Blocks until the call is done, and all that was queued on its stream since."""
        with device_errors("waiting for the stream"):
            self._queue.finish()

    def event(self) -> cl.Event:
        """A pyopencl event for the same work. dnnpy's `wait_for` takes the handle as it is."""
        with device_errors("queuing a marker"):
            marker = cl.enqueue_marker(self._queue)
            self._queue.flush()
        return marker


def launcher(queue: cl.CommandQueue) -> Callable[..., int] | None:
    """Takes `launch_arguments`. It is None for a driver with no dispatch table, such as Apple's."""
    if "cl_khr_icd" not in queue.device.platform.extensions:
        return None
    table = ctypes.cast(queue.int_ptr, ctypes.POINTER(ctypes.POINTER(ctypes.c_void_p)))[0]
    # It keeps the GIL, as pyopencl's does. Declared argument types would double its cost.
    function = ctypes.PYFUNCTYPE(ctypes.c_int)(table[_ENQUEUE_ND_RANGE_KERNEL])
    return functools.partial(function, ctypes.c_void_p.from_param(queue.int_ptr))


def launch_arguments(kernel: cl.Kernel, global_size: Dims, local_size: Dims) -> tuple[Any, ...]:
    """The caller keeps `kernel` alive."""
    sizes = ctypes.c_size_t * len(global_size)
    grid = (ctypes.byref(sizes(*global_size)), ctypes.byref(sizes(*local_size)))
    return (
        ctypes.c_void_p.from_param(kernel.int_ptr),
        len(global_size),
        None,
        *grid,
        0,
        None,
        None,
    )


def launch_failure(status: int) -> DeviceError:
    name = cl.status_code.to_string(status, "status %d")  # type: ignore[operator]
    is_memory = status == cl.status_code.MEM_OBJECT_ALLOCATION_FAILURE
    return driver_error("a launch", f"clEnqueueNDRangeKernel failed: {name}", is_memory)
