"""Programs, and the cache that keeps them in memory and on disk."""

import abc
import contextlib
import hashlib
import os
import tempfile
import threading
from pathlib import Path
from typing import Any, Protocol

import attrs
import platformdirs

from .._core.device_facts import DeviceFacts
from .._core.extents import Dims
from .._core.lru import LruCache
from .failures import BuildError

_DISK_FORMAT = "programs-v1"
_PROGRAMS_IN_MEMORY = 2048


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
        self.compiled = 0
        """How many programs were built from source."""
        self.restored = 0
        """How many programs were built from a stored binary."""

    def get(self, text: ProgramText, binary: bytes | None = None) -> Program:
        """The program for `text`. `binary` is one that was stored under the same digest."""
        with self._lock:
            program = self._programs.get(text)
            if program is None:
                program = self._programs.put(text, self._load_or_compile(text, binary))
            return program

    def digest(self, text: ProgramText) -> str:
        """Names the binary that this device and driver make of `text`."""
        facts = self._builder.facts
        # Virtual machines give CPUs of many kinds one name.
        abilities = facts.extensions | facts.cpu_features
        identity = (facts.name, facts.platform, facts.driver, sorted(abilities))
        recipe = (facts.vector_width, text.options, text.binary_edits)
        return hashlib.sha256(f"{identity}{recipe}{text.source}".encode()).hexdigest()

    def _load_or_compile(self, text: ProgramText, binary: bytes | None) -> Program:
        path = _disk_folder() / self.digest(text) if _disk_is_on() else None
        if binary := binary or (_read_entry(path) if path else None):
            with contextlib.suppress(BuildError):
                program = self._builder.load(text, binary)
                self.restored += 1
                return program
        program = self._builder.compile(text)
        self.compiled += 1
        if path:
            _write_entry(path, program.binary())
        return program


def cache_folder() -> Path:
    folder = os.environ.get("DNNPY_CACHE_DIR") or platformdirs.user_cache_dir("dnnpy")
    return Path(os.path.expanduser(folder))


def _disk_is_on() -> bool:
    return os.environ.get("DNNPY_DISK_CACHE") != "0"


def _disk_folder() -> Path:
    return cache_folder() / _DISK_FORMAT


def _read_entry(path: Path) -> bytes | None:
    """An entry is a SHA-256 and then the binary. Drivers crash on damaged binaries."""
    try:
        entry = path.read_bytes()
    except OSError:
        return None
    checksum, binary = entry[:32], entry[32:]
    return binary if hashlib.sha256(binary).digest() == checksum else None


def _write_entry(path: Path, binary: bytes) -> None:
    """Renames into place, so that no lock is needed. An unwritable cache only costs time."""
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as folder:
            draft = Path(folder, path.name)
            draft.write_bytes(hashlib.sha256(binary).digest() + binary)
            draft.replace(path)
