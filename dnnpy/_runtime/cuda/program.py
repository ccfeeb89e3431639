"""CUDA's modules and kernels."""

import ctypes
import functools
import struct
from collections.abc import Sequence
from typing import Any

from ..._core.extents import Dims
from ..failures import BuildError
from ..programs import Function, Program
from .context import Context, driver, failure
from .ptx import FIRST_SM_WITH_DEPENDENT_LAUNCH, dynamic_shared_bytes, translate

_LOG_BYTES = 4096


class CudaProgram(Program):
    def __init__(self, context: Context, binary: bytes, sm: int) -> None:
        self._context, self._binary, self._sm = context, binary, sm
        self._module = _load_module(context, translate(binary, sm))

    def binary(self) -> bytes:
        return self._binary

    def function(self, entry: str) -> "CudaFunction":
        shared_bytes = dynamic_shared_bytes(self._binary, entry)
        with self._context.current():
            status, handle = driver.cuModuleGetFunction(self._module, entry.encode())
            if shared_bytes and not status:
                limit = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
                status = driver.cuFuncSetAttribute(handle, limit, shared_bytes)[0]
        if status:
            raise BuildError(f"the driver cannot load {entry}: {status.name}")
        return CudaFunction(handle, self._sm >= FIRST_SM_WITH_DEPENDENT_LAUNCH, shared_bytes)


class CudaFunction(Function):
    def __init__(self, handle: Any, may_start_early: bool, shared_bytes: int) -> None:
        self._handle, self._shared_bytes = handle, shared_bytes
        early = driver.CUlaunchAttribute()
        early.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        early.value.programmaticStreamSerializationAllowed = 1
        self._attributes = [early] if may_start_early else []

    def with_grid(
        self, global_size: Dims, local_size: Dims, buffers: int, values: int
    ) -> "SizedKernel":
        groups = [items // group for items, group in zip(global_size, local_size, strict=True)]
        config = driver.CUlaunchConfig()
        config.gridDimX, config.gridDimY, config.gridDimZ = (*groups, 1, 1)[:3]
        config.blockDimX, config.blockDimY, config.blockDimZ = (*local_size, 1, 1)[:3]
        config.sharedMemBytes = self._shared_bytes
        config.attrs, config.numAttrs = self._attributes, len(self._attributes)
        return SizedKernel(self, self._handle, config, buffers, values)


class SizedKernel:
    """What cuLaunchKernelEx takes. The driver copies it all, so it can be filled in again."""

    def __init__(
        self, function: CudaFunction, handle: Any, config: Any, buffers: int, values: int
    ) -> None:
        self._function, self.config = function, config
        self._stream: Any = None
        self._pack = struct.Struct(f"={buffers}Q{8 * values}s").pack_into
        self._bytes = ctypes.create_string_buffer(8 * (buffers + values))
        start = ctypes.addressof(self._bytes)
        self._pointers = (ctypes.c_void_p * (buffers + 1))(
            *range(start, start + 8 * buffers + 8, 8)
        )
        self.arguments = (config, handle, ctypes.addressof(self._pointers), 0)

    def fill(self, stream: Any, addresses: Sequence[int | None], values: bytes) -> None:
        if stream is not self._stream:
            self._stream = self.config.hStream = stream
        if None in addresses:
            addresses = [address or 0 for address in addresses]
        self._pack(self._bytes, 0, *addresses, values)

    def copy(self) -> "SizedKernel":
        c, buffers = self.config, len(self._pointers) - 1
        block = (c.blockDimX, c.blockDimY, c.blockDimZ)
        items = (c.gridDimX * block[0], c.gridDimY * block[1], c.gridDimZ * block[2])
        return self._function.with_grid(items, block, buffers, len(self._bytes) // 8 - buffers)


@functools.cache
def _load_module(context: Context, ptx: bytes) -> Any:
    """Modules are never unloaded, since a graph that the caller has captured may launch them."""
    log, option = bytearray(_LOG_BYTES), driver.CUjit_option
    options = [option.CU_JIT_ERROR_LOG_BUFFER, option.CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES]
    with context.current():
        status, module = driver.cuModuleLoadDataEx(ptx + b"\0", 2, options, [log, len(log)])
    if status == driver.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
        raise failure("loading a program", status)
    if status:
        text = log.partition(b"\0")[0].decode(errors="replace")
        raise BuildError(f"the CUDA driver refused a program: {status.name}\n{text}")
    return module
