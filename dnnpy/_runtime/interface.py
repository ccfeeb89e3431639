"""What a runtime provides: it allocates, copies, loads a program and queues a list of launches.

`Engine`, `Stream` and `Memory` are the public faces of `Backend`, `Queue` and `Buffer`.
"""

import abc
import threading
import weakref
from collections.abc import Callable, Hashable, Iterable, MutableMapping, Sequence
from typing import Any, ClassVar, NamedTuple

from .._core.device_facts import DeviceFacts
from .._core.errors import DeviceError, InvalidArguments
from .._core.host_layout import Bytes
from .._core.lru import LruCache
from .._core.transfer import Rectangle
from .failures import ForkState
from .programs import Program, ProgramCache, ProgramText
from .verbose import verbose

LAUNCH_LOCK = threading.Lock()
"""Held from setting a kernel's arguments until a call's last launch is queued and noted, because
threads share kernels, and the calls on a stream share its workspace."""

Event = Any
"""A runtime's own event. It has `wait()`."""

Launch = tuple[Any, Sequence[Any], bytes]
"""A kernel with its grid (`Function.with_grid`), the handles of its buffers, and its one struct."""


class Storage:
    """What all memories over one allocation share."""

    _by_allocation: ClassVar[MutableMapping[Hashable, "Storage"]] = weakref.WeakValueDictionary()
    _lock = threading.Lock()

    def __init__(self) -> None:
        self.writes: dict[int, Event | Pending] = {}
        """Per queue, the last write (or use, of a borrowed buffer). Changes need LAUNCH_LOCK."""
        self.recordings = 0
        """How many calls that write it were noted by recordings that are still open."""

    @classmethod
    def of(cls, allocation: Hashable) -> "Storage":
        with cls._lock:
            return cls._by_allocation.setdefault(allocation, cls())


class Buffer:
    """An allocation, or a part of one. Whoever launches on its handle keeps it alive."""

    def __init__(
        self,
        handle: Any,
        size: int,
        storage: Storage,
        origin: int = 0,
        *,
        owner: Any = None,
        is_read_only: bool = False,
        is_immutable: bool = False,
        is_borrowed: bool = False,
    ) -> None:
        self.handle, self.size, self.storage = handle, size, storage
        self.origin = origin
        """Where it starts, counted alike for all buffers of one storage."""
        self.owner = owner
        """The object that it was made from."""
        self.is_read_only = is_read_only or is_immutable
        """For kernels."""
        self.is_immutable = is_immutable
        """For the host too."""
        self.is_borrowed = is_borrowed
        """Its bytes belong to an array that the driver does not keep alive."""


class Workspace(NamedTuple):
    """What the calls on a queue share, as they run one after another."""

    scratchpad: Buffer | None = None
    split_k: Buffer | None = None
    """Words through which work-groups pass partial sums. Between launches they are all zero."""


class Pending:
    """What a bound call returns: the work on its stream, up to the time when it is asked."""

    def __init__(self, queue: "Queue") -> None:
        self._queue = queue

    def wait(self) -> None:
        """Blocks until the call is done, and all that was queued on its stream since."""
        self._queue.refuse_while_recording("a wait for the stream")
        self._queue.finish()

    def event(self) -> Event:
        """An event for the same work: pyopencl's, under OpenCL. `wait_for` takes either."""
        self._queue.refuse_while_recording("an event")
        return self._queue.mark()


def queue_behind(pending: Pending) -> "Queue":
    return pending._queue


class Queue(abc.ABC):
    """Runs its work in order. The methods that launch need LAUNCH_LOCK."""

    def __init__(self, backend: "Backend", identity: int) -> None:
        self.backend, self.id = backend, identity
        self.noted: list[Any] | None = None
        """The calls so far, while the queue is being recorded."""
        self._workspace = Workspace()

    @abc.abstractmethod
    def run(
        self, launches: Sequence[Launch], workspace: Workspace | None, wait_for: Sequence[Event]
    ) -> Event | None:
        """Queues the launches once. Returns their event, in a runtime that promises one."""

    @abc.abstractmethod
    def prepare(
        self, launches: Sequence[Launch], workspace: Workspace | None, is_step: bool
    ) -> Callable[[], None]:
        """The cheapest way to queue the launches many times. A step may take long to prepare."""

    @abc.abstractmethod
    def time(self, launches: Sequence[Launch], workspace: Workspace | None) -> float | None:
        """Runs the launches alone and waits. Returns their seconds, unless it may not wait."""

    @abc.abstractmethod
    def wait_for(self, events: Sequence[Event]) -> None:
        """Holds back later work on the device; the host goes on."""

    @abc.abstractmethod
    def mark(self) -> Event:
        """An event for all the work so far."""

    @abc.abstractmethod
    def finish(self) -> None: ...

    @abc.abstractmethod
    def write(self, buffer: Buffer, raw: Bytes, parts: Sequence[Rectangle], blocks: bool) -> Event:
        """Unless it blocks, the queue takes `raw` over."""

    def workspace(self, scratch_bytes: int, split_k_bytes: int) -> Workspace:
        """It grows in powers of two, so that a growing problem does not allocate in every call."""
        scratchpad, split_k = self._workspace
        if scratch_bytes > (scratchpad.size if scratchpad else 0):
            scratchpad = self._allocate(scratch_bytes, "the scratchpad")
            self._workspace = Workspace(scratchpad, split_k)
        if split_k_bytes > (split_k.size if split_k else 0):
            split_k = self._allocate(split_k_bytes, "the split-K workspace")
            self.backend.clear(split_k)
            self._workspace = Workspace(scratchpad, split_k)
        return self._workspace

    def events(self, wait_for: object) -> list[Event]:
        """Checks a caller's list, and leaves out this queue's own work."""
        if not isinstance(wait_for, Iterable):
            raise InvalidArguments(f"wait_for={wait_for!r} must be a list of events")
        others = [e for e in wait_for if not (isinstance(e, Pending) and e._queue is self)]
        events = [each.event() if isinstance(each, Pending) else each for each in others]
        for event in events:
            self.backend.check_event(event)
            self.refuse_while_recording("wait_for")
        return events

    def refuse_while_recording(self, action: str) -> None:
        if self.noted is not None:
            raise InvalidArguments(
                f"{action} cannot be recorded, as the calls in `stream.record()` are only noted: "
                "move it out of the block"
            )

    def _allocate(self, nbytes: int, purpose: str) -> Buffer:
        size = min(1 << (nbytes - 1).bit_length(), self.backend.max_allocation)
        return self.backend.allocate(max(nbytes, size), purpose)


