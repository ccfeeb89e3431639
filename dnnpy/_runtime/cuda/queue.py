"""A CUDA stream."""

import collections
import contextlib
import ctypes
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ..._core.errors import InvalidArguments
from ..._core.host_layout import Bytes
from ..._core.transfer import Rectangle
from ..interface import Backend, Buffer, Launch, Queue, Workspace
from .context import Context, checked, driver, failure

LEGACY_STREAM = 1
"""The handle of CUDA's default stream, which is torch's too."""
_INLINE_BYTES = 2**16
"""The driver takes a copy up to this size along with the command, and so never blocks for it."""
_MAX_PITCH = 2**31 - 1

_captured: set[Workspace] = set()
"""A graph that the caller has captured may use these at any later time."""
_retired: collections.deque[tuple[list["CudaEvent"], object]] = collections.deque()
"""Host and borrowed memory, each held until its events have happened."""


class CudaEvent:
    """The work on a stream, up to the time when the event was made."""

    def __init__(self, context: Context, stream: Any, is_timed: bool = False) -> None:
        self._context = context
        flags = 0 if is_timed else int(driver.CUevent_flags.CU_EVENT_DISABLE_TIMING)
        with context.current():
            self._handle = checked("making an event", driver.cuEventCreate(flags))
            context.destroy_with(self, driver.cuEventDestroy, self._handle)
            checked("queuing an event", driver.cuEventRecord(self._handle, stream))

    def wait(self) -> None:
        """Blocks until that work is done."""
        self._context.call("waiting for an event", driver.cuEventSynchronize, self._handle)

    def _is_pending(self) -> bool:
        with self._context.current():
            return bool(
                driver.cuEventQuery(self._handle)[0] == driver.CUresult.CUDA_ERROR_NOT_READY
            )


def hold_until(events: list[CudaEvent], owner: object) -> None:
    if events:
        _retired.append((events, owner))


def release_retired() -> None:
    with contextlib.suppress(IndexError):  # Another thread took the rest.
        for _ in range(len(_retired)):
            events, owner = _retired.popleft()
            hold_until([event for event in events if event._is_pending()], owner)


def hold_back(context: Context, stream: Any, events: Sequence[CudaEvent]) -> None:
    for event in events:
        context.call("waiting for an event", driver.cuStreamWaitEvent, stream, event._handle, 0)


class CudaQueue(Queue):
    def __init__(
        self, backend: Backend, context: Context, handle: int | None = None, owner: object = None
    ) -> None:
        """With no `handle` it makes a stream of its own."""
        if handle is None:
            handle = int(_new_stream(context, self))
        super().__init__(backend, handle)
        self._context, self._stream, self.owner = context, driver.CUstream(handle), owner
        self._staging: list[_PinnedBlock] = []

    def run(
        self, launches: Sequence[Launch], workspace: Workspace | None, wait_for: Sequence[CudaEvent]
    ) -> None:
        if int(driver.cuCtxGetCurrent()[1]) != self._context.id:
            with self._context.current():
                return self.run(launches, workspace, wait_for)
        if wait_for:
            self.wait_for(wait_for)
        if workspace:
            self._keep_if_captured(workspace)
        _launch_all(self._stream, launches)

    def prepare(
        self, launches: Sequence[Launch], workspace: Workspace | None, is_step: bool
    ) -> Callable[[], None]:
        context, stream = self._context, self._stream
        if is_step:
            graph = _Graph(context, launches)
        else:
            kernels = [kernel.copy() for kernel, _, _ in launches]
            for kernel, (_, addresses, values) in zip(kernels, launches, strict=True):
                kernel.fill(stream, addresses, values)
        get_context, launch = driver.cuCtxGetCurrent, driver.cuLaunchKernelEx

        def replay_call() -> None:
            if int(get_context()[1]) != context.id:
                return self.run(launches, workspace, ())
            if workspace:
                self._keep_if_captured(workspace)
            for kernel in kernels:
                if status := launch(*kernel.arguments)[0]:
                    raise failure("a launch", status)

        def replay_step() -> None:
            with context.current():
                if self._is_capturing():  # A graph cannot be launched into another.
                    return self.run(launches, workspace, ())
                checked("launching a graph", driver.cuGraphLaunch(graph.handle, stream))

        return replay_step if is_step else replay_call

    def time(self, launches: Sequence[Launch], workspace: Workspace | None) -> float | None:
        if self.is_capturing():
            self.run(launches, workspace, ())
            return None
        start = CudaEvent(self._context, self._stream, is_timed=True)
        self.run(launches, workspace, ())
        end = CudaEvent(self._context, self._stream, is_timed=True)
        end.wait()
        elapsed = self._context.call(
            "timing", driver.cuEventElapsedTime, start._handle, end._handle
        )
        return float(elapsed) / 1000

    def wait_for(self, events: Sequence[CudaEvent]) -> None:
        hold_back(self._context, self._stream, events)

    def mark(self) -> CudaEvent:
        return CudaEvent(self._context, self._stream)

    def finish(self) -> None:
        self._refuse_while_capturing("a wait for the stream, or a read of what it writes")
        self._context.call("waiting for the stream", driver.cuStreamSynchronize, self._stream)
        release_retired()

    def write(
        self, buffer: Buffer, raw: Bytes, parts: Sequence[Rectangle], blocks: bool
    ) -> CudaEvent:
        self._refuse_while_capturing("a write from the host")
        is_inline = len(parts) == 1 and parts[0].rows == 1 and raw.size <= _INLINE_BYTES
        block = None if blocks or is_inline else self._staged(raw)
        with self._context.current():
            for part in parts:
                host = block.address if block else raw.ctypes.data
                copy_rectangle(self._stream, buffer.handle, host, part, to_device=True)
        done = self.mark()
        if block:
            block.last_use = done
            hold_until([done], block)
        if blocks:
            done.wait()
        return done

    def is_capturing(self) -> bool:
        with self._context.current():
            return self._is_capturing()

    def is_idle(self) -> bool:
        with self._context.current():
            return not self._is_capturing() and not driver.cuStreamQuery(self._stream)[0]

    def _is_capturing(self) -> bool:
        # The default stream cannot be captured, and may not even be asked while another is.
        return self.id != LEGACY_STREAM and bool(driver.cuStreamIsCapturing(self._stream)[1])

    def _keep_if_captured(self, workspace: Workspace) -> None:
        if workspace not in _captured and self._is_capturing():
            _captured.add(workspace)

    def _refuse_while_capturing(self, action: str) -> None:
        if self.is_capturing():
            raise InvalidArguments(
                f"{action} cannot be captured in a CUDA graph: move it out of the capture"
            )

    def _staged(self, raw: Bytes) -> "_PinnedBlock":
        """From ordinary memory, a larger copy would first wait for the stream."""
        release_retired()
        free = (b for b in self._staging if not (b.last_use and b.last_use._is_pending()))
        block = next((block for block in free if block.bytes.size >= raw.size), None)
        if block is None:
            self._staging.append(block := _PinnedBlock(self._context, raw.size))
        block.bytes[: raw.size] = raw
        return block


