"""The stream, and the calls that are kept to run on one many times."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol

from .._core.errors import InvalidArguments, require_instance
from .engine import Engine, backend_of, cuda_backend, opencl_backend
from .failures import ForkState
from .interface import LAUNCH_LOCK, Backend, Event, Launch, Pending, Queue, Storage, Workspace
from .verbose import verbose

Events = Sequence[Event | Pending] | None

_REMEMBERED_STREAMS = 16


class Stream:
    """A queue. Primitives on one stream run in the order of their calls."""

    def __init__(self, engine: Engine) -> None:
        require_instance("engine", engine, Engine)
        self._adopt(engine, backend_of(engine).new_queue())

    @classmethod
    def from_queue(cls, engine: Engine, queue: Any) -> "Stream":
        """Adopts the caller's pyopencl queue, which must be on the engine's context and device."""
        require_instance("engine", engine, Engine)
        stream = cls.__new__(cls)
        stream._adopt(engine, opencl_backend(engine, "Stream.from_queue").adopt_queue(queue))
        return stream

    @classmethod
    def from_cuda(cls, engine: Engine, stream: Any) -> "Stream":
        """Adopts a stream of torch or CuPy, or a handle, which the caller must keep valid."""
        require_instance("engine", engine, Engine)
        adopted = cls.__new__(cls)
        adopted._adopt(engine, cuda_backend(engine, "Stream.from_cuda").adopt_queue(stream))
        return adopted

    def _adopt(self, engine: Engine, queue: Queue) -> None:
        self.engine, self._queue = engine, queue

    @property
    def queue(self) -> Any:
        """pyopencl's queue."""
        opencl_backend(self.engine, "stream.queue")
        queue: Any = self._queue
        return queue.given

    @property
    def cuda_stream(self) -> int:
        """CUDA's handle, as `torch.cuda.ExternalStream` takes it."""
        cuda_backend(self.engine, "stream.cuda_stream")
        return self._queue.id

    def wait(self) -> None:
        """Blocks until all work on the stream is done."""
        Pending(self._queue).wait()

    @contextlib.contextmanager
    def record(self) -> Iterator["Recording"]:
        """Within the block, calls on this stream are noted, not run. The result runs them."""
        queue, recording, calls = self._queue, Recording(self._queue.backend), list[BoundCall]()
        with LAUNCH_LOCK:
            queue.refuse_while_recording("another recording")
            queue.noted = calls
        try:
            yield recording
        finally:
            with LAUNCH_LOCK:
                queue.noted = None
                for storage in (storage for call in calls for storage in call.written):
                    storage.recordings -= 1
        recording._close(calls, queue)


def queue_of(stream: Stream, backend: Backend) -> Queue:
    """The stream's queue, if it can run what `backend` has built."""
    try:
        queue = stream._queue
    except AttributeError:
        require_instance("stream", stream, Stream)
        raise
    own = queue.backend
    if own is not backend and (own.context_id, own.device) != (backend.context_id, backend.device):
        raise InvalidArguments("stream belongs to another context or device than the engine")
    if ForkState.unusable:
        ForkState.check()
    return queue


class Call(Protocol):
    """A primitive's work for one set of shapes."""

    @property
    def needs(self) -> tuple[int, int] | None:
        """The bytes of each part of a Workspace, if it uses one."""

    def launches(self, slots: dict[str, Any], workspace: Workspace | None) -> list[Launch]: ...

    def log(self, seconds: float) -> None: ...


class BoundCall(NamedTuple):
    call: Call
    slots: dict[str, Any]
    """For each argument, its buffer's handle and its first element."""
    written: Sequence[Storage]
    arguments: object
    """What keeps the buffers alive."""


