"""Builds OpenCL programs and keeps them, in memory and on disk."""

import contextlib
import hashlib
import os
import tempfile
import threading
import warnings
from pathlib import Path

import attrs
import platformdirs
import pyopencl as cl

from .._core.device_facts import DeviceFacts
from .._core.errors import DeviceError
from .._core.lru import LruCache

_DISK_FORMAT = "programs-v1"
_PROGRAMS_IN_MEMORY = 2048
_POCL_TOO_OLD = (
    "\n\nThis PoCL is older than the CPU. Install dnnpy's extra `cpu`, or PoCL from Debian or "
    "conda-forge."
)


class BuildError(DeviceError):
    """The driver's compiler refused a program."""

    @property
    def first_error(self) -> str:
        lines = str(self).splitlines()
        return next((line for line in lines if "error" in line.lower()), lines[0]).strip()


@attrs.frozen(cache_hash=True)
class ProgramText:
    source: str
    options: tuple[str, ...] = ()
    binary_edits: tuple[tuple[bytes, bytes], ...] = ()
    """Replacements in the compiled PTX, for what NVIDIA's OpenCL compiler will not emit."""


class ProgramCache:
    """The programs of one engine."""

    def __init__(self, context: cl.Context, device: cl.Device, facts: DeviceFacts) -> None:
        self._context, self._device, self._facts = context, device, facts
        self._programs: LruCache[cl.Program] = LruCache(_PROGRAMS_IN_MEMORY)
        self._lock = threading.Lock()
        self.compiled = 0
        """How many programs were built from source."""
        self.restored = 0
        """How many programs were built from a stored binary."""

    def get(self, text: ProgramText, binary: bytes | None = None) -> cl.Program:
        """The program for `text`. `binary` is one that was stored under the same digest."""
        with self._lock:
            program = self._programs.get(text)
            if program is None:
                program = self._programs.put(text, self._load_or_compile(text, binary))
            return program

    def digest(self, text: ProgramText) -> str:
        """Names the binary that this device and driver make of `text`."""
        facts = self._facts
        identity = (facts.name, facts.platform, facts.driver, sorted(facts.extensions))
        recipe = (facts.vector_width, text.options, text.binary_edits)
        return hashlib.sha256(f"{identity}{recipe}{text.source}".encode()).hexdigest()

    def binary(self, program: cl.Program) -> bytes:
        return bytes(program.binaries[program.devices.index(self._device)])

    def _load_or_compile(self, text: ProgramText, binary: bytes | None) -> cl.Program:
        path = _disk_folder() / self.digest(text) if _disk_is_on() else None
        if binary := binary or (_read_entry(path) if path else None):
            with contextlib.suppress(BuildError):
                program = self._build(text, binary)
                self.restored += 1
                return program
        program = self._build(text, None)
        self.compiled += 1
        binary = self.binary(program) if path or text.binary_edits else b""
        if text.binary_edits:
            for old, new in text.binary_edits:
                binary = binary.replace(old, new)
            program = self._build(text, binary)
        if path:
            _write_entry(path, binary)
        return program

    def _build(self, text: ProgramText, binary: bytes | None) -> cl.Program:
        try:
            if binary is None:
                program = cl.Program(self._context, text.source)
            else:
                program = cl.Program(self._context, [self._device], [binary])
            # Intel's runtime logs every successful build. pyopencl's own disk cache stays off,
            # because its lock file stalls processes that start together.
            with warnings.catch_warnings(action="ignore", category=cl.CompilerWarning):
                program.build([*text.options, "-w"], [self._device], cache_dir=False)  # type: ignore[arg-type]
            return program
        except cl.Error as error:
            advice = _POCL_TOO_OLD if "unknown target CPU" in str(error) else ""
            raise BuildError(
                f"a program failed to build on {self._facts.name}: {error}{advice}"
            ) from None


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