class _PinnedBlock:
    def __init__(self, context: Context, nbytes: int) -> None:
        size = 1 << (nbytes - 1).bit_length()
        self.address = int(context.call("pinning host memory", driver.cuMemHostAlloc, size, 0))
        context.destroy_with(self, driver.cuMemFreeHost, self.address)
        self.bytes = np.ctypeslib.as_array((ctypes.c_uint8 * size).from_address(self.address))
        self.last_use: CudaEvent | None = None


class _Graph:
    """Capturing the launches turns their dependent launch into the graph's edges."""

    def __init__(self, context: Context, launches: Sequence[Launch]) -> None:
        action, stream = "building a graph", _new_stream(context, self)
        with context.current():
            relaxed = driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
            checked(action, driver.cuStreamBeginCapture(stream, relaxed))
            try:
                _launch_all(stream, launches)
            finally:
                captured = driver.cuStreamEndCapture(stream)
            graph = checked(action, captured)
            built = driver.cuGraphInstantiate(graph, 0)
            driver.cuGraphDestroy(graph)
            self.handle = checked(action, built)
        context.destroy_with(self, driver.cuGraphExecDestroy, self.handle)


def _new_stream(context: Context, holder: object) -> Any:
    flags = int(driver.CUstream_flags.CU_STREAM_NON_BLOCKING)
    stream = context.call("creating a stream", driver.cuStreamCreate, flags)
    context.destroy_with(holder, driver.cuStreamDestroy, stream)
    return stream


def _launch_all(stream: Any, launches: Sequence[Launch]) -> None:
    for kernel, addresses, values in launches:
        kernel.fill(stream, addresses, values)
        if status := driver.cuLaunchKernelEx(*kernel.arguments)[0]:
            raise failure("a launch", status)


def copy_rectangle(stream: Any, device: int, host: int, part: Rectangle, to_device: bool) -> None:
    device, host = device + part.start, host + part.host_start
    if part.rows == 1 or part.pitch > _MAX_PITCH:
        for row in range(part.rows):
            ends = (device + row * part.pitch, host + row * part.host_pitch)
            if to_device:
                checked("a copy", driver.cuMemcpyHtoDAsync(*ends, part.width, stream))
            else:
                checked("a copy", driver.cuMemcpyDtoHAsync(*ends[::-1], part.width, stream))
        return
    copy, kinds = driver.CUDA_MEMCPY2D(), driver.CUmemorytype
    on_device, on_host = ("dst", "src") if to_device else ("src", "dst")
    for field, value in {
        f"{on_device}MemoryType": kinds.CU_MEMORYTYPE_DEVICE,
        f"{on_device}Device": device,
        f"{on_device}Pitch": part.pitch,
        f"{on_host}MemoryType": kinds.CU_MEMORYTYPE_HOST,
        f"{on_host}Host": host,
        f"{on_host}Pitch": part.host_pitch,
        "WidthInBytes": part.width,
        "Height": part.rows,
    }.items():
        setattr(copy, field, value)
    checked("a copy", driver.cuMemcpy2DAsync(copy, stream))
