"""Builds OpenCL C, for this runtime and, as PTX, for CUDA's."""

import contextlib
import functools
import threading
import warnings

import pyopencl as cl

from ..failures import BuildError
from ..programs import ProgramText
from .devices import device_errors, new_context

_POCL_TOO_OLD = (
    "\n\nThis PoCL is older than the CPU. Install dnnpy's extra `cpu`, or PoCL from Debian or "
    "conda-forge."
)


class _Quiet:
    """Intel's runtime logs every successful build. Threads must share one `catch_warnings`."""

    def __init__(self) -> None:
        self._lock, self._builds, self._catcher = threading.Lock(), 0, contextlib.ExitStack()

    def __enter__(self) -> None:
        with self._lock:
            if not self._builds:
                ignoring = warnings.catch_warnings(action="ignore", category=cl.CompilerWarning)
                self._catcher.enter_context(ignoring)
            self._builds += 1

    def __exit__(self, *error: object) -> None:
        with self._lock:
            self._builds -= 1
            if not self._builds:
                self._catcher.close()


_quiet, _context_lock = _Quiet(), threading.Lock()


def build(
    context: cl.Context, device: cl.Device, text: ProgramText, binary: bytes | None = None
) -> cl.Program:
    try:
        if binary is None:
            program = cl.Program(context, text.source)
        else:
            program = cl.Program(context, [device], [binary])
        # pyopencl's own disk cache stays off: its lock file stalls processes that start together.
        with _quiet:
            program.build([*text.options, "-w"], [device], cache_dir=False)  # type: ignore[arg-type]
        return program
    except cl.Error as error:
        advice = _POCL_TOO_OLD if "unknown target CPU" in str(error) else ""
        raise BuildError(
            f"a program failed to build on {device.name.strip()}: {error}{advice}"
        ) from None


def binary_of(program: cl.Program, device: cl.Device) -> bytes:
    with device_errors("reading a program's binary"):
        return bytes(program.binaries[program.devices.index(device)])


def compile_to_binary(device: cl.Device, text: ProgramText) -> bytes:
    """For a runtime that has no OpenCL context of its own."""
    with _context_lock:
        context = _compiling_context(device)
    return text.edited(binary_of(build(context, device, text), device))


@functools.cache
def _compiling_context(device: cl.Device) -> cl.Context:
    """It holds half a gigabyte of an NVIDIA GPU, so it is not made until something is compiled."""
    return new_context(device, "starting the OpenCL compiler")