def run(
    queue: Queue,
    call: Call,
    slots: dict[str, Any],
    written: Sequence[Storage],
    arguments: object,
    wait_for: Events = None,
) -> Event | Pending:
    """Runs a call once, or notes it if the queue is being recorded."""
    events = () if wait_for is None else queue.events(wait_for)
    with LAUNCH_LOCK:
        if queue.noted is not None or verbose.profile_exec:
            _note_or_time(queue, [BoundCall(call, slots, written, arguments)], events)
            if queue.noted is not None:
                return Pending(queue)
            done = queue.run((), None, ())
        else:
            workspace = call.needs and queue.workspace(*call.needs)
            done = queue.run(call.launches(slots, workspace), workspace, events)
        done = done or Pending(queue)
        for storage in written:
            if queue.id not in storage.writes:
                queue.backend.unfinished_writes(storage)
            storage.writes[queue.id] = done
    return done


def _note_or_time(queue: Queue, calls: Sequence[BoundCall], events: Sequence[Event]) -> None:
    if queue.noted is not None:
        queue.noted += calls
        for storage in (storage for call in calls for storage in call.written):
            storage.recordings += 1
        return
    if events:
        queue.wait_for(events)
    for call, slots, _, _ in calls:
        workspace = call.needs and queue.workspace(*call.needs)
        if (seconds := queue.time(call.launches(slots, workspace), workspace)) is not None:
            call.log(seconds)


class _Prepared(NamedTuple):
    replay: Callable[[], None]
    pending: Pending
    workspace: Workspace | None
    """Held, since the queue may outgrow it."""


class _Replay:
    """Calls whose arguments are settled. Each stream gets launches on its own workspace."""

    _is_step = False

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._calls: Sequence[BoundCall] | None = None
        self._prepared: dict[Queue, _Prepared] = {}

    def __call__(self, stream: Stream, wait_for: Events = None) -> Pending:
        """Queues the work, after `wait_for`. It makes no event, since those cost device time."""
        try:
            queue = stream._queue
            replay, pending, _ = self._prepared[queue]
        except (AttributeError, KeyError):
            queue = queue_of(stream, self._backend)
            replay, pending, _ = self._prepare(queue)
        if ForkState.unusable:
            ForkState.check()
        events = () if wait_for is None else queue.events(wait_for)
        with LAUNCH_LOCK:
            if queue.noted is not None or verbose.profile_exec:
                _note_or_time(queue, self._calls or (), events)
                return pending
            if events:
                queue.wait_for(events)
            replay()
            for storage in self._written:
                storage.writes[queue.id] = pending
        return pending

    def _settle(
        self, calls: Sequence[BoundCall], needs: tuple[int, int] | None, written: Sequence[Storage]
    ) -> None:
        if needs:
            self._backend.reserve(*needs)
        self._calls, self._needs, self._written = calls, needs, written

    def _prepare(self, queue: Queue) -> _Prepared:
        if self._calls is None:
            raise InvalidArguments("this recording is still open, or its block raised an error")
        with LAUNCH_LOCK:
            for storage in self._written:
                if storage.writes and queue.id not in storage.writes:
                    queue.backend.unfinished_writes(storage)
            if len(self._prepared) >= _REMEMBERED_STREAMS:
                self._prepared.clear()
            workspace, launches = self._needs and queue.workspace(*self._needs), []
            for call, slots, _, _ in self._calls:
                launches += call.launches(slots, workspace)
            replay = queue.prepare(launches, workspace, self._is_step)
            prepared = self._prepared[queue] = _Prepared(replay, Pending(queue), workspace)
        return prepared


class BoundPrimitive(_Replay):
    """What `Primitive.bind` returns. It keeps its arguments alive."""

    def __init__(self, backend: Backend, call: BoundCall) -> None:
        super().__init__(backend)
        self._settle([call], call.call.needs, call.written)


class Recording(_Replay):
    """What `Stream.record` gives: call it with a stream. It keeps its memories alive."""

    _is_step = True

    def _close(self, calls: Sequence[BoundCall], queue: Queue) -> None:
        needs = [each.call.needs for each in calls if each.call.needs]
        most = (max(n[0] for n in needs), max(n[1] for n in needs)) if needs else None
        self._settle(calls, most, [*{storage for call in calls for storage in call.written}])
        self._prepare(queue)
