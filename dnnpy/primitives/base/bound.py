"""A call whose arguments are checked and set beforehand."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import pyopencl as cl

from ..._runtime.engine import Stream, require_instance
from ..._runtime.opencl.devices import ForkState
from ..._runtime.opencl.launch import (
    LAUNCH_LOCK,
    Enqueue,
    Pending,
    launch_arguments,
    launch_failure,
)
from ..._runtime.verbose import verbose
from .call import Call, Events, as_events, launch_error

_REMEMBERED_STREAMS = 16


class _OnStream:
    """Kernels of its own, with their arguments set for one stream's scratchpad."""

    def __init__(self, call: Call, stream: Stream, slots: dict[str, Any], scratchpad: Any) -> None:
        self._taken: list[tuple[Any, cl.Kernel]] = []
        self._taken += ((launch.kernels, launch.kernels.take()) for launch in call.launches)
        # Setting an argument does not keep its buffer alive, and the stream may outgrow its own.
        self._slots = slots = dict(slots)
        self.ready = list(call.set_up(stream, slots, scratchpad, [k for _, k in self._taken]))
        self.eventless: list[Enqueue] = []
        if launch := stream._launch:
            self.eventless += (functools.partial(launch, *launch_arguments(*r)) for r in self.ready)

    def __del__(self) -> None:
        for pool, kernel in self._taken:
            pool.give_back(kernel)


class BoundPrimitive:
    """What `Primitive.bind` returns. It keeps its arguments alive."""

    def __init__(
        self,
        call: Call,
        slots: dict[str, Any],
        args: Mapping[str, Any],
        check_stream: Callable[[Stream], None],
    ) -> None:
        self._call, self._slots, self._args, self._check_stream = call, slots, args, check_stream
        self._storages = [args[name]._storage for name in call.recorded]
        self._on_stream: dict[Stream, _OnStream] = {}

    def __call__(self, stream: Stream, wait_for: Events = None) -> Pending:
        """Queues the work, after `wait_for`. It makes no event, since those cost device time."""
        if ForkState.unusable:
            ForkState.check()
        events = None
        if wait_for is not None:
            require_instance("stream", stream, Stream)
            events = as_events(wait_for, stream.engine.context)
        with LAUNCH_LOCK:
            try:
                try:
                    launches = self._on_stream[stream]
                except (KeyError, TypeError):
                    launches = self._set_up_for(stream)
                if events or verbose.profile_exec or not launches.eventless:
                    self._call.enqueue_carefully(stream, launches.ready, events)
                else:
                    for enqueue in launches.eventless:
                        if status := enqueue():
                            raise launch_failure(status)
            except cl.Error as error:
                raise launch_error(error) from error
            pending = stream._pending
            for storage in self._storages:
                storage.writes[stream._id] = pending
        return pending

    def _set_up_for(self, stream: Stream) -> _OnStream:
        self._check_stream(stream)
        for storage in self._storages:
            if stream._id not in storage.writes:
                storage.unfinished_writes()
        if len(self._on_stream) >= _REMEMBERED_STREAMS:
            self._on_stream.clear()
        launches = _OnStream(self._call, stream, self._slots, self._args.get("scratchpad"))
        self._on_stream[stream] = launches
        return launches