class Backend(abc.ABC):
    """A device under one runtime, with its programs."""

    runtime: ClassVar[str]
    """As people write it."""

    def __init__(
        self, device: Any, facts: DeviceFacts, context_id: int, max_allocation: int
    ) -> None:
        ForkState.driver_started = True
        verbose.configure_from_environment()
        self.device = device
        """pyopencl's device, which compiles for every runtime."""
        self.facts, self.max_allocation = facts, max_allocation
        self.context_id = context_id
        """Backends with the same one can use each other's buffers."""
        self.programs = ProgramCache(self)
        self.trial_programs = ProgramCache(self)
        """Those of first-use checks, which the engine's counters leave out."""
        self.primitives: LruCache[Any] = LruCache(0)
        self.buffers_allocated = 0

    @abc.abstractmethod
    def new_queue(self) -> Queue: ...

    @abc.abstractmethod
    def compile(self, text: ProgramText) -> Program: ...

    @abc.abstractmethod
    def load(self, text: ProgramText, binary: bytes) -> Program: ...

    @abc.abstractmethod
    def _new_buffer(self, nbytes: int, action: str) -> Buffer: ...

    @abc.abstractmethod
    def upload(self, buffer: Buffer, raw: Bytes) -> None:
        """Fills the start of a buffer that no queue is using. It blocks, as the next two do."""

    @abc.abstractmethod
    def clear(self, buffer: Buffer) -> None: ...

    @abc.abstractmethod
    def read(self, buffer: Buffer, raw: Bytes, parts: Sequence[Rectangle]) -> None: ...

    @abc.abstractmethod
    def check_event(self, event: object) -> None: ...

    @abc.abstractmethod
    def _unfinished(self, write: Event | Pending) -> Event | Pending | None:
        """Something to wait for in its place, or None if it is done."""

    @property
    @abc.abstractmethod
    def dlpack_device(self) -> tuple[int, int]:
        """DLPack's device type and number. It raises where memory has no address to share."""

    @abc.abstractmethod
    def address_of(self, buffer: Buffer) -> int: ...

    @abc.abstractmethod
    def borrow(
        self, address: int, nbytes: int, owner: object, is_immutable: bool
    ) -> tuple[Buffer, int]:
        """A buffer over another library's bytes, and their offset in it.

        `owner` is held for as long as the buffer lives or work on it is pending.
        """

    @abc.abstractmethod
    def locate(self, address: int, nbytes: int) -> tuple[Any, int]:
        """As `borrow`, for one launch: only a handle and the offset."""

    def reserve(self, scratch_bytes: int, split_k_bytes: int) -> None:  # noqa: B027
        """Says what a bound call will need of any queue's workspace."""

    def is_capturing(self) -> bool:
        """Whether the caller is capturing a graph on a stream that it has shown us."""
        return False

    def allocate(self, nbytes: int, purpose: object) -> Buffer:
        self.buffers_allocated += 1
        if nbytes > self.max_allocation:
            raise DeviceError(
                f"{purpose} needs {_format_size(nbytes)}, but the largest buffer on "
                f"{self.facts.name} is {_format_size(self.max_allocation)}"
            )
        return self._new_buffer(max(nbytes, 1), f"allocating {_format_size(nbytes)}")

    def unfinished_writes(self, storage: Storage) -> list[Event | Pending]:
        """Forgets the others: each keeps its queue alive, and a server may make many streams."""
        remaining = {queue: self._unfinished(write) for queue, write in storage.writes.items()}
        for queue, write in remaining.items():
            if write is None:
                del storage.writes[queue]
            else:
                storage.writes[queue] = write
        return list(storage.writes.values())

    def wait_for_writes(self, storage: Storage) -> None:
        if storage.recordings:
            raise InvalidArguments(
                "a read cannot be recorded, and the calls that write this memory have only been "
                "noted: read it after the block, once the recording has run"
            )
        with LAUNCH_LOCK:
            writes = self.unfinished_writes(storage)
        for write in writes:
            write._queue.finish() if isinstance(write, Pending) else write.wait()

    def log(self, component: str, text: str) -> None:
        facts = self.facts
        device = f"{facts.kind},runtime:{self.runtime},name:{facts.name}"
        verbose.write(f"{device},driver_version:{facts.driver}", component, text)


def _format_size(nbytes: int) -> str:
    return f"{nbytes / 2**20:g} MiB ({nbytes} bytes)"
