"""Programs, and the cache that keeps them in memory and on disk."""

import abc
import contextlib
import hashlib
import os
import threading
import weakref
from collections.abc import Iterable, MutableMapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Protocol

import attrs

from .._core.device_facts import DeviceFacts
from .._core.extents import Dims
from .._core.lru import LruCache
from . import disk_cache
from .failures import BuildError

_DISK_FORMAT = "programs-v1"
_PROGRAMS_IN_MEMORY = 2048
_BUILD_THREADS = 4
"""NVIDIA's driver compiles one program at a time, but assembles another meanwhile."""


@attrs.frozen(cache_hash=True)
class ProgramText:
    source: str
    options: tuple[str, ...] = ()
    binary_edits: tuple[tuple[bytes, bytes], ...] = ()
    """Replacements in the compiled PTX, for what NVIDIA's OpenCL compiler will not emit."""

    def edited(self, binary: bytes) -> bytes:
        for old, new in self.binary_edits:
            if old not in binary:
                raise BuildError(f"the compiled PTX has no {old.decode()!r} to edit")
            binary = binary.replace(old, new)
        return binary


class Function(abc.ABC):
    """A kernel that is ready to launch. It takes buffers, and then one struct of 64-bit numbers."""

    @abc.abstractmethod
    def with_grid(self, global_size: Dims, local_size: Dims, buffers: int, values: int) -> Any:
        """The first part of a Launch, in the form that the runtime queues fastest."""


class Program(abc.ABC):
    @abc.abstractmethod
    def binary(self) -> bytes:
        """What the OpenCL compiler made, so that a stored one serves every runtime."""

    @abc.abstractmethod
    def function(self, entry: str) -> Function: ...


class _Builder(Protocol):
    facts: DeviceFacts

    def compile(self, text: ProgramText) -> Program: ...

    def load(self, text: ProgramText, binary: bytes) -> Program: ...


class ProgramCache:
    """The programs of one engine."""

    def __init__(self, builder: _Builder) -> None:
        self._builder = builder
        self._programs: LruCache[Program] = LruCache(_PROGRAMS_IN_MEMORY)
        self._lock = threading.Lock()
        # Intel's compiler and PoCL's take one program at a time, and Oclgrind's crashes on two.
        self._is_threaded = bool(builder.facts.nvidia_sm)
        self._building: MutableMapping[object, threading.Lock] = weakref.WeakValueDictionary()
        self.compiled = 0
        """How many programs were built from source."""
        self.restored = 0
        """How many programs were built from a stored binary."""

    def get(self, text: ProgramText, binary: bytes | None = None) -> Program:
        """The program for `text`. `binary` is one that was stored under the same digest."""
        with self._lock:
            building = self._building.setdefault(self._is_threaded and text, threading.Lock())
        with building:
            return self._programs.get(text) or self._programs.put(
                text, self._load_or_compile(text, binary)
            )

    def build_ahead(self, texts: Iterable[ProgramText]) -> None:
        """Several at once. A failure is left for `get` to meet."""
        missing = {text for text in texts if self._programs.get(text) is None}
        if self._is_threaded and len(missing) > 1:
            with ThreadPoolExecutor(min(_BUILD_THREADS, os.cpu_count() or 1)) as pool:
                for text in missing:
                    pool.submit(self.get, text)

    def digest(self, text: ProgramText) -> str:
        """Names the binary that this device and driver make of `text`."""
        facts = self._builder.facts
        # Virtual machines give CPUs of many kinds one name.
        abilities = facts.extensions | facts.cpu_features
        identity = (facts.name, facts.platform, facts.driver, sorted(abilities))
        recipe = (facts.vector_width, text.options, text.binary_edits)
        return hashlib.sha256(f"{identity}{recipe}{text.source}".encode()).hexdigest()

    def _load_or_compile(self, text: ProgramText, binary: bytes | None) -> Program:
        name = self.digest(text)
        if binary := binary or disk_cache.read(_DISK_FORMAT, name):
            with contextlib.suppress(BuildError):
                program = self._builder.load(text, binary)
                with self._lock:
                    self.restored += 1
                return program
        program = self._builder.compile(text)
        with self._lock:
            self.compiled += 1
        if disk_cache.is_on():
            disk_cache.write(_DISK_FORMAT, name, program.binary())
        return program
