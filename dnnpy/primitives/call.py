"""The launches for one set of shapes, and how they are queued."""

import pickle
import sqlite3
import struct
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyopencl as cl

from .._engine import Stream
from .._errors import InvalidArguments
from .._extents import Dims
from .._launch import Pending
from .._verbose import warn
from ..gpu.kernel import TICKETS
from .arguments import Slot

Events = Sequence[cl.Event | Pending] | None
Ready = tuple[cl.Kernel, Dims, Dims]
"""A kernel with its arguments set, and its global and local size."""


class SizedLaunch(NamedTuple):
    program: cl.Program
    entry: str
    kernel: cl.Kernel
    """Shared between calls, under LAUNCH_LOCK."""
    global_size: Dims
    local_size: Dims
    eventless: tuple[Any, ...]
    """The same three, as `Stream._launch` takes them."""
    names: tuple[str, ...]
    pack: Callable[..., bytes]
    values: tuple[int, ...]
    scratch: Mapping[str, tuple[int, int]]
    """For each buffer in the scratchpad: its byte offset, and its elements' bits."""

    def set_arguments(self, kernel: cl.Kernel, slots: Mapping[str, Any]) -> None:
        chosen = [slots[name] for name in self.names]
        packed = self.pack(*[slot[1] for slot in chosen], *self.values)
        kernel.set_args(*[slot[0] for slot in chosen], packed)


def make_kernel(program: cl.Program, entry: str) -> cl.Kernel:
    try:
        return _make_kernel(program, entry)
    except (OSError, sqlite3.Error, pickle.UnpicklingError, EOFError) as error:
        # pyopencl keeps its argument setters in a database, and stops if it cannot use that.
        warn(f"pyopencl's cache cannot be used, so it is turned off: {error}")
        cl._PYOPENCL_NO_CACHE = True
        return _make_kernel(program, entry)


def _make_kernel(program: cl.Program, entry: str) -> cl.Kernel:
    kernel = cl.Kernel(program, entry)
    # Told that the last argument is raw bytes, pyopencl sets the arguments ten times as fast.
    kernel.set_scalar_arg_dtypes([*[None] * (kernel.num_args - 1), np.dtype("V8")])
    return kernel


def packer(count: int) -> Callable[..., bytes]:
    return struct.Struct(f"={count}q").pack


class Call(NamedTuple):
    launches: tuple[SizedLaunch, ...]
    scratch_bytes: int
    uses_stream_memory: bool
    info: Callable[[], str]

    def stream_slots(self, stream: Stream, launch: SizedLaunch, scratchpad: Any) -> dict[str, Slot]:
        """The scratchpad is the caller's if it suffices, and else the stream's."""
        slots = {}
        if TICKETS in launch.names:
            slots[TICKETS] = Slot(stream._ticket_buffer(), 0)
        if launch.scratch:
            if scratchpad and scratchpad._aligned and scratchpad.desc.nbytes >= self.scratch_bytes:
                buffer, start = scratchpad._slot[0], scratchpad._byte_range()[0]
            else:
                buffer, start = stream._scratch_buffer(self.scratch_bytes), 0
            for name, (offset, bits) in launch.scratch.items():
                slots[name] = Slot(buffer, (start + offset) * 8 // bits)
        return slots


def as_events(wait_for: Events) -> list[cl.Event]:
    if not isinstance(wait_for, Iterable):
        raise InvalidArguments(f"wait_for={wait_for!r} must be a list of events")
    events = [each.event() if isinstance(each, Pending) else each for each in wait_for]
    for event in events:
        if not isinstance(event, cl.Event):
            raise InvalidArguments(
                f"wait_for holds {event!r}: it takes pyopencl events and what bound calls return"
            )
    return events


def enqueue_carefully(
    stream: Stream,
    launches: Iterable[Ready],
    wait_for: list[cl.Event] | None,
    report: Callable[[float], None] | None,
) -> cl.Event:
    """Queues `launches` on any kind of queue, and may time them."""
    queue = stream.queue
    if report:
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
    if report:
        last.wait()
        seconds = time.perf_counter() - start
        if stream._profiles:
            seconds = sum(event.profile.end - event.profile.start for event in events) * 1e-9
        report(seconds * 1000)
    return last
