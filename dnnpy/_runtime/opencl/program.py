"""OpenCL's programs and kernel objects."""

import ctypes
import math
import pickle
import sqlite3
from typing import Any, NamedTuple

import numpy as np
import pyopencl as cl

from ..._core.extents import Dims
from ..failures import BuildError
from ..programs import Function, Program
from ..verbose import warn
from .compiler import binary_of
from .devices import device_errors, has_nvidia_driver


class OpenClProgram(Program):
    def __init__(self, program: cl.Program, device: cl.Device) -> None:
        self._program, self._device = program, device

    def binary(self) -> bytes:
        return binary_of(self._program, self._device)

    def function(self, entry: str) -> "KernelPool":
        with device_errors("creating a kernel"):
            return KernelPool(self._program, entry, self._device)


class SizedKernel(NamedTuple):
    kernels: "KernelPool"
    global_size: Dims
    local_size: Dims
    eventless: tuple[Any, ...]
    """`launch_arguments` of the shared kernel."""


class KernelPool(Function):
    """Kernel objects for one entry point. pyopencl takes 250 µs to make one, so they are reused."""

    def __init__(self, program: cl.Program, entry: str, device: cl.Device) -> None:
        self._program, self._entry = program, entry
        self._spare: list[cl.Kernel] = []
        self.give_back = self._spare.append
        try:
            self.shared = self.take()
            """The one that `execute` uses, under LAUNCH_LOCK."""
        except cl.LogicError as error:
            raise BuildError(f"the driver cannot load {entry}: {error}") from None
        self._limit = work_group_limit(self.shared, device)
        which = cl.kernel_work_group_info.COMPILE_WORK_GROUP_SIZE
        sizes: Any = self.shared.get_work_group_info(which, device)
        if (required := math.prod(sizes)) > self._limit:
            raise BuildError(
                f"{entry} needs work-groups of {required}, but as built it allows {self._limit}"
            )

    def with_grid(
        self, global_size: Dims, local_size: Dims, buffers: int, values: int
    ) -> SizedKernel:
        if math.prod(local_size) > self._limit:  # A kernel that requires no size works with any.
            local_size = (
                math.gcd(local_size[0], 1 << self._limit.bit_length() - 1),
                *local_size[1:],
            )
        arguments = launch_arguments(self.shared, global_size, local_size)
        return SizedKernel(self, global_size, local_size, arguments)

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


def work_group_limit(kernel: cl.Kernel, device: cl.Device) -> int:
    """Registers can hold a kernel below the device's limit."""
    if has_nvidia_driver(device):  # It says 256 of every kernel, and builds each for its own size.
        return device.max_work_group_size
    return kernel.get_work_group_info(cl.kernel_work_group_info.WORK_GROUP_SIZE, device)


def launch_arguments(kernel: cl.Kernel, global_size: Dims, local_size: Dims) -> tuple[Any, ...]:
    """Those of clEnqueueNDRangeKernel, after the queue. The caller keeps `kernel` alive."""
    sizes = ctypes.c_size_t * len(global_size)
    grid = (ctypes.byref(sizes(*global_size)), ctypes.byref(sizes(*local_size)))
    handle = ctypes.c_void_p.from_param(kernel.int_ptr)
    return (handle, len(global_size), None, *grid, 0, None, None)
