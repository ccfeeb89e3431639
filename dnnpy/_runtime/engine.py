"""The engine (a device in a context) and the stream (a queue on it)."""

import os
from pathlib import Path
from typing import Any

import numpy as np
import pyopencl as cl

from .._core.device_facts import MAILBOX_WORDS
from .._core.errors import DeviceError, InvalidArguments
from .._core.lru import LruCache
from .opencl.devices import ForkState, device_errors, facts_of, find_device
from .opencl.launch import Pending, launcher
from .programs import ProgramCache
from .tuning import tuning_path
from .verbose import verbose


class Engine:
    """An OpenCL device with its context and compiled programs.

    `device` is "gpu", "cpu", "gpu:1", "pocl", a part of a device's name, or a pyopencl device.
    The default is DNNPY_DEVICE, else a GPU, else Intel's CPU runtime, else any.
    """

    def __init__(self, device: str | cl.Device | None = None) -> None:
        if device is None:
            device = os.environ.get("DNNPY_DEVICE", "")
        if isinstance(device, str):
            device = find_device(device)
        require_instance("device", device, cl.Device)
        with device_errors("creating a context"):
            self._adopt(cl.Context([device]), device)

    @classmethod
    def from_context(cls, context: cl.Context, device: cl.Device | None = None) -> "Engine":
        """Adopts the caller's context. `device` defaults to its first one."""
        require_instance("context", context, cl.Context)
        if device is not None and device not in context.devices:
            raise InvalidArguments(f"device={device} is not in the context")
        engine = cls.__new__(cls)
        with device_errors("adopting a context"):
            engine._adopt(context, device or context.devices[0])
        return engine

    def _adopt(self, context: cl.Context, device: cl.Device) -> None:
        ForkState.opencl_started = True
        verbose.configure_from_environment()
        self.context, self.device = context, device
        self._context_id: int = context.int_ptr
        self._facts = facts_of(device)
        self._max_allocation: int = device.max_mem_alloc_size
        self._programs = ProgramCache(context, device, self._facts)
        self._primitives: LruCache[Any] = LruCache(0)
        self._transfer_queue = cl.CommandQueue(context, device)
        self._buffers_allocated = 0

    @property
    def programs_built(self) -> int:
        """How many programs this engine has built, from source or from a stored binary."""
        return self._programs.compiled + self._programs.restored

    @property
    def programs_compiled(self) -> int:
        """How many of them it had to compile from source."""
        return self._programs.compiled

    @property
    def buffers_allocated(self) -> int:
        """How many device buffers this engine has made, for memories and scratchpads."""
        return self._buffers_allocated

    @property
    def tuning_file(self) -> Path:
        """Where `tune` keeps its results for this kind of device. It may not exist yet."""
        return tuning_path(self._facts)

    def _allocate(self, nbytes: int, purpose: object) -> cl.Buffer:
        self._buffers_allocated += 1
        if nbytes > self._max_allocation:
            raise DeviceError(
                f"{purpose} needs {_format_size(nbytes)}, but the largest buffer on "
                f"{self._facts.name} is {_format_size(self._max_allocation)}"
            )
        with device_errors(f"allocating {_format_size(nbytes)}"):
            return cl.Buffer(self.context, cl.mem_flags.READ_WRITE, max(nbytes, 1))

    def _log(self, component: str, text: str) -> None:
        facts = self._facts
        device = f"{facts.kind},runtime:OpenCL,name:{facts.name},driver_version:{facts.driver}"
        verbose.write(device, component, text)

    def __repr__(self) -> str:
        return f"<Engine {self._facts.kind}: {self._facts.name}, {self._facts.platform}>"


class Stream:
    """An OpenCL queue. Primitives on one stream run in the order of their calls."""

    def __init__(self, engine: Engine) -> None:
        require_instance("engine", engine, Engine)
        profiling: Any = cl.command_queue_properties.PROFILING_ENABLE * verbose.profile_exec
        with device_errors("creating a queue"):
            self._adopt(engine, cl.CommandQueue(engine.context, engine.device, profiling))

    @classmethod
    def from_queue(cls, engine: Engine, queue: cl.CommandQueue) -> "Stream":
        """Adopts the caller's queue, which must be on the engine's context and device."""
        require_instance("engine", engine, Engine)
        require_instance("queue", queue, cl.CommandQueue)
        if queue.context != engine.context or queue.device != engine.device:
            raise InvalidArguments(f"queue is on another context or device than {engine}")
        stream = cls.__new__(cls)
        stream._adopt(engine, queue)
        return stream

    def _adopt(self, engine: Engine, queue: cl.CommandQueue) -> None:
        self.engine, self.queue = engine, queue
        self._id: int = queue.int_ptr
        self._pending = Pending(queue)
        properties = cl.command_queue_properties
        self._out_of_order = bool(queue.properties & properties.OUT_OF_ORDER_EXEC_MODE_ENABLE)
        self._profiles = bool(queue.properties & properties.PROFILING_ENABLE)
        self._launch = None if self._out_of_order else launcher(queue)
        self._scratch: cl.Buffer | None = None
        self._scratch_size = 0
        self._mailbox: cl.Buffer | None = None

    def wait(self) -> None:
        """Blocks until all work on the stream is done."""
        self._pending.wait()

    def _scratch_buffer(self, nbytes: int) -> cl.Buffer:
        """One scratchpad serves every primitive on the stream, as they run one after another."""
        if self._scratch is None or nbytes > self._scratch_size:
            # Growing in powers of two keeps a growing problem from allocating on every call.
            size = max(nbytes, min(1 << nbytes.bit_length(), self.engine._max_allocation))
            self._scratch = self.engine._allocate(size, "the scratchpad")
            self._scratch_size = size
        return self._scratch

    def _mailbox_buffer(self) -> cl.Buffer:
        """Words through which a launch's work-groups signal. Kernels leave them at zero."""
        if self._mailbox is None:
            flags = cl.mem_flags.READ_WRITE | cl.mem_flags.COPY_HOST_PTR
            zeros = np.zeros(MAILBOX_WORDS, np.uint32)
            self._mailbox = cl.Buffer(self.engine.context, flags, hostbuf=zeros)
            self.engine._buffers_allocated += 1
        return self._mailbox


def require_instance(name: str, value: Any, expected: type) -> None:
    if not isinstance(value, expected):
        package = expected.__module__.partition(".")[0]
        raise InvalidArguments(
            f"{name} must be a {package}.{expected.__name__}, not {type(value).__name__}"
        )


def _format_size(nbytes: int) -> str:
    return f"{nbytes / 2**20:g} MiB ({nbytes} bytes)"
