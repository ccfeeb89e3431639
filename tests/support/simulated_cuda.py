"""A stand-in for the CUDA driver, so that the runtime's own code runs with no GPU.

Device memory is host memory, and kernels run at once on a CPU's OpenCL runtime. It takes the real
bindings' structs, and refuses what the real driver refuses about contexts and captures.
"""

import ctypes
import itertools
import threading

import numpy as np
import pyopencl as cl
from cuda.bindings import driver

import dnnpy as dnn
from dnnpy._runtime.cuda import backend, context, program
from dnnpy._runtime.opencl.compiler import build
from dnnpy._runtime.programs import ProgramText

SUCCESS, RESULT = driver.CUresult.CUDA_SUCCESS, driver.CUresult
CONTEXT = 0x7000
RELAXED = driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
_NEED_NO_CONTEXT = ("cuInit", "cuDevice", "cuCtx", "cuThread")


class _Thread(threading.local):
    def __init__(self):
        self.contexts, self.mode = [], driver.CUstreamCaptureMode(0)


class SimulatedDriver:
    def __init__(self):
        self.device = dnn.Engine("cpu", runtime="opencl").device
        self.context = cl.Context([self.device])
        self.queue = cl.CommandQueue(self.context)
        self.thread, self.handles = _Thread(), itertools.count(0x10000, 0x100)
        self.allocations, self.captures, self.objects = {}, {}, {}
        self.busy = set()
        """Streams that claim to have work left."""
        self.calls = []

    def install(self, monkeypatch):
        for name in filter(lambda name: name.startswith("cu"), dir(self)):
            monkeypatch.setattr(driver, name, self._checked(name))
        monkeypatch.setattr(backend, "primary_context", context.Context)
        monkeypatch.setattr(backend, "nvidia_device", lambda name, bus: self.device)
        monkeypatch.setattr(program, "translate", lambda binary, sm: binary)
        own, destroy = driver.cuCtxPushCurrent, context.Context._destroy

        def destroy_while_installed(*arguments):
            """An object may outlive the stand-in, and must not reach the real bindings."""
            if driver.cuCtxPushCurrent is own:
                destroy(*arguments)

        monkeypatch.setattr(context.Context, "_destroy", destroy_while_installed)
        return self

    def _checked(self, name):
        method = getattr(self, name)

        def call(*arguments):
            self.calls.append(name)
            if not name.startswith(_NEED_NO_CONTEXT) and self.thread.contexts[-1:] != [CONTEXT]:
                return (RESULT.CUDA_ERROR_INVALID_CONTEXT, None)
            is_unsafe = name in ("cuMemAlloc", "cuMemFree", "cuStreamSynchronize", "cuStreamQuery")
            if is_unsafe and self.captures and self.thread.mode != RELAXED:
                return (RESULT.CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED, None)
            result = method(*arguments)
            return (result, None) if isinstance(result, RESULT) else (SUCCESS, result)

        return call

    def _new(self, value=None):
        self.objects[handle := next(self.handles)] = value
        return handle

    def _find(self, address):
        return next(s for s, a in list(self.allocations.items()) if s <= address < s + a.size)

    def _nothing(self, *arguments):
        pass

    cuInit = cuStreamWaitEvent = cuEventSynchronize = cuGraphDestroy = _nothing

    def cuDeviceGetCount(self):
        return 1

    def cuDeviceGetName(self, length, ordinal):
        return b"Simulated GPU\0 "

    def cuDeviceGetAttribute(self, which, ordinal):
        return self.device.max_compute_units

    def cuDeviceTotalMem(self, ordinal):
        return 2**33

    def cuDevicePrimaryCtxRetain(self, ordinal):
        return driver.CUcontext(CONTEXT)

    def cuCtxPushCurrent(self, handle):
        self.thread.contexts.append(int(handle))

    def cuCtxPopCurrent(self):
        return self.thread.contexts.pop()

    def cuCtxGetCurrent(self):
        return driver.CUcontext([0, *self.thread.contexts][-1])

    def cuThreadExchangeStreamCaptureMode(self, mode):
        before, self.thread.mode = self.thread.mode, mode
        return before

    def cuMemAlloc(self, size, flags=0):
        whole = np.full(size + 4096, 0xFF, np.uint8)
        array = whole[-whole.ctypes.data % 4096 :][:size]
        self.allocations[array.ctypes.data] = array
        return driver.CUdeviceptr(array.ctypes.data)

    def cuMemFree(self, address):
        self.allocations.pop(address)[:] = 0xFF

    cuMemHostAlloc, cuMemFreeHost = cuMemAlloc, cuMemFree

    def cuPointerGetAttribute(self, which, address):
        return self._find(address)

    def cuMemsetD8Async(self, address, value, size, stream):
        ctypes.memset(address, value, size)

    def cuMemcpyHtoDAsync(self, to, source, size, stream):
        ctypes.memmove(to, source, size)

    cuMemcpyDtoHAsync = cuMemcpyHtoDAsync

    def cuMemcpy2DAsync(self, copy, stream):
        to, source = (int(copy.dstDevice) or copy.dstHost, int(copy.srcDevice) or copy.srcHost)
        for row in range(copy.Height):
            ctypes.memmove(
                to + row * copy.dstPitch, source + row * copy.srcPitch, copy.WidthInBytes
            )

    def cuStreamCreate(self, flags):
        return driver.CUstream(self._new())

    def cuStreamDestroy(self, handle):
        del self.objects[int(handle)]

    cuEventDestroy = cuGraphExecDestroy = cuStreamDestroy

    def cuStreamGetCtx(self, stream):
        return driver.CUcontext(CONTEXT if int(stream) in self.objects else 0x9000)

    def cuStreamSynchronize(self, stream):
        self.busy.discard(int(stream))
        return (
            RESULT.CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED if int(stream) in self.captures else None
        )

    def cuStreamQuery(self, stream):
        return RESULT.CUDA_ERROR_NOT_READY if int(stream) in self.busy else None

    def cuEventCreate(self, flags):
        return self._new()

    def cuEventRecord(self, event, stream):
        self.objects[event] = int(stream)

    def cuEventQuery(self, event):
        return self.cuStreamQuery(self.objects[event])

    def cuEventElapsedTime(self, start, end):
        return 1.0

    def cuStreamBeginCapture(self, stream, mode=None):
        self.captures[int(stream)] = []

    def cuStreamIsCapturing(self, stream):
        return int(int(stream) in self.captures)

    def cuStreamEndCapture(self, stream):
        return self.captures.pop(int(stream))

    def cuGraphInstantiate(self, graph, flags):
        return self._new(graph)

    def cuGraphLaunch(self, handle, stream):
        if int(stream) in self.captures:
            return RESULT.CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED
        for launch in self.objects[handle]:
            launch()

    def cuModuleLoadDataEx(self, image, count, options, values):
        return build(self.context, self.device, ProgramText(""), image[:-1])

    def cuModuleGetFunction(self, module, name):
        try:
            return cl.Kernel(module, name.decode())
        except cl.LogicError:
            return RESULT.CUDA_ERROR_NOT_FOUND

    def cuLaunchKernelEx(self, config, kernel, parameters, extra):
        *pointers, struct = (ctypes.c_void_p * kernel.num_args).from_address(parameters)
        addresses = [ctypes.c_uint64.from_address(pointer).value for pointer in pointers]
        block = (config.blockDimX, config.blockDimY, config.blockDimZ)
        items = np.multiply(block, (config.gridDimX, config.gridDimY, config.gridDimZ)).tolist()
        values = ctypes.string_at(struct, self._struct_size(kernel, len(pointers)))

        def launch():
            kernel.set_args(*(buffers := [self._buffer(address) for address in addresses]), values)
            cl.enqueue_nd_range_kernel(self.queue, kernel, items, block).wait()
            del buffers

        if int(config.hStream) in self.captures:
            self.captures[int(config.hStream)].append(launch)
        else:
            launch()

    def _struct_size(self, kernel, index):
        """The real driver reads it from the PTX."""
        for size in range(8, 8192, 8):
            try:
                kernel.set_arg(index, bytes(size))
                return size
            except cl.LogicError:
                continue

    def _buffer(self, address):
        if address:
            array = self.allocations[start := self._find(address)][address - start :]
            return cl.Buffer(self.context, cl.mem_flags.USE_HOST_PTR, hostbuf=array)
